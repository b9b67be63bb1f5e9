"""The arithmetic of group normalization, on arguments that have been checked.

Inputs are seen as `[batch, positions, channels]`, and statistics as `[batch, 1, channels]`. Sums
run over the positions first and the groups afterwards, so large ops have the channels innermost.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib import _blockwise, _gradients
from layers_lib.normalization._standardize import inverse_deviation, nearby_pivot, one_pass_variance

_FEWEST_COMPILED_ELEMENTS = 2**19


def standardize_groups(x: Any, gamma: Any, beta: Any, epsilon: float, mask: Any = None) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * gamma + beta`.

    Args:
        x: `[batch, *positions, channels]`.
        gamma: `[groups, channels in a group]`.
        beta: Like `gamma`.
        epsilon: Added to the variance.
        mask: `[batch, *positions, 1]`, or a shape that broadcasts to it.
    """
    plain = functools.partial(_plain, epsilon=epsilon, mask=mask)
    if mask is not None:
        return plain(x, gamma, beta)
    route = _for_a_cpu if _blockwise.is_cpu_host() else _for_an_accelerator
    tuned = functools.partial(route, epsilon=epsilon)
    return _gradients.with_derived_gradient(plain, tuned, x, gamma, beta)


def _plain(x: Any, gamma: Any, beta: Any, *, epsilon: float, mask: Any) -> Any:
    flat = _flattened(x)
    if mask is None:
        shifted, mean, inverse = _statistics(flat, gamma.shape, epsilon)
        centered = shifted - mean
    else:
        real = _flattened(mask & tf.ones_like(x[..., :1], tf.bool))
        centered, inverse = _masked_statistics(flat, gamma.shape, epsilon, real)
    return _shaped_like(x, centered * (inverse * tf.reshape(gamma, [-1])) + tf.reshape(beta, [-1]))


def _for_a_cpu(x: Any, gamma: Any, beta: Any, *, epsilon: float) -> tuple[Any, _gradients.Backward]:
    """Keeps only the shifted input and two numbers a channel for the backward pass."""
    y, *saved = _run(_forward, _flattened(x), gamma, beta, tf.constant(epsilon, x.dtype))

    def backward(dy: Any) -> Sequence[Any]:
        dx, *d_weights = _run(_backward, _flattened(tf.ensure_shape(dy, x.shape)), *saved, gamma)
        return [_shaped_like(x, dx), *(tf.reshape(d, gamma.shape) for d in d_weights)]

    return _shaped_like(x, y), backward


def _for_an_accelerator(
    x: Any, gamma: Any, beta: Any, *, epsilon: float
) -> tuple[Any, _gradients.Backward]:
    """Reads the input as few times as it can, and uses no matrix unit, which would round."""
    flat, layout = _flattened(x), gamma.shape
    # Among a group's channels, the mean keeps the pivot's bound, and the limits its exactness.
    pivots = nearby_pivot(flat, [1], x.dtype)
    low, high = (_pooled(pivots, layout, reduce) for reduce in (tf.reduce_min, tf.reduce_max))
    shifted = flat - tf.minimum(tf.maximum(_pooled(pivots, layout), low), high)
    mean, mean_square = (
        _pooled(_reduced(values), layout) / _positions(flat)
        for values in (shifted, tf.square(shifted))
    )
    inverse = inverse_deviation(one_pass_variance(mean, mean_square), epsilon)
    y = (shifted - mean) * (inverse * tf.reshape(gamma, [-1])) + tf.reshape(beta, [-1])

    def backward(dy: Any) -> Sequence[Any]:
        dy = _flattened(tf.ensure_shape(dy, x.shape))
        dx, *d_weights = _backward(dy, shifted, mean, inverse, gamma, _reduced)
        return [_shaped_like(x, dx), *(tf.reshape(d, layout) for d in d_weights)]

    return _shaped_like(x, y), backward


def _run(function: Callable[..., Any], *tensors: Any) -> Any:
    """Compiles only in a trace that can see just one shape, so a new length never compiles."""
    elements = tensors[0].shape.num_elements() or 0
    if elements < _FEWEST_COMPILED_ELEMENTS or tf.executing_eagerly() or not _blockwise.can_help():
        return function(*tensors)
    signature = tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors)
    return _blockwise.compiled(function, signature)(*tensors)


def _forward(x: Any, gamma: Any, beta: Any, epsilon: Any) -> Sequence[Any]:
    """Folds the small `mean` into the per-channel terms, which saves a pass over the input."""
    shifted, mean, inverse = _statistics(x, gamma.shape, epsilon)
    scale = inverse * tf.reshape(gamma, [-1])
    return shifted * scale + (tf.reshape(beta, [-1]) - mean * scale), shifted, mean, inverse


def _backward(
    dy: Any, shifted: Any, mean: Any, inverse: Any, gamma: Any, summed: Any = None
) -> Sequence[Any]:
    summed = summed or _summed
    d_beta = summed(dy)
    d_gamma = (summed(dy * shifted) - mean * d_beta) * inverse
    scale, count = tf.reshape(gamma, [-1]), _positions(dy)
    slope = _pooled(d_gamma * scale, gamma.shape) / count * inverse * inverse
    offset = _pooled(d_beta * scale, gamma.shape) / count * inverse - mean * slope
    dx = dy * (scale * inverse) - (shifted * slope + offset)
    return dx, tf.reduce_sum(d_gamma, [0, 1]), tf.reduce_sum(d_beta, [0, 1])


def _statistics(x: Any, layout: Any, epsilon: Any) -> Sequence[Any]:
    """Returns `x - pivot`, its mean and `1 / deviation`. `layout` is the shape of `gamma`."""
    count = _positions(x)
    # Near a large mean, differences from a nearby pivot are exact and the mean itself is not.
    shifted = x - tf.stop_gradient(_pooled(_reduced(x[:, :1]), layout, tf.reduce_max))
    mean = _pooled(_reduced(shifted), layout) / count
    variance = _pooled(_reduced(tf.math.squared_difference(shifted, mean)), layout) / count
    return shifted, mean, inverse_deviation(variance, epsilon)


def _masked_statistics(x: Any, layout: Any, epsilon: float, real: Any) -> Sequence[Any]:
    """Returns `x - mean` and `1 / deviation`. It selects, since padding may hold NaN."""
    count, zero = _reduced(tf.cast(real, x.dtype)), tf.zeros((), x.dtype)
    largest = tf.reduce_max(tf.where(real, x, tf.constant(-math.inf, x.dtype)), 1, keepdims=True)
    shifted = tf.where(real, x - tf.stop_gradient(_pooled(largest, layout, tf.reduce_max)), zero)
    mean = _pooled(_reduced(shifted), layout) / tf.maximum(count, 1)
    centered = tf.where(real, shifted - mean, zero)
    variance = _pooled(_reduced(tf.square(centered)), layout) / tf.maximum(count, 1)
    # With `epsilon=0`, an example that is all padding would put NaN in the weights' gradients.
    return centered, inverse_deviation(tf.where(count > 0, variance, zero + 1), epsilon)


def _pooled(values: Any, layout: Any, reduce: Callable[..., Any] = tf.reduce_mean) -> Any:
    """Gives each channel of `[batch, 1, channels]` its group's mean, or another reduction."""
    groups, size = layout
    if size == 1:
        return values
    pooled = reduce(tf.reshape(values, [-1, groups, size]), 2, keepdims=True)
    return tf.reshape(tf.tile(pooled, [1, 1, size]), [-1, 1, groups * size])


def _reduced(x: Any) -> Any:
    return tf.reduce_sum(x, 1, keepdims=True)


def _summed(x: Any) -> Any:
    """`_reduced` as a product: faster on a CPU, but too rough for a variance."""
    return tf.ones([tf.shape(x)[0], 1, tf.shape(x)[1]], x.dtype) @ x


def _positions(x: Any) -> Any:
    return tf.cast(tf.maximum(tf.shape(x)[1], 1), x.dtype)


def _flattened(x: Any) -> Any:
    shape = tf.shape(x)
    flat = tf.reshape(x, [shape[0], tf.reduce_prod(shape[1:-1]), x.shape[-1]])
    flat.set_shape([x.shape[0], x.shape[1:-1].num_elements(), x.shape[-1]])
    return flat


def _shaped_like(x: Any, flat: Any) -> Any:
    shaped = tf.reshape(flat, tf.shape(x))
    shaped.set_shape(x.shape)
    return shaped
