"""Weight layouts and right values for the norms, feed-forward blocks and sets."""

import math

import keras
import tensorflow as tf

from tests.t2t.families.conv import stack_taps, tpu_conv1d
from tests.t2t.hooks import calls, converts_weights, corrects


@calls("WeightNorm")
def around_a_keras_layer(recipe, inputs, layer, data_init=False, **kwargs):
    return recipe(getattr(keras.layers, layer)(**kwargs))(inputs)


@converts_weights("WeightNorm")
def gain_first(variables, **_):
    *others, gain = variables.values()
    return [gain, *others]


@converts_weights("conv_hidden_relu_memory_efficient")
def norm_first(variables, **_):
    hidden, output, scale, bias = variables.values()
    return [scale, bias, hidden, output]


def _by_convolution(variables):
    return [{k: v for k, v in variables.items() if f"/conv{i}" in k} for i in (1, 2)]


@converts_weights("conv_relu_conv")
def stack_the_taps_of_both(variables, **_):
    return [weight for part in _by_convolution(variables) for weight in stack_taps(part)]


@corrects("conv_relu_conv")
def conv_relu_conv(
    variables,
    inputs,
    first_kernel_size=3,
    second_kernel_size=3,
    padding="SAME",
    nonpadding_mask=None,
    **_,
):
    def convolve(weights, x, size):
        real = 1 if size == 1 or nonpadding_mask is None else nonpadding_mask[..., None]
        return tpu_conv1d(weights, x * real, None, size, padding)

    first, second = _by_convolution(variables)
    hidden = tf.nn.relu(convolve(first, inputs, first_kernel_size))
    return convolve(second, hidden, second_kernel_size)


@corrects("global_pool_1d")
def global_pool_1d(variables, inputs, pooling_type="MAX", mask=None):
    real = tf.ones_like(inputs) if mask is None else mask[..., None]
    count = tf.reduce_sum(real, 1)
    if pooling_type == "AVR":
        return tf.reduce_sum(inputs * real, 1) / tf.maximum(count, 1)
    return tf.where(count > 0, tf.reduce_max(tf.where(real > 0, inputs, -math.inf), 1), 0)


@corrects("ravanbakhsh_set_layer")
def ravanbakhsh_set_layer(
    variables, inputs, mask=None, sequential=False, activation_fn=tf.tanh, **_
):
    if sequential:
        return None
    kernel, bias = variables.values()
    centered = inputs - global_pool_1d({}, inputs, mask=mask)[:, None]
    return (activation_fn or tf.identity)(centered @ kernel[0, 0] + bias)
