"""Sample weights, masks and reductions of a loss that has one value for each position."""

import contextlib
from typing import Any

import tensorflow as tf

from layers_lib import _private, _replicas, _tensors


def weights_like(losses: Any, sample_weight: Any, mask: Any) -> Any:
    """Returns the weight of each of `losses`: its sample weight or 1, and 0 where masked."""
    weights = tf.ones((), losses.dtype)
    if sample_weight is not None:
        sample_weight = _tensors.as_tensor(sample_weight, losses.dtype)
        weights = _tensors.leading("sample_weight", sample_weight, losses.shape)
    if mask is not None:
        real = _tensors.leading("mask", _tensors.as_tensor(mask, tf.bool), losses.shape)
        weights = tf.where(real, weights, 0)
    return tf.broadcast_to(weights, tf.shape(losses))


def reduce(losses: Any, sample_weight: Any, mask: Any, reduction: str | None) -> Any:
    """Applies a Keras `reduction` to the unmasked `losses`."""
    weights = weights_like(losses, sample_weight, mask)
    if reduction in (None, "none"):
        return losses * weights
    total = tf.reduce_sum(losses * weights)
    if reduction == "sum":
        return _reportable(total)
    if reduction != "mean_with_sample_weight":
        weights = weights_like(losses, None, mask)
    return _replicas.part_of_mean(total, tf.reduce_sum(weights))


def _reportable(total: Any) -> Any:
    """Returns a replica's own sum, except to Keras, which would misreport it for uneven shares."""
    if _private.in_compiled_loss():
        with contextlib.suppress(_replicas.OutOfReachError):
            return _replicas.part_of_sum(total)
    return total
