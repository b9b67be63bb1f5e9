"""Counts and statistics of one tensor."""

import math
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from layers_lib._backends import backend
from layers_lib._core.dtypes import dtype_of, is_float, is_integer, wide_dtype, widest_integer
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, constant, exact_sum, largest, nan_unless, smallest


class Health(NamedTuple):
    """What `tensor_health` returns."""

    nan: Any
    infinite: Any
    negative: Any
    zero: Any
    positive: Any
    min: Any
    max: Any
    mean: Any
    variance: Any


@accepts_keras_tensors
def tensor_health(x: Any) -> Any:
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
    x = ops.stop_gradient(_entries(x))
    dtype, finite = dtype_of(x), ops.isfinite(x)
    kinds = ops.isnan(x), ops.isinf(x), finite & (x < 0), x == 0, finite & (x > 0)
    counts = [ops.sum(ops.cast(kind, widest_integer())) for kind in kinds]
    count = ops.cast(exact_sum(counts[2:]), dtype)

    def mean(values: Any) -> Any:
        return ops.sum(ops.where(finite, values, constant(0, dtype))) / count

    low = smallest(ops.where(finite, x, constant(math.inf, dtype)))
    high = largest(ops.where(finite, x, constant(-math.inf, dtype)))
    # Near an overflow, sums and squares would overflow first. A power of two scales exactly.
    bits = np.finfo(dtype).maxexp * 5 // 8
    is_huge = ops.maximum(-low, high) > constant(2.0 ** (bits // 2), dtype)
    down, up = (ops.where(is_huge, constant(2.0**power, dtype), 1) for power in (-bits, bits))
    pivot = ops.clip(mean(x * down), low * down, high * down)
    shifted = x * down - pivot
    rest = mean(shifted)
    statistics = low, high, (pivot + rest) * up, mean(ops.square(shifted - rest)) * up * up
    return Health(*counts, *(nan_unless(count > 0, each) for each in statistics))


def _entries(x: Any) -> Any:
    x = as_tensor(backend.sparse.all_entries(x))
    if not (is_float(x) or is_integer(x) or dtype_of(x) == "bool"):
        raise ValueError(f"`x` must hold real numbers. Received: x of dtype {dtype_of(x)}")
    return ops.cast(x, wide_dtype(x.dtype))
