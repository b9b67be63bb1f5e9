"""The arithmetic of layer and root mean square normalization, on checked arguments."""

from collections.abc import Callable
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
    mean = _mean_over(x, axes, mask)
    # Near a large mean, differences from a nearby pivot are exact and the mean itself is not.
    first = tuple(slice(1 if is_among(axis, axes) else None) for axis in range(x.ndim))
    shifted = x - ops.stop_gradient(x[first] if mask is None else mean(x))
    centered = shifted - mean(shifted)
    y = centered * inverse_deviation(mean(ops.square(centered)), epsilon)
    return _weighted(y, gamma, beta, axes)


def scale_to_unit_power(
    given: Any,
    gamma: Any,
    beta: Any,
    *,
    wide: str,
    axes: tuple[int, ...],
    epsilon: float,
    mask: Any,
) -> Any:
    """Like `standardize`, with no mean taken out."""
    x = ops.cast(given, wide)
    y = x * inverse_deviation(_mean_over(x, axes, mask)(ops.square(x)), epsilon)
    return _weighted(y, gamma, beta, axes)


def _mean_over(x: Any, axes: tuple[int, ...], mask: Any) -> Callable[[Any], Any]:
    if mask is None:
        return lambda values: ops.mean(values, axes, keepdims=True)
    real = ops.ones_like(x) * ops.cast(mask, x.dtype)
    count = ops.maximum(ops.sum(real, axes, keepdims=True), 1)
    return lambda values: ops.sum(ops.where(mask, values, 0), axes, keepdims=True) / count


def _weighted(y: Any, gamma: Any, beta: Any, axes: tuple[int, ...]) -> Any:
    spread = tuple(slice(None) if is_among(a, axes) else None for a in range(axes[0], y.ndim))
    if gamma is not None:
        y = y * gamma[spread]
    return y if beta is None else y + beta[spread]
