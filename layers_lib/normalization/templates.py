"""The `norm` argument of other layers, and finding out what a norm looks at."""

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._core.layout import CHANNELS_LAST, Layout
from layers_lib._core.templates import Probe, Template, copy_of, in_isolation
from layers_lib._core.tensors import as_tensor
from layers_lib.normalization._batch import BatchNormalization
from layers_lib.normalization.group_normalization import GroupNorm, InstanceNorm
from layers_lib.normalization.layer_normalization import LayerNorm
from layers_lib.normalization.rms_normalization import RMSNorm

_NORMS = {
    "layer": LayerNorm,
    "rms": RMSNorm,
    "group": GroupNorm,
    "instance": InstanceNorm,
    "batch": BatchNormalization,
}
_POOLING_NORMS = (GroupNorm, InstanceNorm, keras.layers.GroupNormalization)
_NORMS_WITH_AN_AXIS = (
    *_NORMS.values(),
    keras.layers.BatchNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
    keras.layers.UnitNormalization,
)


class NormTemplate(Template):
    """Its source is an unbuilt layer, or the name of a norm."""

    @classmethod
    def of_norm(cls, norm: Any, name: str = "norm") -> "NormTemplate":
        if isinstance(norm, dict):
            norm = keras.saving.deserialize_keras_object(norm)
        if isinstance(norm, keras.layers.Layer):
            return cls(copy_of(norm, norm.name))
        if isinstance(norm, str) and norm.lower() in _NORMS:
            return cls(norm.lower())
        raise ValueError(
            f"`{name}` must be {', '.join(map(repr, _NORMS))}, a layer instance or None. "
            f"Received: {name}={norm!r}"
        )

    def as_norm_in(self, layout: Layout) -> "NormTemplate":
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
                return NormTemplate(type(self.source).from_config(config))
        return NormTemplate(self.source, layout)

    @property
    def pools_space(self) -> bool:
        """Whether it is known to pool each example over every spatial axis."""
        kind = _NORMS[self.source] if isinstance(self.source, str) else type(self.source)
        return issubclass(kind, _POOLING_NORMS)

    def make(self, name: str, policy: Any) -> Any:
        if isinstance(self.source, str):
            return _NORMS[self.source](name=name, dtype=policy)
        return super().make(name, policy)

    def mask_for(self, layer: Any, mask: Any) -> Any:
        """The mask of `LayerNorm` and `RMSNorm` is of the leading axes."""
        is_its_own = mask is not None and isinstance(layer, LayerNorm | RMSNorm)
        return ops.expand_dims(mask, self.layout.axis) if is_its_own else mask

    def serialized(self) -> Any:
        return self.source if isinstance(self.source, str) else super().serialized()


@dataclasses.dataclass(frozen=True)
class Reach:
    """What a norm's outputs depend on at inference.

    Attributes:
        looks_ahead: The axes along which later positions change earlier outputs.
        reads_padding: Whether they do so even when they are masked.
    """

    looks_ahead: frozenset[int] = frozenset()
    reads_padding: bool = False


def reach_of(norm: NormTemplate, input_shape: tuple[int | None, ...]) -> Reach:
    """Tries a copy of `norm` on a small input, so that anyone's layer is judged by what it does."""
    if isinstance(norm.source, str):  # The block has refused any that pools a causal axis.
        return Reach()
    return in_isolation(_measure_reach, Probe(norm), input_shape)


def _measure_reach(probe: Probe, input_shape: tuple[int | None, ...]) -> Reach:
    spatial_axes = range(1, len(input_shape) - 1)
    try:
        x = probe.prepared((1, *[4] * len(spatial_axes), input_shape[-1] or 1))
    except ValueError:  # It is tied to the spatial sizes, so assume the worst.
        return Reach(frozenset(spatial_axes), reads_padding=True)

    def last_position_matters(axis: int, masked: bool) -> bool:
        real = np.indices(x.shape[:-1])[axis] < 3
        outputs = []
        for values in (x, np.where(real[..., None], x, 10 * x + 10)):
            tensor = as_tensor(values, "float32")
            if masked and probe.layer.supports_masking:
                set_mask(tensor, as_tensor(real))
            outputs.append(probe(tensor)[real])
        return not np.allclose(outputs[0], outputs[1], atol=1e-4, equal_nan=True)

    axes = frozenset(axis for axis in spatial_axes if last_position_matters(axis, masked=False))
    return Reach(axes, any(last_position_matters(axis, masked=True) for axis in axes))
