"""Conversions that every stateless function applies to what users pass it."""

from typing import Any

import keras
import tensorflow as tf

from layers_lib import _ragged


def float_dtype(dtype: Any) -> tf.DType:
    """Returns `dtype` if it is floating point, and Keras's default float otherwise."""
    dtype = tf.as_dtype(dtype)
    if dtype.is_complex or dtype == tf.string:
        raise ValueError(f"Expected a tensor of real numbers. Received one of dtype {dtype.name}")
    return dtype if dtype.is_floating else tf.as_dtype(keras.config.floatx())


def wide_dtype(*dtypes: Any) -> tf.DType:
    """Returns the dtype for statistics: float64 if any of `dtypes` is, and float32 otherwise."""
    return tf.float64 if any(tf.as_dtype(dtype) == tf.float64 for dtype in dtypes) else tf.float32


def as_tensor(value: Any, dtype: Any = None) -> Any:
    """Returns a tensor, variable, array or list as a dense tensor, cast to `dtype` if given."""
    if isinstance(value, keras.Variable):
        value = value.value
    if isinstance(value, tf.RaggedTensor):
        _ragged.refuse(value, "An input")
    # The hint keeps Python floats from passing through float32 on their way to float64.
    hint = None
    if isinstance(value, list | tuple | float):
        is_whole = all(isinstance(each, int) for each in tf.nest.flatten(value))
        hint = dtype or (None if is_whole and tf.nest.flatten(value) else keras.config.floatx())
    tensor = tf.convert_to_tensor(value, dtype_hint=hint)
    return tensor if dtype is None else tf.cast(tensor, dtype)


def is_list_of_shapes(shapes: Any) -> bool:
    """Whether a layer was given a list of tensors, going by what Keras passes to `build`."""
    listed = isinstance(shapes, list | tuple)
    return listed and all(isinstance(shape, list | tuple | tf.TensorShape) for shape in shapes)


def leading(name: str, values: Any, positions: tf.TensorShape) -> Any:
    """Gives `values`, which describe the leading axes of `positions`, the rank of `positions`."""
    if values.shape.rank == positions.rank + 1 and values.shape[-1] == 1:
        values = values[..., 0]
    rank = values.shape.rank
    fits = rank is not None and rank <= positions.rank
    if not fits or any(
        mine not in (None, 1) and theirs not in (None, mine)
        for mine, theirs in zip(values.shape, positions[:rank], strict=True)
    ):
        raise ValueError(
            f"`{name}` must match the leading axes of the positions, {positions}: one entry for "
            f"each example, say, or for each position. Received: {name} of shape {values.shape}"
        )
    for _ in range(positions.rank - rank):
        values = tf.expand_dims(values, -1)
    return values


def broadcast_like(name: str, values: Any, like: Any) -> Any:
    """Broadcasts `values` to the shape of `like`, never the reverse. A scalar stays a scalar."""
    rank = values.shape.rank
    if rank == 0:
        return values
    fits = rank is not None and rank <= like.shape.rank
    if not fits or any(
        mine not in (None, 1) and theirs not in (None, mine)
        for mine, theirs in zip(values.shape, like.shape[-rank:], strict=True)
    ):
        raise ValueError(
            f"`{name}` must broadcast to the shape {like.shape}. "
            f"Received: {name} of shape {values.shape}"
        )
    return tf.broadcast_to(values, tf.shape(like))
