"""The arithmetic of layer normalization, on arguments that have been checked."""

from typing import Any

import tensorflow as tf


def standardize(
    x: Any, gamma: Any, beta: Any, axes: tuple[int, ...], epsilon: float, mask: Any = None
) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * gamma + beta` over ascending `axes`."""
    if mask is None:

        def mean(values: Any) -> Any:
            return tf.reduce_mean(values, axes, keepdims=True)
    else:
        real = tf.broadcast_to(mask, tf.shape(x))
        count = tf.maximum(tf.reduce_sum(tf.cast(real, x.dtype), axes, keepdims=True), 1)

        def mean(values: Any) -> Any:
            return tf.reduce_sum(tf.where(real, values, 0), axes, keepdims=True) / count

    shifted = x - tf.stop_gradient(mean(x))
    centered = shifted - mean(shifted)
    y = centered * tf.math.rsqrt(mean(tf.square(centered)) + epsilon)
    shape = [-1 if a in axes else 1 for a in range(x.shape.rank)]
    if gamma is not None:
        y *= gamma[tuple(slice(None) if s == -1 else None for s in shape)]
    if beta is not None:
        y += beta[tuple(slice(None) if s == -1 else None for s in shape)]
    return y
