"""A reversible stack's gradient is right or refused, however its activations grow."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll


def error_of(depth, in_mode, mode, initializer="glorot_uniform", **options):
    new = lambda: layers.Dense(32, "relu", kernel_initializer=initializer)  # noqa: E731
    pairs, x = [(new(), new()) for _ in range(depth)], keras.random.normal((16, 64), seed=0)
    stack = ll.ReversibleStack(pairs, **options)
    stack.build(x.shape)

    def formula(x):
        a, b = tf.split(x, 2, -1)
        for f, g in pairs:
            a += f(b)
            b += g(a)
        return tf.concat([a, b], -1)

    def gradient(network):
        with tf.GradientTape() as tape:
            y = tf.reduce_mean(network(x) ** 2)
        return tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(y, stack.weights)], 0)

    found, due = in_mode(lambda: gradient(stack), mode)().numpy(), gradient(formula).numpy()
    return np.linalg.norm((found - due).astype(float)) / np.linalg.norm(due.astype(float))


@pytest.mark.parametrize(("mode", "depth"), [("eager", 24), ("xla", 6)])
def test_plain_relu_blocks(mode, depth, in_mode):
    assert error_of(depth, in_mode, mode, "he_normal") < 1e-4


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_blocks_that_cannot_be_undone(mode, in_mode):
    steep = keras.initializers.RandomNormal(0, 10, seed=0)
    if mode == "xla":
        assert np.isnan(error_of(3, in_mode, mode, steep))
        return
    with pytest.raises(tf.errors.InvalidArgumentError, match="smaller `store_every`"):
        error_of(3, in_mode, mode, steep)
    assert error_of(3, in_mode, mode, steep, store_every=1) < 1e-5


def test_inputs_that_drown_in_later_activations():
    def gradient(**options):
        biased = lambda: layers.Dense(2, bias_initializer="ones")  # noqa: E731
        blocks = [(layers.Identity(), biased()), (biased(), biased())]
        with tf.GradientTape() as tape:
            y = ll.ReversibleStack(blocks, **options)(tf.fill((1, 4), 1e-12))
        return tape.gradient(y, blocks[0][1].kernel)

    with pytest.raises(tf.errors.InvalidArgumentError, match="smaller `store_every`"):
        gradient()
    assert np.all(gradient(store_every=1) != 0)


def test_only_unnormalized_blocks_are_stored():
    def stored(new, **options):
        return ll.ReversibleStack([(new(), new()) for _ in range(9)], **options)._stored()

    assert stored(lambda: keras.Sequential([layers.RMSNormalization()])) == [0, 9]
    assert stored(lambda: ll.WeightNorm(layers.Dense(2))) == [0, 4, 8, 9]
    assert stored(layers.ReLU, store_every=5) == [0, 5, 9]
