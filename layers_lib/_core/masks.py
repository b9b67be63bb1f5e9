"""Finding, attaching, checking and applying Keras masks."""

import functools
from typing import Any

import keras
from keras import ops

from layers_lib._backends import specialized
from layers_lib._backends.private_keras.attachments import get_mask, set_mask
from layers_lib._core.layout import CHANNELS_LAST, Layout
from layers_lib._core.shapes import can_be_equal, shape_of


@specialized("tensors")
def alias(tensor: Any) -> Any:
    """Returns another tensor of the same value, which has no mask."""
    return ops.copy(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    """Returns a copy of `tensor` that carries `mask`, or `tensor` itself if there is none."""
    if mask is None:
        return tensor
    copy = alias(tensor)
    set_mask(copy, mask)
    return copy


def mask_of(tensor: Any, mask: Any) -> Any:
    """Returns `mask`, or else that of `tensor`: Keras passes none to a call with more tensors."""
    return keras.tree.map_structure(get_mask, tensor) if mask is None else mask


def first_mask(masks: Any) -> Any:
    """Returns the mask of a layer's first input, given that or a list with each input's."""
    return masks[0] if isinstance(masks, list | tuple) else masks


def common_mask(masks: Any) -> Any:
    """Returns where all of a merge's inputs are real, or `None` if none has a mask."""
    present = [mask for mask in keras.tree.flatten(masks) if mask is not None]
    return functools.reduce(ops.logical_and, present) if present else None


def checked_mask(mask: Any, inputs: Any, layout: Layout = CHANNELS_LAST, name: str = "mask") -> Any:
    """Returns `mask` as booleans. Broadcasting one of another shape would hide a mistake."""
    mask = ops.cast(mask, "bool")
    positions = layout.shape_to_last(shape_of(inputs))[:-1]
    if not can_be_equal(positions, shape_of(mask)):
        raise ValueError(
            f"`{name}` must have the shape of its inputs without their channels, {positions}. "
            f"Received: {name} of shape {shape_of(mask)}"
        )
    return mask


def zeroed(x: Any, mask: Any) -> Any:
    """Returns `x` with zeros at masked positions. It is not a product: they may hold NaN."""
    if mask is None:
        return x
    return ops.where(ops.expand_dims(checked_mask(mask, x), -1), x, ops.zeros((), x.dtype))
