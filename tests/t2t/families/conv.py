"""Weight layouts and right values for the convolutions and pools."""

import collections
import math
import re

import tensorflow as tf

from tests.t2t.hooks import converts_weights, corrects


@converts_weights(
    "separable_conv",
    "subseparable_conv",
    "separable_conv_block",
    "subseparable_conv_block",
    "conv_block_downsample",
    "sepconv_relu_sepconv",
    "conv_hidden_relu",
)
def join_parts(variables, **_):
    """The original has a layer for each group, and an axis for the depth multiplier."""
    parts = collections.defaultdict(list)
    for name, value in variables.items():
        parts[re.sub(r"part_\d+/", "", name)].append(value)
    return [
        tf.reshape(tf.concat(values, -2), [*values[0].shape[:2], -1, 1])
        if name.endswith("depthwise_kernel")
        else tf.concat(values, -1)
        for name, values in parts.items()
    ]


@converts_weights("tpu_conv1d")
def stack_taps(variables, **_):
    first, bias, *others = variables.values()
    return [tf.stack([first, *others]), bias]


@corrects("tpu_conv1d")
def tpu_conv1d(variables, inputs, filters, kernel_size, padding="SAME"):
    kernel, bias = stack_taps(variables)
    before = kernel_size - 1 if padding == "LEFT" else kernel_size // 2
    padded = tf.pad(inputs, [(0, 0), (before, kernel_size - 1 - before), (0, 0)])
    taps = [padded[:, i : i + inputs.shape[1]] @ kernel[i] for i in range(kernel_size)]
    return (sum(taps) + bias) / kernel_size**0.5


def _left_padded(x, sizes, fill=0.0):
    return tf.pad(x, [(0, 0), *((size - 1, 0) for size in sizes), (0, 0)], constant_values=fill)


@corrects("pool")
def pool(variables, inputs, window_size, pooling_type, padding, strides=(1, 1)):
    if padding != "LEFT":
        return None
    if pooling_type == "MAX":
        padded = _left_padded(inputs, window_size, -math.inf)
        return tf.nn.max_pool2d(padded, window_size, strides, "VALID")
    total, count = (
        tf.nn.avg_pool2d(_left_padded(x, window_size), window_size, strides, "VALID")
        for x in (inputs, tf.ones_like(inputs))
    )
    return total / count


@corrects("conv_block_downsample")
def conv_block_downsample(variables, x, kernel, strides, padding, separability=0):
    if padding != "LEFT":
        return None
    weights = iter(variables.values())

    def convolve(x, separable, strides):
        if separable:
            return tf.nn.separable_conv2d(x, next(weights), next(weights), [1] * 4, "VALID")
        return tf.nn.conv2d(x, next(weights), strides, "VALID")

    def block(x, separability=separability, strides=1):
        parts = tf.split(_left_padded(x, kernel), abs(separability) or 1, axis=-1)
        x = tf.concat([convolve(part, separability <= 0, strides) for part in parts], axis=-1)
        if separability > 1:
            x = convolve(x, False, 1) + next(weights)
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-6) * next(weights) + next(weights)

    relu = tf.nn.relu
    shortcut = block(relu(x), separability=1, strides=strides)
    x = shortcut + pool({}, block(relu(block(relu(x)))), kernel, "MAX", "LEFT", strides)
    return block(relu(block(x)))
