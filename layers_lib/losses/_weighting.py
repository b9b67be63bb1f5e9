"""Sample weights, masks and reductions of a loss that has one value for each position."""

from typing import Any

import tensorflow as tf

from layers_lib import _tensors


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
    return values[(..., *[tf.newaxis] * (positions.rank - rank))]


def weights_like(losses: Any, sample_weight: Any, mask: Any) -> Any:
    """Returns the weight of each of `losses`: its sample weight or 1, and 0 where masked."""
    weights = tf.ones((), losses.dtype)
    if sample_weight is not None:
        sample_weight = _tensors.as_tensor(sample_weight, losses.dtype)
        weights = leading("sample_weight", sample_weight, losses.shape)
    if mask is not None:
        real = leading("mask", _tensors.as_tensor(mask, tf.bool), losses.shape)
        weights = tf.where(real, weights, 0)
    return tf.broadcast_to(weights, tf.shape(losses))


def reduce(losses: Any, sample_weight: Any, mask: Any, reduction: str | None) -> Any:
    """Applies a Keras `reduction` to the unmasked `losses`."""
    weights = weights_like(losses, sample_weight, mask)
    if reduction in (None, "none"):
        return losses * weights
    total = tf.reduce_sum(losses * weights)
    if reduction == "sum":
        return total
    if reduction != "mean_with_sample_weight":
        weights = weights_like(losses, None, mask)
    # Replicas' gradients are summed, so each contributes a share of the mean, as in Keras.
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    return tf.math.divide_no_nan(total, tf.reduce_sum(weights) * replicas)
