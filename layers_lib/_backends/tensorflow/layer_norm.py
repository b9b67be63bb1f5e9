"""Layer normalization over the last axes, with a derived gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import blockwise, derived, private
from layers_lib._core.moments import inverse_deviation

_in_blocks = functools.partial(blockwise.run, block_elements=2**19, whole_if_fixed=True)


def standardize(
    plain: Callable[..., Any], given: Any, gamma: Any, beta: Any, *, wide: str, **options: Any
) -> Any:
    x, axes = tf.cast(given, wide), options["axes"]
    formula = functools.partial(plain, wide=wide, **options)
    sizes = x.shape[axes[0] :]
    in_rows = options["mask"] is None and len(sizes) == len(axes) and sizes.num_elements()
    trained = private.is_recorded([t for t in (x, gamma, beta) if t is not None])
    if not (in_rows and trained):
        return formula(x, gamma, beta)
    tuned = _for_a_cpu if blockwise.is_cpu_host() else functools.partial(_for_an_accelerator, given)
    return derived.with_derived_gradient(
        formula,
        functools.partial(tuned, epsilon=options["epsilon"]),
        x,
        tf.ones(sizes, x.dtype) if gamma is None else tf.ensure_shape(gamma, sizes),
        tf.zeros(sizes, x.dtype) if beta is None else tf.ensure_shape(beta, sizes),
    )


def _for_a_cpu(x: Any, gamma: Any, beta: Any, *, epsilon: float) -> tuple[Any, derived.Backward]:
    """Keeps only the input and two numbers a row for the backward pass."""
    shape, sizes = tf.shape(x), gamma.shape
    rows = tf.reshape(x, [-1, sizes.num_elements()])
    gamma, beta = tf.reshape(gamma, [-1]), tf.reshape(beta, [-1])
    shared = [gamma, beta, tf.constant(epsilon, x.dtype)]
    (y, *statistics), _ = _in_blocks(_forward, [rows], shared)

    def like_x(values: Any) -> Any:
        return tf.ensure_shape(tf.reshape(values, shape), x.shape)

    def backward(dy: Any) -> Sequence[Any]:
        dy = tf.reshape(dy, [-1, rows.shape[1]])
        (dx,), d_weights = _in_blocks(_backward, [rows, dy, *statistics], [gamma])
        return [like_x(dx), *(tf.reshape(d, sizes) for d in d_weights)]

    return like_x(y), backward


def _forward(x: Any, gamma: Any, beta: Any, epsilon: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    shifted = x - x[:, :1]
    mean = tf.reduce_mean(shifted, 1, keepdims=True)
    centered = shifted - mean
    inverse = inverse_deviation(tf.reduce_mean(tf.square(centered), 1, keepdims=True), epsilon)
    return [centered * inverse * gamma + beta, mean, inverse], []


def _backward(
    x: Any, dy: Any, mean: Any, inverse: Any, gamma: Any
) -> tuple[Sequence[Any], Sequence[Any]]:
    normalized = (x - x[:, :1] - mean) * inverse
    product = dy * normalized
    # As matrix-vector products, these two row means need no array for `dy * gamma`.
    weights = gamma[:, None] / x.shape[1]
    dx = (dy * gamma - dy @ weights - normalized * (product @ weights)) * inverse
    return [dx], [tf.reduce_sum(product, 0), tf.reduce_sum(dy, 0)]


def _for_an_accelerator(
    given: Any, x: Any, gamma: Any, beta: Any, *, epsilon: float
) -> tuple[Any, derived.Backward]:
    """Reads the input as few times as it can, and uses no matrix unit, which would round."""
    leading = list(range(x.shape.rank - gamma.shape.rank))
    axes = list(range(len(leading), x.shape.rank))
    mean_of = functools.partial(tf.reduce_mean, axis=axes, keepdims=True)
    # Cut from `x`, the pivot would make a TPU store all of it in 32 bits.
    shifted = x - nearby_pivot(given, axes, x.dtype)
    mean = mean_of(shifted)
    inverse = inverse_deviation(one_pass_variance(mean, mean_of(tf.square(shifted))), epsilon)
    normalized = (shifted - mean) * inverse

    def backward(dy: Any) -> Sequence[Any]:
        scaled = dy * gamma
        dx = (scaled - mean_of(scaled) - normalized * mean_of(scaled * normalized)) * inverse
        return [dx, tf.reduce_sum(dy * normalized, leading), tf.reduce_sum(dy, leading)]

    return normalized * gamma + beta, backward


def nearby_pivot(x: Any, axes: Sequence[int], dtype: tf.DType) -> Any:
    """Returns the mean over `axes` of the first 1/64 of `x`, along the first of them.

    That is within 8 deviations of the whole mean, so a one-pass variance of `x - pivot` loses 6
    bits at worst. Equal values give exactly their value.
    """
    size = x.shape[axes[0]] or tf.shape(x)[axes[0]]
    part = tf.cast(x[(*[slice(None)] * axes[0], slice(-(-size // 64)))], dtype)
    if part.shape[axes[0] : axes[-1] + 1].num_elements() == 1:
        return part
    reductions = tf.reduce_mean, tf.reduce_min, tf.reduce_max
    mean, low, high = (reduce(part, axes, keepdims=True) for reduce in reductions)
    return tf.minimum(tf.maximum(mean, low), high)


def one_pass_variance(mean: Any, mean_square: Any) -> Any:
    """Rounding can make the difference negative. `abs`, unlike `maximum`, keeps NaN too."""
    return tf.abs(mean_square - tf.square(mean))
