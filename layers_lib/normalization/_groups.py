"""The arithmetic of group normalization, on arguments that have been checked."""

import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from layers_lib._backends import specialized
from layers_lib._core.moments import (
    flattened,
    group_statistics,
    inverse_deviation,
    over_positions,
    pooled,
    shaped_like,
)
from layers_lib._core.tensors import constant, largest


@specialized("group_norm")
def standardize_groups(x: Any, gamma: Any, beta: Any, epsilon: float, mask: Any = None) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * gamma + beta`.

    Args:
        x: `[batch, *positions, channels]`.
        gamma: `[groups, channels in a group]`.
        beta: Like `gamma`.
        epsilon: Added to the variance.
        mask: `[batch, *positions, 1]`, or a shape that broadcasts to it.
    """
    flat = flattened(x)
    if mask is None:
        shifted, mean, inverse = group_statistics(flat, gamma.shape, epsilon)
        centered = shifted - mean
    else:
        real = flattened(mask & ops.ones_like(x[..., :1], "bool"))
        centered, inverse = _masked_statistics(flat, gamma.shape, epsilon, real)
    return shaped_like(x, centered * (inverse * ops.reshape(gamma, [-1])) + ops.reshape(beta, [-1]))


def _masked_statistics(x: Any, layout: Any, epsilon: float, real: Any) -> Sequence[Any]:
    """Returns `x - mean` and `1 / deviation`. It selects, since padding may hold NaN."""
    count, zero = over_positions(ops.cast(real, x.dtype)), ops.zeros((), x.dtype)
    top = largest(ops.where(real, x, constant(-math.inf, x.dtype)), 1, keepdims=True)
    shifted = ops.where(real, x - ops.stop_gradient(pooled(top, layout, largest)), zero)
    mean = pooled(over_positions(shifted), layout) / ops.maximum(count, 1)
    centered = ops.where(real, shifted - mean, zero)
    variance = pooled(over_positions(ops.square(centered)), layout) / ops.maximum(count, 1)
    # With `epsilon=0`, an example that is all padding would put NaN in the weights' gradients.
    return centered, inverse_deviation(ops.where(count > 0, variance, zero + 1), epsilon)
