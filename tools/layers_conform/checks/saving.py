"""Checks that a configured, trained object is the same after each way of storing it."""

import contextlib
import inspect
import io
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import MASK_KIND
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import evaluate_checked
from layers_conform.checks.agreement import compare_outputs, random_cotangents
from layers_conform.checks.options import custom_objects, from_its_config, keeps_every_option
from layers_conform.checks.shapes import free_axes, symbolic_inputs
from layers_conform.errors import CannotRun
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Observed, to_numpy
from layers_conform.targets import construct, takes_dtype
from layers_conform.trial import Trial


def saving(trial: Trial) -> None:
    if _takes_a_name(trial):
        trial.for_cases(1, lambda case: _keeps_base_arguments(trial, case))
    with trial.circumstance("after `from_config`"):
        keeps_every_option(trial)
        trial.for_cases(4, lambda case: _config(trial, case))
    with trial.circumstance("after pickling"):
        before = trial.cases
        trial.for_cases(1, lambda case: _pickled(trial, case), where=lambda case: case.weights)
        if trial.cases == before:
            trial.for_cases(1, lambda case: _pickled(trial, case))
    if trial.spec.kind == "layer":
        trial.for_cases(2, lambda case: _keras_files(trial, case), rules=_unmasked(trial))
        with trial.circumstance("in a SavedModel"):
            trial.for_cases(1, lambda case: _saved_model(trial, case), rules=_serving(trial))
            _with_a_mask(trial, lambda case: _saved_model(trial, case))


def litert(trial: Trial) -> None:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        raise CannotRun("LiteRT is not installed: pip install ai-edge-litert") from None
    trial.for_cases(3, lambda case: _litert(trial, case, Interpreter), rules=_serving(trial))
    _with_a_mask(trial, lambda case: _litert(trial, case, Interpreter))


def _with_a_mask(trial: Trial, body: Callable[[Case], None]) -> None:
    if trial.spec.mask:
        rules = {"training": False, MASK_KIND: "padding"}
        trial.for_cases(1, body, rules=rules, where=lambda case: case.mask is not None)


def _unmasked(trial: Trial) -> dict[str, Any]:
    return {"mask": None} if trial.spec.mask else {}


def _serving(trial: Trial) -> dict[str, Any]:
    return {**_unmasked(trial), "training": False}


def _behaviour(instance: Instance) -> Observed:
    case = instance.case
    cotangents = None
    if case.spec.differentiable:
        cotangents = random_cotangents(case, evaluate_checked(case), FLOAT32)
    instance.restore_state()
    return modes.eager(instance)(case.inputs, cotangents)


def _require_same(trial: Trial, original: Instance, copy: Instance) -> None:
    before, after = _behaviour(original), _behaviour(copy)
    pairs = [("The output", a, b) for a, b in zip(after.outputs, before.outputs, strict=True)]
    pairs += [(f"The gradient for {k}", after.gradients[k], v) for k, v in before.gradients.items()]
    pairs += [(f"After a call, {k}", after.state[k], v) for k, v in before.state.items()]
    for what, actual, expected in pairs:
        trial.close(what, actual, expected.astype(float), 1e-5 * largest(expected.astype(float)))


def _takes_a_name(trial: Trial) -> bool:
    kind = trial.target.implementation
    parameters = inspect.signature(kind).parameters.values() if inspect.isclass(kind) else ()
    return any(p.name == "name" or p.kind is p.VAR_KEYWORD for p in parameters)


def _keeps_base_arguments(trial: Trial, case: Case) -> None:
    """Stored models and logs refer to an object by its name, and a frozen layer stays frozen."""
    given: dict[str, Any] = {"name": "given"}
    original = construct(trial.target, case.options | given)
    trial.require(original.name == "given", f"With `name='given'`, its name is {original.name!r}.")
    if isinstance(original, keras.Layer):
        given |= {"trainable": False}
        if takes_dtype(trial.target):
            given |= {"dtype": "float64"}
            original = construct(trial.target, case.options | {"name": "given"}, "float64")
        original.trainable = False
    copy = from_its_config(trial, original)
    for name, due in given.items():
        found = getattr(copy, name)
        trial.require(
            found == due,
            f"After `from_config`, `{name}` is {found!r}, not {due!r}. "
            "Include `super().get_config()`, and pass `**kwargs` on.",
        )


def _config(trial: Trial, case: Case) -> None:
    original, copy = Instance(trial.target, case), Instance(trial.target, case)
    copy.object = from_its_config(trial, original.object)
    _require_same(trial, original.build().load(), copy.build().load())


def _as_if_trained(instance: Instance) -> None:
    instance.load()
    if hasattr(instance.object, "finalize_state"):  # Keras's adapted layers cache their weights.
        instance.object.finalize_state()


def _pickled(trial: Trial, case: Case) -> None:
    original, copy = Instance(trial.target, case), Instance(trial.target, case)
    # Outside a model, Keras builds no sublayers for a layer that has no `build` of its own.
    has_build = getattr(type(original.object), "build", keras.Layer.build) is not keras.Layer.build
    if has_build:
        _as_if_trained(original.build())
    with custom_objects(trial, original.object):
        if _can_be_imported(trial.target.implementation):
            copy.object = pickle.loads(pickle.dumps(original.object))
        else:
            copy.object = deepcopy(original.object)
    if has_build:
        copy.adopt(copy.object)
        _require_same(trial, original, copy)
    else:
        _require_same(trial, original.build().load(), copy.build().load())


def _can_be_imported(kind: Any) -> bool:
    """Pickle finds a class by its name, which one that is made in a function does not have."""
    module = sys.modules.get(getattr(kind, "__module__", ""))
    return getattr(module, getattr(kind, "__qualname__", ""), None) is kind


class _Masked(keras.Layer):
    """Makes its second input the Keras mask of its first."""

    def call(self, inputs: list[Any]) -> Any:
        return tf.identity(inputs[0])

    def compute_mask(self, inputs: list[Any], previous_mask: Any) -> Any:
        return inputs[1]


def _model(trial: Trial, case: Case, *, unknown_sizes: bool = True) -> tuple[Instance, Any]:
    instance = Instance(trial.target, case)
    symbolic = symbolic_inputs(instance, free_axes(case) if unknown_sizes else set())
    inputs = {k: keras.Input(batch_shape=v.shape, dtype=v.dtype) for k, v in symbolic.items()}
    masked = {key: _Masked()([inputs[key], inputs[m]]) for key, m in case.mask_keys().items()}
    outputs = instance.call(case.arguments(inputs | masked))
    instance.adopt(instance.object)
    return instance, keras.Model(list(inputs.values()), outputs)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield Path(folder)


def _keras_files(trial: Trial, case: Case) -> None:
    original, model = _model(trial, case)
    _as_if_trained(original)
    with _scratch_folder() as folder, custom_objects(trial, original.object):
        with trial.circumstance("from a .keras file"):
            model.save(folder / "model.keras")
            loaded = keras.saving.load_model(folder / "model.keras")
            copy = Instance(trial.target, case)
            copy.adopt(loaded.layers[-1])
            _require_same(trial, original, copy)
        with trial.circumstance("from a .weights.h5 file"):
            original.restore_state()
            model.save_weights(folder / "model.weights.h5")
            copy, fresh = _model(trial, case)
            fresh.load_weights(folder / "model.weights.h5")
            copy.remember_state()
            _require_same(trial, original, copy)


def _export(instance: Instance, model: Any, folder: Path) -> None:
    instance.load()
    signature = [tf.TensorSpec(x.shape, x.dtype, f"x{i}") for i, x in enumerate(model.inputs)]
    model.export(folder, input_signature=[signature], verbose=False)


def _saved_model(trial: Trial, case: Case) -> None:
    instance, model = _model(trial, case)
    with _scratch_folder() as folder:
        _export(instance, model, folder)
        loaded = tf.saved_model.load(str(folder))
        served = loaded.serve(list(instance.tensors().values()))
    outputs = [to_numpy(output) for output in keras.tree.flatten(served)]
    compare_outputs(trial, case, FLOAT32, None, outputs, evaluate_checked(case))


def _litert(trial: Trial, case: Case, interpreter: Callable[..., Any]) -> None:
    instance, model = _model(trial, case, unknown_sizes=False)
    with _scratch_folder() as folder:
        _export(instance, model, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), ["serving_default"])
        runner = interpreter(model_content=converter.convert()).get_signature_runner()
    inputs = {f"x{i}": to_numpy(tensor) for i, tensor in enumerate(instance.tensors().values())}
    outputs = [np.asarray(output) for _, output in sorted(runner(**inputs).items())]
    compare_outputs(trial, case, FLOAT32, None, outputs, evaluate_checked(case))
