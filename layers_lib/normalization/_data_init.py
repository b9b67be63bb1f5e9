"""The statistics of a layer's outputs over its first batch."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from layers_lib import _replicas, _tensors


def all_steps(inputs: Any, mask: Any, depth: int) -> tuple[Any, Any]:
    """Returns the steps that `depth` nested `TimeDistributed`s take, and their mask, as a batch."""

    def merged(x: Any) -> Any:
        sizes = tf.shape(x)
        batch = tf.reduce_prod(sizes[: depth + 1], keepdims=True)
        x_merged = tf.reshape(x, tf.concat([batch, sizes[depth + 1 :]], 0))
        return tf.ensure_shape(x_merged, [None, *x.shape[depth + 1 :]])

    return merged(inputs), None if mask is None else merged(mask)


def outside_the_loop(inputs: Any) -> Any:
    """Returns a context for ops that are to run once, before a traced loop over `inputs`."""
    return inputs.graph.as_default() if tf.is_symbolic_tensor(inputs) else contextlib.nullcontext()


def pooled_moments(
    wanted: Any, outputs: Callable[[], tuple[Any, Any]], like: Any
) -> tuple[Any, Any, Any]:
    """Returns each unit's count, mean and variance over all replicas, or zeros unless `wanted`.

    Args:
        wanted: A boolean tensor, equal on all replicas.
        outputs: Returns the values, with the units last, and their mask or `None`.
        like: A vector with an entry for each unit, in the dtype to use.
    """
    nothing = tf.stack([tf.zeros_like(like)] * 3)
    own = tf.cond(wanted, lambda: _moments(*outputs(), like), lambda: nothing)
    counts, means, variances = tf.unstack(_from_each_replica(tf.stop_gradient(own)), 3, axis=1)
    count = tf.reduce_sum(counts, 0)
    shares = counts / tf.maximum(count, 1)
    mean = tf.reduce_sum(shares * means, 0)
    return count, mean, tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)


def _moments(values: Any, mask: Any, like: Any) -> Any:
    values = tf.cast(values, like.dtype)
    real = tf.ones_like(values[..., :1], tf.bool)
    if mask is not None:
        real &= _tensors.leading("mask", tf.cast(mask, tf.bool), values.shape)

    def total(x: Any) -> Any:
        return tf.reduce_sum(tf.where(real, x, 0), list(range(values.shape.rank - 1)))

    count = total(tf.ones_like(values))
    mean = total(values) / tf.maximum(count, 1)
    mean += total(values - mean) / tf.maximum(count, 1)  # Takes out the first sum's rounding.
    variance = total(tf.square(values - mean)) / tf.maximum(count, 1)
    return tf.reshape(tf.stack([count, mean, variance]), [3, like.shape[0]])


def _from_each_replica(own: Any) -> Any:
    """Stacks the replicas' tensors. A collective cannot be inside `tf.cond`, so it always runs."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return own[None]
    is_mine = tf.range(context.num_replicas_in_sync) == context.replica_id_in_sync_group
    return _replicas.sum_over_replicas(tf.where(is_mine[:, None, None], own, 0))
