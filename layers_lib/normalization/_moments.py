"""Each unit's count, mean and variance, on one replica and over all of them."""

from typing import Any

from keras import ops

from layers_lib._core.replicas import from_each_replica
from layers_lib._core.shapes import shape_of
from layers_lib._core.tensors import leading


def own_moments(values: Any, mask: Any, units: int) -> Any:
    """Stacks the three for the real positions of `values`, whose units are last."""
    real = ops.ones_like(values[..., :1], "bool")
    if mask is not None:
        real = real & leading("mask", ops.cast(mask, "bool"), shape_of(values))

    def kept(x: Any) -> Any:
        return x if mask is None else ops.where(real, x, 0)

    axes = list(range(values.ndim - 1))
    count = ops.sum(ops.cast(real, values.dtype))
    mean = ops.sum(kept(values), axes) / ops.maximum(count, 1)
    # This takes out the first sum's rounding.
    mean = mean + ops.stop_gradient(ops.sum(kept(values - mean), axes) / ops.maximum(count, 1))
    variance = ops.sum(ops.square(kept(values - mean)), axes) / ops.maximum(count, 1)
    return ops.reshape(ops.stack([count + ops.zeros_like(mean), mean, variance]), [3, units])


def pooled(own: Any, instead: str) -> tuple[Any, Any, Any]:
    """Returns the whole batch's three. Unlike sums of squares, it suits a large mean too."""
    counts, means, variances = ops.unstack(from_each_replica(own, instead), 3, axis=1)
    count = ops.sum(counts, 0)
    shares = counts / ops.maximum(count, 1)
    mean = ops.sum(shares * means, 0)
    return count, mean, ops.sum(shares * (variances + ops.square(means - mean)), 0)
