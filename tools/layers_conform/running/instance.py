"""The implementation, set up for one case."""

import dataclasses
import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case, Values
from layers_conform.cases.precision import FLOAT32, Policy
from layers_conform.errors import Violation
from layers_conform.running.environment import global_policy
from layers_conform.targets import Adapter, construct, implemented, takes_dtype
from layers_specs import Array

Tensors = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Observed:
    """What one run gave. A gradient that TensorFlow does not find is zero here."""

    outputs: list[Array]
    masks: list[Array | None]
    state: Values
    gradients: Values


def keras_mask(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def with_keras_mask(tensor: Any, mask: Any) -> Any:
    """Attaches `mask` as an earlier layer would have. Keras has no public function for it."""
    tensor = tf.identity(tensor)
    tensor._keras_mask = mask
    return tensor


def to_numpy(tensor: Any) -> Array:
    return np.asarray(tf.convert_to_tensor(tensor).numpy() if tf.is_tensor(tensor) else tensor)


class Instance:
    """A layer, loss or metric that is constructed and given the case's weights, or a function.

    Attributes:
        object: The layer, loss or metric; `None` for a function.
        variables: The layer's weights, under the case's keys.
    """

    def __init__(
        self, target: Adapter, case: Case, policy: Policy = FLOAT32, *, seeded: bool = True
    ) -> None:
        self.target, self.case, self.policy = target, case, policy
        self.options = case.options
        self.variables: dict[str, Any] = {}
        self._initial_state: list[tuple[Any, Array]] = []
        if seeded:
            random.seed(case.seed)  # Where Keras finds a seed that it was not given.
            if "seed" in self.options and self.options["seed"] is None:
                self.options["seed"] = case.seed
        self.object = self._construct()

    def _construct(self) -> Any:
        spec, name = self.case.spec, self.policy.name
        if spec.kind == "function":
            self.options = {key: implemented(value) for key, value in self.options.items()}
            if spec.declared.random:
                self.options["seed"] = keras.random.SeedGenerator(self.case.seed)
            return None
        if spec.kind == "layer" and takes_dtype(self.target):
            return construct(self.target, self.options, None if name == "float32" else name)
        with global_policy(name):
            return construct(self.target, self.options, name if name == "float64" else None)

    def build(self, symbolic_inputs: Tensors | None = None) -> "Instance":
        """Creates a layer's weights, on the case's inputs unless others are given."""
        if self.case.spec.kind == "layer":
            if symbolic_inputs is None:
                self.apply(self.tensors(), training=False)
            else:
                self.symbolic_outputs = self.call(self.case.arguments(symbolic_inputs))
            self.adopt(self.object)
        return self

    def adopt(self, layer: Any) -> None:
        """Matches the weights of `layer`, which is built, with those that the spec declares."""
        self.object = layer
        keys = self.case.keys("weight", "state")
        if (order := self.target.weights) is not None:
            names = [self.case.slots[key].argument for key in keys]
            if missing := [name for name in names if name not in order]:
                raise Violation(f"The adapter's `weights` leave out {missing}.")
            keys.sort(key=lambda key: order.index(self.case.slots[key].argument))
        declared = [(self.case.slots[key].argument, self.case.values[key].shape) for key in keys]
        found = [(weight.name, tuple(weight.shape)) for weight in layer.weights]
        if [shape for _, shape in declared] != [shape for _, shape in found]:
            raise Violation(f"The spec declares the weights {declared}, but found {found}.")
        self.variables = dict(zip(keys, layer.weights, strict=True))
        self.remember_state()

    def load(self) -> "Instance":
        """Assigns the case's weights."""
        for key, variable in self.variables.items():
            variable.assign(self.case.values[key].astype(variable.dtype))
        self.remember_state()
        return self

    def remember_state(self) -> None:
        variables = self.object.variables if self.case.spec.kind == "layer" else []
        self._initial_state = [(variable, variable.numpy()) for variable in variables]

    def restore_state(self) -> None:
        """Goes back to the remembered weights and seeds, so that a run repeats its noise."""
        for variable, value in self._initial_state:
            variable.assign(value)

    def state(self) -> Values:
        return {key: variable.numpy() for key, variable in self.variables.items()}

    def tensors(self, values: Mapping[str, Array] | None = None) -> Tensors:
        """Converts inputs to the dtypes in which a model under this policy would pass them."""
        return {
            key: tf.constant(self._typed(key, value))
            for key, value in (self.case.inputs if values is None else values).items()
        }

    def _typed(self, key: str, value: Array) -> Array:
        is_float = self.case.slots[key].role == "float"
        return value.astype(self.policy.numpy_dtype) if is_float else value

    def call(self, arguments: Mapping[str, Any], **extra: Any) -> Any:
        """Calls a function or a layer with its tensor arguments, the first by position."""
        given = {name: value for name, value in arguments.items() if value is not None}
        leading = next(iter(self.case.spec.tensors), None)
        if self.object is None:
            positional = leading in given and leading == next(iter(self.case.spec.parameters))
            first = [given.pop(leading)] if leading and positional else []
            return self.target(*first, **given, **self.options)
        first = [given.pop(leading)] if leading else []
        renamed = {self.target.arguments.get(name) or name: value for name, value in given.items()}
        return self.object(*first, **renamed, **self.call_options(), **extra)

    def call_options(self) -> dict[str, Any]:
        """The call's arguments that are not tensors, under the target's names."""
        named = {self.target.arguments.get(k, k): v for k, v in self.case.call_options.items()}
        return {name: value for name, value in named.items() if name is not None}

    def apply(self, tensors: Tensors, *, training: bool | None) -> tuple[list[Any], Any]:
        """Returns the outputs and their masks. With `training=None` a layer inherits it."""
        kind = self.case.spec.kind
        if kind == "metric":
            self.object.reset_state()
        if kind in ("loss", "metric"):
            return [self.score(tensors)], [None]
        takes_training = kind == "layer" and training is not None and _takes_training(self.object)
        extra = {"training": training} if takes_training else {}
        outputs = self.call(self.masked_arguments(tensors), **extra)
        returns = self.case.spec.returns
        several = isinstance(outputs, list | tuple) and (not returns or returns.is_list)
        flat = list(outputs) if several else [outputs]
        return flat, [keras_mask(output) for output in flat]

    def score(self, tensors: Tensors) -> Any:
        """Gives one batch to a loss or a metric."""
        y_true, y_pred, *weight = self.masked_arguments(tensors).values()
        return self.object(y_true, y_pred, sample_weight=next(iter(weight), None))

    def masked_arguments(self, tensors: Tensors) -> dict[str, Any]:
        masked = {
            k: with_keras_mask(tensors[k], tensors[m]) for k, m in self.case.mask_keys().items()
        }
        return self.case.arguments({**tensors, **masked})

    def trainable(self) -> Tensors:
        return {key: v.value for key, v in self.variables.items() if v.trainable}

    def forward_and_backward(self, tensors: Tensors, cotangents: list[Any] | None) -> Tensors:
        """Returns outputs, mask and gradients as tensors, in eager mode or in a graph."""
        if cotangents is None:
            outputs, masks = self.apply(tensors, training=self.case.training)
            return {"outputs": outputs, "masks": masks, "gradients": {}}
        sources = {key: tensors[key] for key in self.case.keys("float")}
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs, masks = self.apply(tensors, training=self.case.training)
            total = weighted_sum(outputs, cotangents)
        sources |= self.trainable()
        return {"outputs": outputs, "masks": masks, "gradients": gradients_of(tape, total, sources)}

    def observed(self, result: Tensors) -> Observed:
        return Observed(
            outputs=[to_numpy(output) for output in result["outputs"]],
            masks=[None if mask is None else to_numpy(mask) for mask in result["masks"]],
            state=self.state(),
            gradients={key: to_numpy(value) for key, value in result["gradients"].items()},
        )


def _takes_training(layer: Any) -> bool:
    if isinstance(layer, keras.Layer):
        return True  # Keras takes it on behalf of a `call` that does not, for its sublayers.
    return "training" in inspect.signature(layer).parameters


def weighted_sum(outputs: list[Any], cotangents: list[Any]) -> Any:
    """`sum(outputs * cotangents)`. Outputs of the wrong shape are left for the comparison."""
    total = tf.zeros((), tf.float64)
    for output, cotangent in zip(outputs, cotangents, strict=False):
        if output.dtype.is_floating and output.shape.is_compatible_with(cotangent.shape):
            total += tf.reduce_sum(tf.cast(output, tf.float64) * cotangent)
    return total


def gradients_of(tape: Any, total: Any, sources: Tensors) -> Tensors:
    """Dense gradients, with zeros where `total` does not depend on a source."""
    found = tape.gradient(total, sources) if sources else {}
    return {
        key: tf.zeros_like(source) if found[key] is None else tf.convert_to_tensor(found[key])
        for key, source in sources.items()
    }


# Runs an instance on some inputs, with cotangents if gradients are wanted.
Run = Callable[[Values, list[Array] | None], Observed]
Mode = Callable[[Instance], Run]
