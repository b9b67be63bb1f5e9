"""What holds for every public name. The cases come from the specs, so a new layer is covered."""

import importlib.util
import inspect
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import layers_lib as ll
from layers_conform.cases.drawing import cases
from layers_conform.cases.reference import evaluate
from layers_conform.cases.search import Search
from layers_conform.frameworks.keras.subject import KerasSubject
from layers_conform.frameworks.tensorflow.framework import TensorFlow
from layers_conform.reading.catalogue import find_definitions, load_specs
from layers_conform.targets import own_target, resolve

SPECS = load_specs()
LAYERS = [name for name, spec in SPECS.items() if spec.kind == "layer"]
FUNCTIONS = [name for name, s in SPECS.items() if s.kind == "function" and s.tensors]


def an_instance(name):
    spec = SPECS[name]
    rules = {"training": False, "mask": None} if spec.kind == "layer" else {}
    (case,) = Search(cases(spec, rules, seed=0), seed=0, size=20).varied(1, lambda _: True)
    return KerasSubject(TensorFlow(), resolve(own_target(spec)), case)


def functional_model(instance):
    inputs = {
        k: keras.Input(t.shape[1:], dtype=t.dtype.name) for k, t in instance.tensors().items()
    }
    model = keras.Model(list(inputs.values()), instance.call(instance.case.arguments(inputs)))
    instance.adopt(instance.object)
    instance.load()
    return model


def test_every_public_name_has_a_spec_and_every_spec_a_name():
    exported = []
    for module in (ll, ll.research):
        names = [n for n, v in vars(module).items() if n[0] != "_" and not inspect.ismodule(v)]
        assert set(names) == set(module.__all__) - {"research"}
        exported += [f"{module.__name__}:{name}" for name in names]
    assert sorted(exported) == sorted(map(own_target, SPECS.values()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_take_keras_tensors_arrays_and_lists(name):
    instance = an_instance(name)
    if "seed" in instance.options:
        instance.options["seed"] = 1
    arguments, tensors = instance.case.arguments, instance.tensors()
    expected = instance.call(arguments(tensors))
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    symbols = {k: keras.Input(batch_shape=a.shape, dtype=a.dtype.name) for k, a in arrays.items()}
    model = keras.Model(list(symbols.values()), instance.call(arguments(symbols)))
    for found in (
        instance.call(arguments(arrays)),
        instance.call(arguments({key: array.tolist() for key, array in arrays.items()})),
        model(list(tensors.values())),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if not SPECS[name].declared.random])
def test_functions_run_in_litert(name):
    for case in Search(cases(SPECS[name], {}, seed=0), seed=0, size=20).varied(4, lambda _: True):
        assert_runs_in_litert(KerasSubject(TensorFlow(), resolve(own_target(SPECS[name])), case))


def assert_runs_in_litert(instance):
    tensors = instance.tensors()
    function = tf.function(lambda given: instance.apply(given, training=False)[0])
    traced = function.get_concrete_function(tensors)
    model = tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert()
    lite = Interpreter(model_content=model)
    lite.allocate_tensors()
    for slot, tensor in zip(lite.get_input_details(), tf.nest.flatten(tensors), strict=True):
        lite.set_tensor(slot["index"], tensor)
    lite.invoke()
    for slot, due in zip(lite.get_output_details(), traced(tensors), strict=True):
        np.testing.assert_allclose(lite.get_tensor(slot["index"]), due, 1e-4, 1e-4)


LOAD = """
import pathlib, sys
import keras, numpy as np
import layers_lib

for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    model = keras.saving.load_model(path)
    inputs = list(np.load(path.with_suffix(".npz")).values())
    if path.stem == "scored":
        outputs = model.evaluate(*inputs, verbose=0)
    else:
        outputs = keras.tree.flatten(model(inputs))[0]
    np.save(path.with_suffix(".npy"), outputs)
"""


@pytest.mark.slow
def test_saved_models_load_in_a_new_process(tmp_path):
    expected = {}
    for name in LAYERS:
        instance = an_instance(name)
        functional_model(instance).save(tmp_path / f"{name}.keras")
        np.savez(tmp_path / name, *instance.tensors().values())
        expected[name] = evaluate(instance.case).outputs[0]

    scored = keras.Sequential([keras.Input((2,)), keras.layers.Dense(6)])
    scored.compile(loss=ll.DiscretizedMixLogisticLoss(levels=8), metrics=[ll.BitsPerDim(levels=8)])
    batch = np.random.normal(size=(5, 2)), np.arange(5)[:, None]
    scored.save(tmp_path / "scored.keras")
    np.savez(tmp_path / "scored", *batch)
    expected["scored"] = scored.evaluate(*batch, verbose=0)

    run = subprocess.run([sys.executable, "-c", LOAD, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for name, outputs in expected.items():
        found = np.load(tmp_path / f"{name}.npy")
        np.testing.assert_allclose(found, outputs, rtol=1e-3, atol=1e-3, err_msg=name)


WITHOUT_TORCH = """
import sys
class Hiding:
    def find_spec(name, path, target=None):
        if name == "torch":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Hiding)
import layers_lib
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("torch", "Keras's backend, torch, is not installed. Run `pip install torch`"),
        ("numpy", "layers_lib runs on Keras's backends tensorflow, jax, torch."),
    ],
)
def test_a_backend_that_cannot_be_used_is_named(backend, message, require):
    require(backend != "numpy" or importlib.util.find_spec("jax"), "make frameworks")
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH],
        env={**os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert run.stderr.splitlines()[-1].startswith(f"ImportError: {message}")


def test_each_name_is_at_the_path_of_its_spec():
    for name, definition in find_definitions().items():
        ours = getattr(ll, name, None) or getattr(ll.research, name)
        assert ours.__module__ == definition.__module__.replace("layers_specs", "layers_lib")
