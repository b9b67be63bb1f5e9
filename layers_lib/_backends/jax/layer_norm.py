"""Layer normalization over the last axis on a CPU, with a derived tangent."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from layers_lib._core.moments import inverse_deviation


def standardize(
    plain: Callable[..., Any], given: Any, gamma: Any, beta: Any, *, wide: str, **options: Any
) -> Any:
    in_rows = options["mask"] is None and options["axes"] == (given.ndim - 1,)
    if gamma is None or not in_rows or jax.default_backend() != "cpu":
        return plain(given, gamma, beta, wide=wide, **options)
    beta = jnp.zeros_like(gamma) if beta is None else beta
    return _standardized(options["epsilon"], given.astype(wide), gamma, beta)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standardized(epsilon: float, x: Any, gamma: Any, beta: Any) -> Any:
    return _unit_and_inverse(epsilon, x)[0] * gamma + beta


def _unit_and_inverse(epsilon: float, x: Any) -> tuple[Any, Any]:
    shifted = x - jax.lax.stop_gradient(x[..., :1])  # Exact near a large mean.
    centered = shifted - shifted.mean(-1, keepdims=True)
    inverse = inverse_deviation(jnp.square(centered).mean(-1, keepdims=True), epsilon)
    return centered * inverse, inverse


@_standardized.defjvp
def _tangent(epsilon: float, primals: Any, tangents: Any) -> Any:
    """Outer products transpose into matrix products, which XLA takes without storing a factor."""
    (x, gamma, beta), (dx, d_gamma, d_beta) = primals, tangents
    unit, inverse = _unit_and_inverse(epsilon, x)
    outer = functools.partial(jnp.tensordot, axes=0)
    scaled, ones = dx * inverse, jnp.ones_like(x.sum(-1))
    # The signs go on `gamma`: a difference would transpose into a stored, negated copy.
    d_scale = outer(ones, d_gamma) + outer((scaled * unit).mean(-1), -gamma)
    d_offset = outer(ones, d_beta) + outer(scaled.mean(-1), -gamma)
    return unit * gamma + beta, scaled * gamma + unit * d_scale + d_offset
