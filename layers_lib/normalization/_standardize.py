"""The arithmetic of layer normalization, on arguments that have been checked."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from layers_lib import _blockwise, _gradients, _private

_in_blocks = functools.partial(_blockwise.run, block_elements=2**19, whole_if_fixed=True)


def standardize(
    x: Any, gamma: Any, beta: Any, axes: tuple[int, ...], epsilon: float, mask: Any = None
) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * gamma + beta` over ascending `axes`."""
    sizes = x.shape[axes[0] :]
    in_rows = mask is None and len(sizes) == len(axes) and sizes.num_elements()
    trained = _private.is_recorded([t for t in (x, gamma, beta) if t is not None])
    if not (in_rows and trained and _blockwise.is_cpu_host()):
        return _plain(x, gamma, beta, axes=axes, epsilon=epsilon, mask=mask)
    return _gradients.with_derived_gradient(
        functools.partial(_plain, axes=axes, epsilon=epsilon),
        functools.partial(_tuned, epsilon=epsilon),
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


def _tuned(x: Any, gamma: Any, beta: Any, *, epsilon: float) -> tuple[Any, _gradients.Backward]:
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
