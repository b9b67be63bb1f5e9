"""Group normalization with a derived tangent, which JAX transposes into the usual backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from layers_lib._core.moments import (
    flattened,
    group_statistics,
    over_positions,
    pooled,
    position_count,
    shaped_like,
)


def standardize_groups(
    plain: Callable[..., Any], x: Any, gamma: Any, beta: Any, epsilon: float, mask: Any = None
) -> Any:
    if mask is not None:
        return plain(x, gamma, beta, epsilon, mask)
    return shaped_like(x, _standardized(epsilon, flattened(x), gamma, beta))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standardized(epsilon: float, x: Any, gamma: Any, beta: Any) -> Any:
    return _with_statistics(epsilon, x, gamma, beta)[0]


def _with_statistics(epsilon: float, x: Any, gamma: Any, beta: Any) -> tuple[Any, ...]:
    shifted, mean, inverse = group_statistics(x, gamma.shape, epsilon)
    return (shifted - mean) * (inverse * gamma.ravel()) + beta.ravel(), shifted, mean, inverse


@_standardized.defjvp
def _tangent(epsilon: float, primals: Any, tangents: Any) -> Any:
    """Only sums over positions and per-channel factors, so that the transpose is as short."""
    (x, gamma, _), (dx, d_gamma, d_beta) = primals, tangents
    y, shifted, mean, inverse = _with_statistics(epsilon, *primals)
    d_mean, d_moment = (
        pooled(over_positions(each), gamma.shape) / position_count(x) for each in (dx, dx * shifted)
    )
    scale = inverse * gamma.ravel()
    d_scale = inverse * d_gamma.ravel() - scale * inverse * (inverse * (d_moment - mean * d_mean))
    return y, dx * scale + shifted * d_scale + (d_beta.ravel() - d_mean * scale - mean * d_scale)
