"""Group normalization with a derived gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import blockwise, derived
from layers_lib._backends.tensorflow.layer_norm import nearby_pivot, one_pass_variance
from layers_lib._core.moments import (
    flattened,
    group_statistics,
    inverse_deviation,
    over_positions,
    pooled,
    position_count,
    shaped_like,
)

_FEWEST_COMPILED_ELEMENTS = 2**19


def standardize_groups(
    plain: Callable[..., Any], x: Any, gamma: Any, beta: Any, epsilon: float, mask: Any = None
) -> Any:
    if mask is not None:
        return plain(x, gamma, beta, epsilon, mask)
    route = _for_a_cpu if blockwise.is_cpu_host() else _for_an_accelerator
    formula, tuned = (functools.partial(each, epsilon=epsilon) for each in (plain, route))
    return derived.with_derived_gradient(formula, tuned, x, gamma, beta)


def _for_a_cpu(x: Any, gamma: Any, beta: Any, *, epsilon: float) -> tuple[Any, derived.Backward]:
    """Keeps only the shifted input and two numbers a channel for the backward pass."""
    y, *saved = _run(_forward, flattened(x), gamma, beta, tf.constant(epsilon, x.dtype))

    def backward(dy: Any) -> Sequence[Any]:
        dx, *d_weights = _run(_backward, flattened(tf.ensure_shape(dy, x.shape)), *saved, gamma)
        return [shaped_like(x, dx), *(tf.reshape(d, gamma.shape) for d in d_weights)]

    return shaped_like(x, y), backward


def _for_an_accelerator(
    x: Any, gamma: Any, beta: Any, *, epsilon: float
) -> tuple[Any, derived.Backward]:
    """Reads the input as few times as it can, and uses no matrix unit, which would round."""
    flat, layout = flattened(x), gamma.shape
    # Among a group's channels, the mean keeps the pivot's bound, and the limits its exactness.
    pivots = nearby_pivot(flat, [1], x.dtype)
    low, high = (pooled(pivots, layout, reduce) for reduce in (tf.reduce_min, tf.reduce_max))
    shifted = flat - tf.minimum(tf.maximum(pooled(pivots, layout), low), high)
    mean, mean_square = (
        pooled(over_positions(values), layout) / position_count(flat)
        for values in (shifted, tf.square(shifted))
    )
    inverse = inverse_deviation(one_pass_variance(mean, mean_square), epsilon)
    y = (shifted - mean) * (inverse * tf.reshape(gamma, [-1])) + tf.reshape(beta, [-1])

    def backward(dy: Any) -> Sequence[Any]:
        dy = flattened(tf.ensure_shape(dy, x.shape))
        dx, *d_weights = _backward(dy, shifted, mean, inverse, gamma, over_positions)
        return [shaped_like(x, dx), *(tf.reshape(d, layout) for d in d_weights)]

    return shaped_like(x, y), backward


def _run(function: Callable[..., Any], *tensors: Any) -> Any:
    """Compiles only in a trace that can see just one shape, so a new length never compiles."""
    elements = tensors[0].shape.num_elements() or 0
    if elements < _FEWEST_COMPILED_ELEMENTS or tf.executing_eagerly() or not blockwise.can_help():
        return function(*tensors)
    signature = tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors)
    return blockwise.compiled(function, signature)(*tensors)


def _forward(x: Any, gamma: Any, beta: Any, epsilon: Any) -> Sequence[Any]:
    """Folds the small `mean` into the per-channel terms, which saves a pass over the input."""
    shifted, mean, inverse = group_statistics(x, gamma.shape, epsilon)
    scale = inverse * tf.reshape(gamma, [-1])
    return shifted * scale + (tf.reshape(beta, [-1]) - mean * scale), shifted, mean, inverse


def _backward(
    dy: Any, shifted: Any, mean: Any, inverse: Any, gamma: Any, summed: Any = None
) -> Sequence[Any]:
    summed = summed or _summed
    d_beta = summed(dy)
    d_gamma = (summed(dy * shifted) - mean * d_beta) * inverse
    scale, count = tf.reshape(gamma, [-1]), position_count(dy)
    slope = pooled(d_gamma * scale, gamma.shape) / count * inverse * inverse
    offset = pooled(d_beta * scale, gamma.shape) / count * inverse - mean * slope
    dx = dy * (scale * inverse) - (shifted * slope + offset)
    return dx, tf.reduce_sum(d_gamma, [0, 1]), tf.reduce_sum(d_beta, [0, 1])


def _summed(x: Any) -> Any:
    """`over_positions` as a product: faster on a CPU, but too rough for a variance."""
    return tf.ones([tf.shape(x)[0], 1, tf.shape(x)[1]], x.dtype) @ x
