"""The arithmetic that the norms share with their tuned kernels.

For groups, inputs are seen as `[batch, positions, channels]`, and statistics as
`[batch, 1, channels]`. Sums run over the positions first and the groups afterwards, so large ops
have the channels innermost.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from layers_lib._backends import specialized
from layers_lib._core.tensors import largest


def inverse_deviation(variance: Any, epsilon: Any) -> Any:
    """Returns `1 / sqrt(variance + epsilon)`."""
    # Not `rsqrt`, whose gradient cubes it and underflows. An overflow must not pass for y = beta.
    return ops.where(variance < math.inf, 1 / ops.sqrt(variance + epsilon), math.nan)


def group_statistics(x: Any, layout: Any, epsilon: Any) -> Sequence[Any]:
    """Returns `x - pivot`, its mean and `1 / deviation`. `layout` is the shape of `gamma`."""
    count = position_count(x)
    # Near a large mean, differences from a nearby pivot are exact and the mean itself is not.
    shifted = x - ops.stop_gradient(pooled(over_positions(x[:, :1]), layout, largest))
    mean = pooled(over_positions(shifted), layout) / count
    variance = pooled(over_positions(squared_difference(shifted, mean)), layout) / count
    return shifted, mean, inverse_deviation(variance, epsilon)


def pooled(values: Any, layout: Any, reduce: Callable[..., Any] = ops.mean) -> Any:
    """Gives each channel of `[batch, 1, channels]` its group's mean, or another reduction."""
    groups, size = layout
    if size == 1:
        return values
    values = reduce(ops.reshape(values, [-1, groups, size]), 2, keepdims=True)
    return ops.reshape(ops.tile(values, [1, 1, size]), [-1, 1, groups * size])


def over_positions(x: Any) -> Any:
    return ops.sum(x, 1, keepdims=True)


def position_count(x: Any) -> Any:
    return ops.cast(ops.maximum(ops.shape(x)[1], 1), x.dtype)


@specialized("tensors")
def squared_difference(x: Any, y: Any) -> Any:
    return ops.square(x - y)


def flattened(x: Any) -> Any:
    batch, *positions, channels = ops.shape(x)
    return ops.reshape(x, [batch, functools.reduce(operator.mul, positions, 1), channels])


def shaped_like(x: Any, flat: Any) -> Any:
    return ops.reshape(flat, ops.shape(x))
