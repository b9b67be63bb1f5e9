"""Weight layouts and right values for the convolutions and pools."""

import collections
import re

import tensorflow as tf

from tests.t2t.hooks import converts_weights, corrects


@converts_weights(
    "separable_conv",
    "subseparable_conv",
    "separable_conv_block",
    "subseparable_conv_block",
    "conv_block_downsample",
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
