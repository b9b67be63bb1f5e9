"""Runs one recording of Tensor2Tensor through a recipe. `recordings/README.md` has the format."""

import contextlib
import types
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import layers_lib as ll
from tests.t2t import hooks, page


class Recording:
    def __init__(self, case, arrays):
        self.case, self.function = case, case["function"]
        self._arrays = arrays
        self.inputs = {name: tf.constant(self.array(name)) for name in case["inputs"]}
        self.variables = {name: tf.constant(self.array(name)) for name in case["variables"]}
        self._gradients = case["gradients"] or {"cotangents": {}, "wrt": {}}

    def array(self, name):
        return self._arrays[f"{self.case['id']}/{name}"]

    def recorded(self):
        """Returns the original's outputs and gradients, by name."""
        outputs = {name: self.array(name) for name in self.case["outputs"]}
        return outputs | {f"d {k}": self.array(v) for k, v in self._gradients["wrt"].items()}

    def corrected(self):
        """Returns the right outputs and gradients, if the original's are wrong."""
        if self.function not in hooks.CORRECTIONS:
            return None
        with self._tape() as tape:
            outputs = hooks.CORRECTIONS[self.function](dict(self.variables), **self._arguments())
            return None if outputs is None else self._results(tape, outputs, [])

    def replayed(self):
        """Returns the recipe's outputs and gradients."""
        recipe = page.recipes().get(self.function.rpartition(".")[2])
        assert recipe, f"The migration page has no recipe for {self.function}."
        convert = hooks.CONVERSIONS.get(self.function, lambda v, **_: list(v.values()))
        call = hooks.CALLS.get(self.function, lambda recipe, **arguments: recipe(**arguments))
        with self._tape() as tape:
            values = convert(dict(self.variables), **self._arguments())
            with loading(values) as loaded:
                outputs = call(recipe, **self._arguments())
            return self._results(tape, outputs, loaded)

    def _arguments(self):
        arguments = {k: _argument(v) for k, v in self.case["kwargs"].items() if k != "name"}
        for name, tensor in self.inputs.items():
            whole, _, part = name.partition(".")
            if part:
                setattr(arguments.setdefault(whole, types.SimpleNamespace()), part, tensor)
            else:
                arguments[name] = tensor
        return arguments

    @contextlib.contextmanager
    def _tape(self):
        with tf.GradientTape(persistent=True) as tape:
            tensors = (*self.inputs.values(), *self.variables.values())
            tape.watch([tensor for tensor in tensors if tensor.dtype.is_floating])
            yield tape

    def _results(self, tape, outputs, loaded):
        flat = [tf.convert_to_tensor(output) for output in tf.nest.flatten(outputs)]
        results = dict(zip(self.case["outputs"], flat, strict=True))
        cotangents = self._gradients["cotangents"].items()
        total = sum(tf.reduce_sum(results[k] * self.array(v)) for k, v in cotangents)
        # Each loaded weight hands its gradient on to the value that it was loaded from.
        for variable, value in loaded if cotangents else ():
            if variable.trainable:
                total += tf.reduce_sum(value * _gradient(tape, total, variable.value))
        for name in self._gradients["wrt"]:
            source = (self.inputs | self.variables)[name]
            results[f"d {name}"] = _gradient(tape, total, source)
        return {name: np.asarray(value) for name, value in results.items()}


def _gradient(tape, total, source):
    with tape.stop_recording():
        return tf.convert_to_tensor(tape.gradient(total, source, unconnected_gradients="zero"))


def _argument(value):
    if isinstance(value, list):
        return tuple(map(_argument, value))
    if isinstance(value, dict):
        return types.SimpleNamespace(**value)
    if isinstance(value, str) and value.startswith("@"):
        name = value[1:].removeprefix("tf.nn.")
        return getattr(tf.nn, name) if value.startswith("@tf.nn.") else page.recipes()[name]
    return value


@contextlib.contextmanager
def loading(values):
    """Gives `values` to the layers that a recipe calls, in the order of their first calls.

    Yields a list of each weight with its value. Shapes may differ only by axes of size 1.
    """
    waiting, loaded = list(values), []
    plain = {kind: kind.__call__ for kind in (keras.Layer, ll.Recompute)}

    @contextlib.contextmanager
    def calling(wrap):
        with contextlib.ExitStack() as stack:
            for kind, call in plain.items():
                stack.enter_context(mock.patch.object(kind, "__call__", wrap(call)))
            yield

    def call_loaded(layer, *args, **kwargs):
        with calling(lambda call: call):
            layer(*args, **kwargs)  # Builds it.
            for weight in layer.weights:
                if not any(weight is known for known, _ in loaded):
                    assert waiting, f"No value is left for {weight.path}."
                    value = waiting.pop(0)
                    mine, theirs = ([n for n in x.shape if n != 1] for x in (weight, value))
                    assert mine == theirs, f"{weight.path} is {weight.shape}, not {value.shape}."
                    loaded.append((weight, tf.reshape(value, weight.shape)))
                    weight.assign(loaded[-1][1])
            return layer(*args, **kwargs)

    with calling(lambda _: call_loaded):
        yield loaded
    assert not waiting, f"The recipe has no place for {len(waiting)} of the weights."
