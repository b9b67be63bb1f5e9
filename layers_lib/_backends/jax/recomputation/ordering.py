"""Keeps XLA from running a replay early. On a CPU it drops the barrier of `jax.checkpoint`."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def after(causes: Any, tensors: Any) -> Any:
    """Returns copies of `tensors` that cannot be computed until the floats in `causes` have been.

    The copies subtract a zero that XLA cannot fold.
    """
    floats = [x for x in jax.tree.leaves(causes) if is_differentiable(x)]
    heads = [jax.lax.stop_gradient(x).ravel()[:1] for x in floats]
    if not heads or not isinstance(heads[0], jax.core.Tracer):
        return tensors
    never = functools.reduce(operator.or_, ((abs(x) < -1).any() for x in heads))

    def delayed(x: Any) -> Any:
        is_number = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.number)
        return x - never.astype(x.dtype) if is_number and not x.weak_type else x

    return jax.tree.map(delayed, tensors)


def seeds_after(arguments: Any, closures: Sequence[Any]) -> list[Any]:
    """Given the seeds at once, XLA draws every block's noise at the start, and holds it."""
    return [after(arguments, x) if getattr(x, "dtype", None) == jnp.uint32 else x for x in closures]


def is_differentiable(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(jnp.issubdtype(x.dtype, jnp.inexact))
