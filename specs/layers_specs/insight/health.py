"""The spec of one tensor's counts and statistics."""

from typing import Any

import numpy as np

from layers_specs import Array, Hard, Shape, choice, spec


def _with_zeros(rng: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(rng.normal(size=shape) * (rng.random(shape) < 0.8))


@spec(
    cases={"x": _with_zeros},
    gradient="none",
    wide_output=True,
    hard={
        "at a mean of 1e6": Hard(
            {"dims": choice((4000,)), "x": lambda rng, shape: 1e6 + rng.normal(size=shape)},
            rtol=1e-4,
        )
    },
    raises={
        "real numbers": [
            lambda tensor_health: tensor_health(np.ones(2, complex)),
            lambda tensor_health: tensor_health(["one"]),
        ]
    },
)
def tensor_health(x: Array) -> Any:
    """Counts the entries of `x` by kind, and describes the finite ones.

    The five counts add up to the number of entries: an infinity is neither negative nor positive.
    The variance is the biased one. Statistics are computed in at least float32, do not overflow
    unless the result does, and are within 1e-4 at a mean of 1e6 and unit spread. With no finite
    entry they are NaN. It works under XLA, and has no gradient. A subnormal number counts as zero
    where the backend flushes it, as is usual on a CPU.

    Args:
        x: `Float[*dims]`. Or integers, booleans, a variable, or a sparse or ragged tensor. A
            sparse one counts with its zeros.

    Returns:
        `[Int[], Int[], Int[], Int[], Int[], Float[], Float[], Float[], Float[]]`. A named tuple of
        `nan`, `infinite`, `negative`, `zero`, `positive`, `min`, `max`, `mean` and `variance`.

    Raises:
        ValueError: If `x` does not hold real numbers.

    Examples:
        >>> tensor_health([np.nan, -np.inf, np.inf, -1.0, 0.0, 2.0, 3.0])
        [1, 2, 1, 1, 2, -1.000, 3.000, 1.000, 2.500]
        >>> tensor_health(np.full(4, 3e38, np.float32))[7] / 1e38
        3.000
    """
    finite = x[np.isfinite(x)].astype(np.float64)
    counts = np.isnan(x), np.isinf(x), finite < 0, finite == 0, finite > 0
    described = finite if finite.size else np.array([np.nan])
    return [*map(np.sum, counts), *(f(described) for f in (np.min, np.max, np.mean, np.var))]
