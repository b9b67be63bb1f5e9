"""Ragged inputs. A layer works on a dense form of them, and puts its outputs back in their rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow.tensors import passed

Restore = Callable[[Any], Any]


def is_ragged(inputs: Any) -> bool:
    return any(isinstance(x, tf.RaggedTensor) for x in _listed(inputs))


def refuse(inputs: Any, name: str = "`inputs`") -> None:
    if is_ragged(inputs):
        raise ValueError(
            f"{name} cannot be ragged here. Pad it with `x.to_tensor()`, and mark its real "
            "positions with the mask `tf.sequence_mask(x.row_lengths())`. Received: a ragged "
            f"tensor of shape {next(filter(is_ragged, _listed(inputs))).shape}"
        )


def as_dense(
    inputs: Any, mask: Any = None, *, axes: Sequence[int] | None = None, depth: int | None = None
) -> tuple[Any, Any, Restore]:
    if not is_ragged(inputs):
        return inputs, mask, _unchanged
    tensors = _listed(inputs)
    if depth is not None:
        tensors = [_with_depth(x, depth) for x in tensors]
    like, dense_mask = tensors[0], mask
    restore: Restore = _unchanged
    if is_ragged(tensors):
        like = in_the_same_rows(like, [*tensors[1:], *([] if mask is None else [mask])])
        rank, ragged_rank = like.shape.rank, like.ragged_rank
        if axes is None or any(axis % rank <= ragged_rank for axis in axes):
            densify, restore = _padded, functools.partial(_without_padding, like)
            mask = _all_real(like) if mask is None else tf.cast(mask, tf.bool)
        else:
            densify, restore = _as_examples, functools.partial(_from_examples, like)
        tensors = [densify(x) for x in (like, *tensors[1:])]
        dense_mask = None if mask is None else densify(mask)
    return tensors if isinstance(inputs, list | tuple) else tensors[0], dense_mask, restore


def in_the_same_rows(x: Any, others: Sequence[Any]) -> Any:
    message = "Ragged `inputs`, and their `mask`, must all be ragged and have the same row lengths."
    if len({getattr(each, "ragged_rank", 0) for each in (x, *others)}) > 1:
        shapes = ", ".join(f"{type(each).__name__} of shape {each.shape}" for each in (x, *others))
        raise ValueError(f"{message} Received: {shapes}")
    agreements = [
        tf.reduce_all(tf.equal(mine, tf.cast(theirs, mine.dtype)))
        for other in others
        for mine, theirs in zip(x.nested_row_splits, other.nested_row_splits, strict=True)
        if mine is not theirs
    ]
    if not agreements:
        return x
    return x.with_flat_values(_required(tf.reduce_all(agreements), message, x.flat_values))


def _listed(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, list | tuple) else [inputs]


def _unchanged(outputs: Any) -> Any:
    return outputs


def _required(condition: Any, message: str, values: Any) -> Any:
    holds = passed(condition, message, tuple)
    if not values.dtype.is_floating:
        with tf.control_dependencies([holds]):
            return tf.identity(values)
    return tf.where(holds, values, tf.constant(math.nan, values.dtype))


def _with_depth(x: Any, depth: int) -> Any:
    """Makes the last axis dense: by default, `tf.ragged.constant` makes even that one ragged."""
    if not is_ragged(x) or x.flat_values.shape.rank > 1:
        return x
    if is_ragged(x.values):
        return x.with_values(_with_depth(x.values, depth))
    message = f"Each vector on the last axis of `inputs` must have {depth} entries."
    values = _required(tf.reduce_all(tf.equal(x.row_lengths(), depth)), message, x.values)
    return tf.reshape(values, [-1, depth])


def _as_examples(x: Any) -> Any:
    return x.flat_values[(slice(None), *[None] * x.ragged_rank)]


def _from_examples(like: Any, outputs: Any) -> Any:
    return like.with_flat_values(tf.squeeze(outputs, list(range(1, like.ragged_rank + 1))))


def _all_real(x: Any) -> Any:
    """Returns a mask for all the axes of `x` but a dense last one."""
    sizes = tf.shape(x.flat_values)
    return x.with_flat_values(tf.ones(sizes[: max(x.flat_values.shape.rank - 1, 1)], tf.bool))


def _places(x: Any) -> Any:
    """Returns the row and the column of each of `x.values`."""
    # Unlike those of `to_tensor` and `from_tensor`, these ops compile under XLA.
    splits = tf.cast(x.row_splits, tf.int32)
    count = x.values.nrows(tf.int32) if is_ragged(x.values) else tf.shape(x.values)[0]
    indices = tf.range(count)
    rows = tf.searchsorted(splits, indices, side="right") - 1
    return tf.stack([rows, indices - tf.gather(splits, rows)], axis=1)


def _padded(x: Any) -> Any:
    if not is_ragged(x):
        return x
    if x.dtype == tf.bool:
        return _padded(tf.cast(x, tf.int32)) > 0
    values = _padded(x.values)
    longest = tf.maximum(tf.reduce_max(tf.cast(x.row_lengths(), tf.int32)), 1)
    shape = tf.concat([[x.nrows(tf.int32), longest], tf.shape(values)[1:]], axis=0)
    padded = tf.scatter_nd(_places(x), values, shape)
    padded.set_shape([*x.shape[:2], *values.shape[1:]])
    return padded


def _without_padding(like: Any, outputs: Any) -> Any:
    if not is_ragged(like):
        return outputs
    return like.with_values(_without_padding(like.values, tf.gather_nd(outputs, _places(like))))
