"""The arithmetic of layer normalization, on arguments that have been checked."""

from typing import Any

from keras import ops

from layers_lib._backends import specialized
from layers_lib._core.moments import inverse_deviation
from layers_lib._core.shapes import is_among


@specialized("layer_norm")
def standardize(
    given: Any,
    gamma: Any,
    beta: Any,
    *,
    wide: str,
    axes: tuple[int, ...],
    epsilon: float,
    mask: Any,
) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * gamma + beta` over ascending `axes`.

    `x` is `given`, cast to `wide`, which is the dtype of `gamma` and `beta`.
    """
    x = ops.cast(given, wide)
    every_axis = range(x.ndim)
    if mask is not None:
        real = ops.ones_like(x) * ops.cast(mask, x.dtype)
        count = ops.maximum(ops.sum(real, axes, keepdims=True), 1)

    def mean(values: Any) -> Any:
        if mask is None:
            return ops.mean(values, axes, keepdims=True)
        return ops.sum(ops.where(mask, values, 0), axes, keepdims=True) / count

    # Near a large mean, differences from a nearby pivot are exact and the mean itself is not.
    first = tuple(slice(1 if is_among(axis, axes) else None) for axis in every_axis)
    shifted = x - ops.stop_gradient(x[first] if mask is None else mean(x))
    centered = shifted - mean(shifted)
    y = centered * inverse_deviation(mean(ops.square(centered)), epsilon)

    def spread(weight: Any) -> Any:
        return weight[
            tuple(slice(None) if is_among(a, axes) else None for a in every_axis[axes[0] :])
        ]

    if gamma is not None:
        y = y * spread(gamma)
    return y if beta is None else y + spread(beta)
