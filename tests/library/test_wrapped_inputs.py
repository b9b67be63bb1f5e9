"""Wrappers take the ragged rows and the layouts that their layers take."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

VALUES = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
LENGTHS = [3, 0, 1]


def rows(values=VALUES):
    return tf.RaggedTensor.from_row_lengths(values, LENGTHS)


def inner():
    return layers.LayerNormalization(gamma_initializer=keras.initializers.Constant([1, 2, 3]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: ll.Residual(inner()),
        lambda: ll.Residual(ll.FeedForward(2), norm_first=False, rezero=True, rate=1e-9, seed=0),
        lambda: ll.Recompute(inner()),
        lambda: ll.RecomputeStack([inner(), ll.Residual(layers.Activation("tanh"))]),
    ],
)
def test_ragged_rows_give_the_values_and_gradients_of_their_steps(make):
    x = keras.Input((None, 3), ragged=True)
    layer = make()
    model = keras.Model(x, layer(x))

    def step(values, is_ragged):
        with tf.GradientTape() as tape:
            tape.watch(values)
            y = model(rows(values), training=True) if is_ragged else layer(values[None])[0]
            flat = y.values if is_ragged else y
            loss = tf.reduce_sum(tf.sin(flat))
        return y, [flat, *tape.gradient(loss, [values, *layer.trainable_weights])]

    _, expected = step(tf.constant(VALUES), False)
    y, found = tf.function(step)(tf.constant(VALUES), True)
    np.testing.assert_array_equal(y.row_lengths(), LENGTHS)
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)


def test_a_residual_branch_must_keep_the_rows():
    shifted = layers.Lambda(lambda x: x[::-1], output_shape=(None, 3))
    with pytest.raises(tf.errors.InvalidArgumentError, match="same row lengths"):
        ll.Residual(shifted, norm=None)(rows())


@pytest.mark.parametrize(
    "make",
    [ll.SRU, lambda: ll.WeightNorm(layers.Dense(2)), lambda: ll.DropConnect(layers.GRU(2), 0.5)],
)
def test_what_keras_cannot_run_on_ragged_rows_names_the_fix(make):
    with pytest.raises(ValueError, match=r"cannot be ragged here. Pad it"):
        make()(rows(), training=True)


def causal(data_format):
    initializer = keras.initializers.GlorotNormal(0)
    return ll.Conv(3, 2, padding="causal", data_format=data_format, kernel_initializer=initializer)


def test_channels_first_blocks_take_masks_and_decode():
    def stack(data_format, axis):
        residual = ll.Residual(causal(data_format), norm=ll.LayerNorm(axis))
        return ll.RecomputeStack([ll.WeightNorm(causal(data_format)), residual])

    first, x, mask = stack("channels_first", 1), VALUES[None], np.array([[True, False, True, True]])
    expected = np.moveaxis(stack("channels_last", -1)(x, mask=mask), 1, 2)
    state = first.initial_state(1, step_shape=[3])
    x = np.moveaxis(x, 1, 2)
    for y in (first.step(x, state, mask=mask)[0], first(x, mask=mask)):
        np.testing.assert_allclose(np.asarray(y)[..., mask[0]], expected[..., mask[0]], atol=1e-5)


def test_a_norm_along_the_steps_of_a_channels_first_layer_cannot_decode():
    block = ll.Residual(causal("channels_first"), norm=ll.LayerNorm(2))
    block.build((1, 3, 5))
    with pytest.raises(ValueError, match="`norm` to treat each step alone"):
        block.initial_state(1)
