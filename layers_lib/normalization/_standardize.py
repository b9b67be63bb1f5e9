"""The arithmetic of layer normalization, on arguments that have been checked."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from layers_lib import _blockwise, _gradients, _private

_in_blocks = functools.partial(_blockwise.run, block_elements=2**19, whole_if_fixed=True)


def standardize(
    given: Any,
    wide: tf.DType,
    gamma: Any,
    beta: Any,
    axes: tuple[int, ...],
    epsilon: float,
    mask: Any,
) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * gamma + beta` over ascending `axes`.

    `x` is `given`, cast to `wide`.
    """
    x = tf.cast(given, wide)
    sizes = x.shape[axes[0] :]
    in_rows = mask is None and len(sizes) == len(axes) and sizes.num_elements()
    trained = _private.is_recorded([t for t in (x, gamma, beta) if t is not None])
    if not (in_rows and trained):
        return _plain(x, gamma, beta, axes=axes, epsilon=epsilon, mask=mask)
    tuned = (
        _for_a_cpu if _blockwise.is_cpu_host() else functools.partial(_for_an_accelerator, given)
    )
    return _gradients.with_derived_gradient(
        functools.partial(_plain, axes=axes, epsilon=epsilon),
        functools.partial(tuned, epsilon=epsilon),
        x,
        tf.ones(sizes, x.dtype) if gamma is None else tf.ensure_shape(gamma, sizes),
        tf.zeros(sizes, x.dtype) if beta is None else tf.ensure_shape(beta, sizes),
    )


def _plain(
    x: Any, gamma: Any, beta: Any, *, axes: tuple[int, ...], epsilon: float, mask: Any = None
) -> Any:
    every_axis = range(x.shape.rank)
    if mask is not None:
        real = tf.ones_like(x) * tf.cast(mask, x.dtype)
        count = tf.maximum(tf.reduce_sum(real, axes, keepdims=True), 1)

    def mean(values: Any) -> Any:
        if mask is None:
            return tf.reduce_mean(values, axes, keepdims=True)
        return tf.reduce_sum(tf.where(mask, values, 0), axes, keepdims=True) / count

    # Near a large mean, differences from a nearby pivot are exact and the mean itself is not.
    first = tuple(slice(1 if axis in axes else None) for axis in every_axis)
    shifted = x - tf.stop_gradient(x[first] if mask is None else mean(x))
    centered = shifted - mean(shifted)
    y = centered * inverse_deviation(mean(tf.square(centered)), epsilon)

    def spread(weight: Any) -> Any:
        return weight[tuple(slice(None) if a in axes else None for a in every_axis[axes[0] :])]

    if gamma is not None:
        y *= spread(gamma)
    return y if beta is None else y + spread(beta)


def inverse_deviation(variance: Any, epsilon: Any) -> Any:
    """Returns `1 / sqrt(variance + epsilon)`."""
    # Not `rsqrt`, whose gradient cubes it and underflows. An overflow must not pass for y = beta.
    return tf.where(variance < math.inf, 1 / tf.sqrt(variance + epsilon), math.nan)


def _for_a_cpu(x: Any, gamma: Any, beta: Any, *, epsilon: float) -> tuple[Any, _gradients.Backward]:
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
) -> tuple[Any, _gradients.Backward]:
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
