"""Stores what no earlier record covers: `make record`.

Each run adds a numbered folder to `records/`. Nothing there is ever changed, since it stands for
what users have stored and written.
"""

import importlib
import inspect
import itertools
import json
import pkgutil
import re
import zipfile
from pathlib import Path

import keras
import numpy as np
from absl import flags
from absl.testing import flagsaver

import layers_lib as ll
import layers_lib.examples
from layers_conform.cases.drawing import cases
from layers_conform.cases.search import Search
from layers_conform.frameworks.keras.subject import KerasSubject
from layers_conform.frameworks.tensorflow.framework import TensorFlow
from layers_conform.reading.catalogue import load_specs
from layers_conform.runner import cli
from layers_conform.targets import own_target, resolve

RECORDS = Path(__file__).with_name("records")
PACKAGES = ("layers_lib", "layers_lib.research", "layers_specs", "layers_conform")
SPECS = load_specs()
FUNCTIONS = {name for name, s in SPECS.items() if s.kind == "function" and s.tensors}


def storable_names():
    """Every class and function that a `.keras` file can name."""
    registered = keras.saving.get_custom_objects()
    return FUNCTIONS | {n.partition(">")[2] for n in registered if n.startswith("layers_lib>")}


def stored_config(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("config.json"))


def stored_names():
    text = "".join(json.dumps(stored_config(path)) for path in RECORDS.glob("*/*.keras"))
    return {
        name
        for name in storable_names()
        if f'"layers_lib>{name}"' in text or f'"function": "{name}"' in text
    }


def parameters(function):
    """`[name, kind, default]` of each parameter, where a required one's default is `None`."""

    def default(parameter):
        value = parameter.default
        text = re.sub(r" at 0x\w+", "", getattr(value, "__name__", repr(value)))
        return None if value is parameter.empty else text

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p)] for p in found]


def interface():
    """The parameters of each public function, class and method, and the flags."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, key = getattr(package, name), f"{package.__name__}.{name}"
            is_ours = getattr(value, "__module__", "").startswith("layers_")
            found[key] = parameters(value) if is_ours else []
            documented = getattr(value, "__doc__", None) or ""
            for method, function in inspect.getmembers(value, inspect.isfunction):
                is_public = method in ("call", "step", "initial_state") or (
                    f" {method}: " in documented or f"`{method}(" in documented
                )
                if is_ours and is_public and function.__module__.startswith("layers_"):
                    found[f"{key}.{method}"] = parameters(function)
    found |= {f"layers-conform --{name}": [] for name in cli.FLAGS}
    for module in pkgutil.iter_modules(layers_lib.examples.__path__):
        if not module.ispkg:
            example = importlib.import_module(f"layers_lib.examples.{module.name}")
            with flagsaver.flagsaver():
                before = set(flags.FLAGS)
                example.define_flags()
                found |= {f"{module.name} --{name}": [] for name in set(flags.FLAGS) - before}
    return found


def recorded_interfaces():
    return [json.loads(path.read_text()) for path in sorted(RECORDS.glob("*/interface.json"))]


def unrecorded_interface():
    earlier = recorded_interfaces()
    return {k: v for k, v in interface().items() if all(old.get(k) != v for old in earlier)}


def layers_model(names):
    """One model with a branch for each of two cases of each spec, and its inputs."""
    inputs, outputs, arrays = [], [], []
    for name in sorted(names):
        spec = SPECS[name]
        rules = {"training": False, "mask": None} if spec.kind == "layer" else {}
        for case in Search(cases(spec, rules, seed=0), seed=0, size=20).varied(2, lambda _: True):
            instance = KerasSubject(TensorFlow(), resolve(own_target(spec)), case)
            if "seed" in instance.options:
                instance.options["seed"] = 1
            tensors = instance.tensors()
            own = {
                k: keras.Input(batch_shape=t.shape, dtype=t.dtype.name) for k, t in tensors.items()
            }
            outputs += keras.tree.flatten(instance.call(case.arguments(own)))
            inputs += own.values()
            arrays += [tensor.numpy() for tensor in tensors.values()]
            if spec.kind == "layer":
                instance.adopt(instance.object)
                instance.load()
    return keras.Model(inputs, outputs), arrays


def trained_model():
    """What has no place in `layers_model`: losses, a metric, a constraint, an optimizer's state."""
    pixels = keras.Input((4, 2))
    x = ll.WeightNorm(ll.Conv(4, 2, padding="causal"))(pixels)
    x = ll.Conv(4, 3, kernel_constraint=ll.ZeroMean())(x)
    norm = ll.ConvBlock(4, kernel_sizes=[1], norm="batch").layers[-1]  # Taken out of its block.
    x = norm(keras.activations.tanh(x))  # Or the bias before it would learn from rounding alone.
    model = ll.recompute_model(keras.Model(pixels, [ll.Conv(6, 1)(x), ll.Conv(8, 1)(x)]))
    model.compile(
        "adam",
        [ll.DiscretizedMixLogisticLoss(levels=8), ll.CrossEntropyLoss(label_smoothing=0.1)],
        metrics=[[ll.BitsPerDim(levels=8)], []],
    )
    rng = np.random.default_rng(0)
    x, levels = rng.normal(size=(5, 4, 2)).astype("float32"), rng.integers(8, size=(5, 4))
    arrays = [x, levels[..., None], levels]
    model.fit(x, arrays[1:], epochs=3, verbose=0)
    return model, arrays


def results(model, arrays):
    """A model's outputs or, if it is compiled, its scores and weights after one more step."""
    if model.compiled:
        scores = model.train_on_batch(arrays[0], arrays[1:], return_dict=True)
        return [np.array(sorted(scores.values())), *model.get_weights()]
    return [np.asarray(y) for y in keras.tree.flatten(model(arrays))]


def store(folder, name, model, arrays):
    model.save(folder / f"{name}.keras")
    model.save_weights(folder / f"{name}.weights.h5")
    np.savez_compressed(folder / f"{name}.inputs.npz", *arrays)
    np.savez_compressed(folder / f"{name}.outputs.npz", *results(model, arrays))


def main():
    keras.utils.set_random_seed(0)
    missing, news = storable_names() - stored_names(), unrecorded_interface()
    if not (missing or news):
        return print("Everything is recorded.")
    folder = next(path for n in itertools.count(1) if not (path := RECORDS / str(n)).exists())
    folder.mkdir(parents=True)
    if news:
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(news[key])}" for key in sorted(news))
        (folder / "interface.json").write_text(f"{{\n{lines}\n}}\n")
    if names := missing & (FUNCTIONS | {n for n, s in SPECS.items() if s.kind == "layer"}):
        store(folder, "layers", *layers_model(names))
    if storable_names() - stored_names():
        store(folder, "trained", *trained_model())
    print(f"Wrote {folder}. Not covered: {sorted(storable_names() - stored_names())}")


if __name__ == "__main__":
    main()
