"""What the stacks have in common."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _private


def are_layers(values: Any) -> bool:
    """Whether `values` is a list or tuple of one or more Keras layers."""
    return (
        isinstance(values, Sequence)
        and len(values) > 0
        and all(isinstance(value, keras.Layer) for value in values)
    )


def with_mask(tensor: Any, mask: Any) -> Any:
    """Returns a copy of `tensor` that carries `mask`, or `tensor` itself if there is none."""
    if mask is None:
        return tensor
    copy = tf.identity(tensor)
    _private.set_mask(copy, mask)
    return copy


def unlinked(tensor: Any) -> Any:
    """Returns a `KerasTensor` like `tensor`, with its mask, that no layer has produced yet."""
    if tensor is None:
        return None
    fresh = keras.KerasTensor(tensor.shape, tensor.dtype, tensor.sparse, tensor.ragged)
    _private.set_mask(fresh, _private.get_mask(tensor))
    return fresh
