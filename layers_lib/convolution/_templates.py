"""A block's `norm` and `activation`: copying them, and finding out what a norm looks at."""

import concurrent.futures
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from layers_lib._layout import CHANNELS_LAST, Layout
from layers_lib._private import copy_of_lambda, fresh_sharing_scope, get_mask, set_mask
from layers_lib.convolution import _options
from layers_lib.normalization import GroupNorm, InstanceNorm, LayerNorm

_NORMS = {
    "layer": LayerNorm,
    "group": GroupNorm,
    "instance": InstanceNorm,
    "batch": keras.layers.BatchNormalization,
}
_POOLING_NORMS = (GroupNorm, InstanceNorm, keras.layers.GroupNormalization)
_NORMS_WITH_AN_AXIS = (
    *_NORMS.values(),
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
    keras.layers.UnitNormalization,
)
_KERAS_ACTIVATIONS = [value for value in vars(keras.activations).values() if callable(value)]

Measured = TypeVar("Measured")


@dataclasses.dataclass(frozen=True)
class Template:
    """Makes sublayers. It also hides its source from Keras, which would track a bare layer.

    Attributes:
        source: The name of a norm, an activation function, or an unbuilt layer.
        layout: The layout in which its layers expect their inputs.
    """

    source: Any
    layout: Layout = CHANNELS_LAST

    @classmethod
    def of_norm(cls, norm: Any) -> "Template":
        if isinstance(norm, dict):
            norm = keras.saving.deserialize_keras_object(norm)
        if isinstance(norm, keras.layers.Layer):
            return cls(_copy(norm, norm.name))
        if isinstance(norm, str) and norm.lower() in _NORMS:
            return cls(norm.lower())
        raise ValueError(
            f"`norm` must be {', '.join(map(repr, _NORMS))}, a layer instance or None. "
            f"Received: norm={norm!r}"
        )

    @classmethod
    def of_activation(cls, activation: Any) -> "Template":
        source = _options.resolved("activation", activation)
        return cls(_copy(source, source.name) if isinstance(source, keras.layers.Layer) else source)

    def as_activation_in(self, layout: Layout) -> "Template":
        """An activation sees its layer's layout, as in Keras, unless that cannot matter."""
        if layout == CHANNELS_LAST or (
            self.source in _KERAS_ACTIVATIONS
            and "axis" not in inspect.signature(self.source).parameters
        ):
            return self
        return Template(self.source, layout)

    def as_norm_in(self, layout: Layout) -> "Template":
        """A name means a norm of the channels. A layer counts its `axis` in `layout`."""
        if layout == CHANNELS_LAST or isinstance(self.source, str):
            return self
        if type(self.source) in _NORMS_WITH_AN_AXIS:
            axes = keras.tree.flatten(self.source.axis)
            if min(axes) < 0:
                raise ValueError(
                    "In a channels-first block, `norm` must count its `axis` from the front. Give "
                    f"it `axis=1` for the channels. Received: a norm with axis={self.source.axis}"
                )
            if axes == [layout.axis]:  # Keras's norms can place a mask only with channels last.
                config = self.source.get_config() | {"axis": -1}
                return Template(type(self.source).from_config(config))
        return Template(self.source, layout)

    def call(self, layer: Any, x: Any, **keywords: Any) -> Any:
        """Calls a layer that it made on `x`, which is channels last, as the result is."""
        if self.layout == CHANNELS_LAST:
            return layer(x, **keywords)
        moved = self.layout.from_last(x)
        set_mask(moved, _mask_for(layer, get_mask(x), self.layout))
        return self.layout.to_last(layer(moved, **keywords))

    def make(self, name: str, policy: Any) -> Any:
        if isinstance(self.source, keras.layers.Layer):
            layer = _copy(self.source, name)
            layer.dtype_policy = policy
            return layer
        if isinstance(self.source, str):
            return _NORMS[self.source](name=name, dtype=policy)
        return keras.layers.Activation(self.source, name=name, dtype=policy)

    @property
    def pools_space(self) -> bool:
        """Whether it is known to pool each example over every spatial axis."""
        kind = _NORMS[self.source] if isinstance(self.source, str) else type(self.source)
        return issubclass(kind, _POOLING_NORMS)

    def serialized(self) -> Any:
        if isinstance(self.source, str):
            return self.source
        return keras.activations.serialize(self.source)


def _mask_for(layer: Any, mask: Any, layout: Layout) -> Any:
    """Returns a mask of positions as `layer` takes it: `LayerNorm`'s is of the leading axes."""
    if mask is None or layout == CHANNELS_LAST or not isinstance(layer, LayerNorm):
        return mask
    return tf.expand_dims(mask, layout.axis)


def _copy(layer: Any, name: str) -> Any:
    if type(layer) is keras.layers.Lambda:
        return copy_of_lambda(layer, name)
    with fresh_sharing_scope():  # While a file loads, Keras would tie the copies' inner layers.
        config = layer.get_config()
        return type(layer).from_config({**config, "name": name} if "name" in config else config)


@dataclasses.dataclass(frozen=True)
class Reach:
    """What a norm's outputs depend on at inference.

    Attributes:
        looks_ahead: The axes along which later positions change earlier outputs.
        reads_padding: Whether they do so even when they are masked.
    """

    looks_ahead: frozenset[int] = frozenset()
    reads_padding: bool = False


def reach_of(norm: Template, input_shape: tuple[int | None, ...]) -> Reach:
    """Tries a copy of `norm` on a small input, so that anyone's layer is judged by what it does."""
    if isinstance(norm.source, str):  # The block has refused any that pools a causal axis.
        return Reach()
    return _in_isolation(_measure_reach, _Probe(norm), input_shape)


def is_stepwise(part: Template, input_shape: tuple[int | None, ...]) -> bool:
    """Whether `part` treats each step of channels-last inputs alone, and all alike."""
    if part.layout == CHANNELS_LAST and part.source in ("layer", "batch", *_KERAS_ACTIVATIONS):
        return True
    return _in_isolation(_measure_stepwise, _Probe(part), input_shape)


def check_stepwise(name: str, part: Template, input_shape: tuple[int | None, ...]) -> None:
    """Refuses to decode through a layer or function whose output at one step depends on others."""
    if not is_stepwise(part, input_shape):
        raise ValueError(
            f"Decoding needs `{name}` to treat each step alone, and all alike: it keeps no state "
            f"for it. Received: {name}={part.source}"
        )


def _in_isolation(measure: Callable[..., Measured], *args: Any) -> Measured:
    """A new thread is eager, and outside the caller's strategy and Keras scopes."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(measure, *args).result()


class _Probe:
    """A template's layer, called at inference on channels-last inputs."""

    def __init__(self, template: Template) -> None:
        self._template, self.layer = template, template.make("probe", "float32")

    def __call__(self, x: Any) -> Any:
        return np.asarray(self._template.call(self.layer, x, training=False))

    def prepared(self, shape: Sequence[int]) -> Any:
        """Builds the layer, and returns an input for it."""
        rng = np.random.default_rng(0)
        x = rng.normal(size=shape)
        self(x)
        for weight in self.layer.trainable_weights:  # A scale of zero would hide everything.
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        return x


def _measure_stepwise(probe: _Probe, input_shape: tuple[int | None, ...]) -> bool:
    try:
        x = probe.prepared((1, 4, *(size or 4 for size in input_shape[2:])))
        steps = np.concatenate([probe(x[:, t : t + 1]) for t in range(4)], axis=1)
    except (ValueError, tf.errors.InvalidArgumentError):  # It is tied to the length.
        return False
    whole = probe(x)
    return steps.shape == whole.shape and np.allclose(steps, whole, 1e-3, 1e-4, equal_nan=True)


def _measure_reach(probe: _Probe, input_shape: tuple[int | None, ...]) -> Reach:
    spatial_axes = range(1, len(input_shape) - 1)
    try:
        x = probe.prepared((1, *[4] * len(spatial_axes), input_shape[-1] or 1))
    except ValueError:  # It is tied to the spatial sizes, so assume the worst.
        return Reach(frozenset(spatial_axes), reads_padding=True)

    def last_position_matters(axis: int, masked: bool) -> bool:
        real = np.indices(x.shape[:-1])[axis] < 3
        outputs = []
        for values in (x, np.where(real[..., None], x, 10 * x + 10)):
            tensor = tf.constant(values, tf.float32)
            if masked and probe.layer.supports_masking:
                set_mask(tensor, tf.constant(real))
            outputs.append(probe(tensor)[real])
        return not np.allclose(outputs[0], outputs[1], atol=1e-4, equal_nan=True)

    axes = frozenset(axis for axis in spatial_axes if last_position_matters(axis, masked=False))
    return Reach(axes, any(last_position_matters(axis, masked=True) for axis in axes))
