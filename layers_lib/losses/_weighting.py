"""Sample weights, masks and reductions of a loss that has one value for each position."""

from typing import Any

from keras import ops

from layers_lib._core.replicas import part_of_mean, part_of_sum
from layers_lib._core.shapes import shape_of
from layers_lib._core.tensors import as_tensor, leading


def weights_like(losses: Any, sample_weight: Any, mask: Any) -> Any:
    """Returns the weight of each of `losses`: its sample weight or 1, and 0 where masked."""
    weights = ops.ones((), losses.dtype)
    if sample_weight is not None:
        sample_weight = as_tensor(sample_weight, losses.dtype)
        weights = leading("sample_weight", sample_weight, shape_of(losses))
    if mask is not None:
        real = leading("mask", as_tensor(mask, "bool"), shape_of(losses))
        weights = ops.where(real, weights, 0)
    return ops.broadcast_to(weights, ops.shape(losses))


def reduce(losses: Any, sample_weight: Any, mask: Any, reduction: str | None) -> Any:
    """Applies a Keras `reduction` to the unmasked `losses`."""
    weights = weights_like(losses, sample_weight, mask)
    if reduction in (None, "none"):
        return losses * weights
    total = ops.sum(losses * weights)
    if reduction == "sum":
        return part_of_sum(total)
    if reduction != "mean_with_sample_weight":
        weights = weights_like(losses, None, mask)
    return part_of_mean(total, ops.sum(weights))
