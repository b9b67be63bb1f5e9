"""Times `discretized_mix_logistic_loss` against the formula that PixelCNN++ made usual."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import layers_lib as ll
from benchmarks import timing

SHAPE, COMPONENTS = (32, 32, 32, 3), 10


def usual_loss(levels: Any, parameters: Any, layout: str) -> Any:
    """The difference of two sigmoids, or the density where that is below 1e-5, by autodiff.

    Written from Salimans, Karpathy, Chen and Kingma, 2017, arXiv:1701.05517, for 8-bit RGB.
    """
    parameters = tf.cast(parameters, tf.float32)
    x = tf.cast(levels, tf.float32) / 127.5 - 1
    logits, rest = tf.split(parameters, [COMPONENTS, 9 * COMPONENTS], axis=-1)
    positions = tf.shape(x)[:-1]
    if layout == "t2t":
        channel_axis, x = -1, x[..., None, :]
        blocks = tf.unstack(tf.reshape(rest, tf.concat([positions, [3, COMPONENTS, 3]], 0)), axis=3)
    else:
        channel_axis, x = -2, x[..., None]
        blocks = tf.split(tf.reshape(rest, tf.concat([positions, [3, 3 * COMPONENTS]], 0)), 3, -1)
    means, log_scales, coefficients = blocks[0], tf.maximum(blocks[1], -7.0), tf.tanh(blocks[2])

    red, green, _ = tf.unstack(x, axis=channel_axis)
    m, c = tf.unstack(means, axis=channel_axis), tf.unstack(coefficients, axis=channel_axis)
    means = tf.stack([m[0], m[1] + c[0] * red, m[2] + c[1] * red + c[2] * green], channel_axis)

    distance, inverse_scales = x - means, tf.exp(-log_scales)
    upper, lower = (distance + 1 / 255) * inverse_scales, (distance - 1 / 255) * inverse_scales
    middle = distance * inverse_scales
    mass = tf.sigmoid(upper) - tf.sigmoid(lower)
    by_density = middle - log_scales - 2 * tf.nn.softplus(middle) - math.log(127.5)
    log_mass = tf.where(mass > 1e-5, tf.math.log(tf.maximum(mass, 1e-12)), by_density)
    log_mass = tf.where(x > 0.999, -tf.nn.softplus(lower), log_mass)
    log_mass = tf.where(x < -0.999, upper - tf.nn.softplus(upper), log_mass)
    joint = tf.reduce_sum(log_mass, channel_axis) + tf.nn.log_softmax(logits)
    return -tf.reduce_logsumexp(joint, -1)


def case(shape: Sequence[int], layout: str) -> timing.Case:
    rng = np.random.default_rng(0)
    size = ll.mix_logistic_parameter_count(COMPONENTS, shape[-1])
    inputs = [
        rng.integers(256, size=shape, dtype=np.int32),
        rng.normal(size=(*shape[:-1], size)).astype(np.float32),
    ]
    return timing.Case(
        layout,
        functools.partial(ll.discretized_mix_logistic_loss, layout=layout),
        functools.partial(usual_loss, layout=layout),
        inputs,
        tolerance=1e-3,  # The peer subtracts nearly equal sigmoids in float32.
    )


def cases() -> Iterator[timing.Case]:
    yield from (case(SHAPE, layout) for layout in ("t2t", "pixelcnn++"))
    yield case(SHAPE, "t2t").with_sizes_unknown()


if __name__ == "__main__":
    timing.run(lambda: timing.compare(cases()))
