"""Counts and statistics of one tensor."""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from layers_lib import _tensors
from layers_lib._symbolic import accepts_keras_tensors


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
    x = tf.stop_gradient(_entries(x))
    finite = tf.math.is_finite(x)
    kinds = tf.math.is_nan(x), tf.math.is_inf(x), finite & (x < 0), x == 0, finite & (x > 0)
    counts = [tf.math.count_nonzero(kind) for kind in kinds]
    count = tf.cast(tf.add_n(counts[2:]), x.dtype)

    def constant(value: float) -> Any:
        return tf.constant(value, x.dtype)

    def mean(values: Any) -> Any:
        return tf.reduce_sum(tf.where(finite, values, constant(0))) / count

    low = tf.reduce_min(tf.where(finite, x, constant(math.inf)))
    high = tf.reduce_max(tf.where(finite, x, constant(-math.inf)))
    # Near an overflow, sums and squares would overflow first. A power of two scales exactly.
    bits = np.finfo(x.dtype.as_numpy_dtype).maxexp * 5 // 8
    is_huge = tf.maximum(-low, high) > constant(2.0 ** (bits // 2))
    down, up = (tf.where(is_huge, constant(2.0**power), constant(1)) for power in (-bits, bits))
    pivot = tf.clip_by_value(mean(x * down), low * down, high * down)
    shifted = x * down - pivot
    rest = mean(shifted)
    statistics = low, high, (pivot + rest) * up, mean(tf.square(shifted - rest)) * up * up
    return Health(*counts, *(tf.where(count > 0, s, constant(math.nan)) for s in statistics))


def _entries(x: Any) -> Any:
    if isinstance(x, tf.RaggedTensor):
        x = x.flat_values
    x = tf.sparse.to_dense(tf.sparse.reorder(x)) if isinstance(x, tf.SparseTensor) else x
    x = _tensors.as_tensor(x)
    if not (x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_bool):
        raise ValueError(f"`x` must hold real numbers. Received: x of dtype {x.dtype.name}")
    return tf.cast(x, _tensors.wide_dtype(x.dtype))
