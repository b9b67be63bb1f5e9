"""A layer's `activation` or `norm`: copying it, and finding out whether it can decode."""

import concurrent.futures
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

from layers_lib._backends import backend
from layers_lib._backends.private_keras.attachments import get_mask, set_mask
from layers_lib._backends.private_keras.files import fresh_sharing_scope
from layers_lib._backends.private_keras.models import copy_of_lambda
from layers_lib._core.layout import CHANNELS_LAST, Layout
from layers_lib._core.options import resolved_option

_KERAS_ACTIVATIONS = [value for value in vars(keras.activations).values() if callable(value)]

Measured = TypeVar("Measured")


@dataclasses.dataclass(frozen=True)
class Template:
    """Makes sublayers. It also hides its source from Keras, which would track a bare layer.

    Attributes:
        source: An activation function, or an unbuilt layer.
        layout: The layout in which its layers expect their inputs.
    """

    source: Any
    layout: Layout = CHANNELS_LAST

    @classmethod
    def of_activation(cls, activation: Any) -> "Template":
        source = resolved_option("activation", activation)
        return cls(
            copy_of(source, source.name) if isinstance(source, keras.layers.Layer) else source
        )

    def as_activation_in(self, layout: Layout) -> "Template":
        """An activation sees its layer's layout, as in Keras, unless that cannot matter."""
        if layout == CHANNELS_LAST or (
            self.source in _KERAS_ACTIVATIONS
            and "axis" not in inspect.signature(self.source).parameters
        ):
            return self
        return Template(self.source, layout)

    def call(self, layer: Any, x: Any, **keywords: Any) -> Any:
        """Calls a layer that it made on `x`, which is channels last, as the result is."""
        if self.layout == CHANNELS_LAST:
            return layer(x, **keywords)
        moved = self.layout.from_last(x)
        set_mask(moved, self.mask_for(layer, get_mask(x)))
        return self.layout.to_last(layer(moved, **keywords))

    def mask_for(self, layer: Any, mask: Any) -> Any:
        """Returns a mask of positions as `layer` takes it, when the channels are not last."""
        return mask

    def make(self, name: str, policy: Any) -> Any:
        if isinstance(self.source, keras.layers.Layer):
            layer = copy_of(self.source, name)
            layer.dtype_policy = policy
            return layer
        return keras.layers.Activation(self.source, name=name, dtype=policy)

    def serialized(self) -> Any:
        return keras.activations.serialize(self.source)


def copy_of(layer: Any, name: str) -> Any:
    if type(layer) is keras.layers.Lambda:
        return copy_of_lambda(layer, name)
    with fresh_sharing_scope():  # While a file loads, Keras would tie the copies' inner layers.
        config = layer.get_config()
        return type(layer).from_config({**config, "name": name} if "name" in config else config)


def is_stepwise(part: Template, input_shape: tuple[int | None, ...]) -> bool:
    """Whether `part` treats each step of channels-last inputs alone, and all alike."""
    if part.layout == CHANNELS_LAST and part.source in (
        "layer",
        "rms",
        "batch",
        *_KERAS_ACTIVATIONS,
    ):
        return True
    return in_isolation(_measure_stepwise, Probe(part), input_shape)


def check_stepwise(name: str, part: Template, input_shape: tuple[int | None, ...]) -> None:
    """Refuses to decode through a layer or function whose output at one step depends on others."""
    if not is_stepwise(part, input_shape):
        raise ValueError(
            f"Decoding needs `{name}` to treat each step alone, and all alike: it keeps no state "
            f"for it. Received: {name}={part.source}"
        )


def in_isolation(measure: Callable[..., Measured], *args: Any) -> Measured:
    """A new thread is eager, and outside the caller's tapes, strategy and Keras scopes."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(measure, *args).result()


class Probe:
    """A template's layer, called at inference on channels-last inputs."""

    def __init__(self, template: Template) -> None:
        self._template, self.layer = template, template.make("probe", "float32")

    def __call__(self, x: Any) -> Any:
        return ops.convert_to_numpy(self._template.call(self.layer, x, training=False))

    def prepared(self, shape: Sequence[int]) -> Any:
        """Builds the layer, and returns an input for it."""
        rng = np.random.default_rng(0)
        x = rng.normal(size=shape).astype(np.float32)
        self(x)
        for weight in self.layer.trainable_weights:  # A scale of zero would hide everything.
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        return x


def _measure_stepwise(probe: Probe, input_shape: tuple[int | None, ...]) -> bool:
    try:
        x = probe.prepared((1, 4, *(size or 4 for size in input_shape[2:])))
        steps = np.concatenate([probe(x[:, t : t + 1]) for t in range(4)], axis=1)
    except backend.tensors.SHAPE_ERRORS:  # It is tied to the length.
        return False
    whole = probe(x)
    return steps.shape == whole.shape and np.allclose(steps, whole, 1e-3, 1e-4, equal_nan=True)
