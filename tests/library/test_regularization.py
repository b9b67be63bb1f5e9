import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll
from layers_lib._backends.private_keras.attachments import get_mask, set_mask


def shaken_weights(layer, branches, batch, jit_compile=False):
    """Returns one call's forward and backward weights, each `[batch, branches]`."""

    @tf.function(jit_compile=jit_compile)
    def step(one_hots):
        with tf.GradientTape() as tape:
            tape.watch(one_hots)
            forward = layer(one_hots, training=True)
        return forward, tf.stack([g[:, 0] for g in tape.gradient(forward, one_hots)], axis=1)

    one_hots = [tf.tile(row[None], [batch, 1]) for row in tf.eye(branches)]
    return [weights.numpy() for weights in step(one_hots)]


def test_branches_of_zero_and_two():
    branches = [np.zeros((16, 3, 2)), np.full((16, 3, 2), 2.0)]
    np.testing.assert_array_equal(ll.ShakeShake()(branches), 1)
    shaken = ll.ShakeShake()(branches, training=True).numpy().reshape(16, -1)
    np.testing.assert_array_equal(np.ptp(shaken, axis=1), 0)
    assert len(np.unique(shaken)) == 16


@pytest.mark.parametrize(("branches", "jit_compile"), [(2, False), (2, True), (3, True)])
def test_weights_are_uniform_on_the_simplex_and_independent(branches, jit_compile):
    forward, backward = shaken_weights(ll.ShakeShake(), branches, 10_000, jit_compile)
    levels = np.linspace(0.1, 0.9, 9)
    for weights in (forward, backward):
        np.testing.assert_allclose(weights.sum(1), 1, atol=1e-6)
        for column in weights.T:
            above = (column[:, None] > levels).mean(0)
            np.testing.assert_allclose(above, (1 - levels) ** (branches - 1), atol=0.02)
    assert np.abs(np.corrcoef(forward.T, backward.T)[:branches, branches:]).max() < 0.04


def test_each_branch_has_its_own_mask_or_none():
    a, b, c = (tf.ones((1, 3, 2)) * k for k in range(3))
    set_mask(a, tf.constant([[True, True, False]]))
    set_mask(c, tf.constant([[False, True, True]]))
    np.testing.assert_array_equal(get_mask(ll.ShakeShake()([a, b, c])), [[False, True, False]])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("other_shape", [(1, 3), (2, 1)])
def test_sizes_that_differ_only_at_run_time_are_not_broadcast(training, other_shape):
    layer = ll.ShakeShake()
    mix = tf.function(
        lambda a, b: layer([a, b], training=training), [tf.TensorSpec([None, None])] * 2
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        mix(tf.ones((2, 3)), tf.ones(other_shape))


def test_float16_branches_do_not_overflow_in_the_sum():
    branches = [np.full((1, 1), 60_000.0)] * 2
    np.testing.assert_array_equal(ll.ShakeShake(dtype="mixed_float16")(branches), 60_000)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.branches = [keras.layers.Dense(1), keras.layers.Dense(1)]
        self.mix = ll.ShakeShake()

    def call(self, x):
        return self.mix([branch(x) for branch in self.branches])


def functional():
    x = keras.Input((1,))
    return keras.Model(x, ll.ShakeShake()([keras.layers.Dense(1)(x), keras.layers.Dense(1)(x)]))


def sequential():
    x = keras.Input((1,))
    fork = keras.Model(x, [keras.layers.Dense(1)(x), keras.layers.Dense(1)(x)])
    return keras.Sequential([keras.Input((1,)), fork, ll.ShakeShake()])


@pytest.mark.parametrize("make", [Subclassed, functional, sequential])
def test_it_trains_in_every_kind_of_model(make):
    x = np.linspace(-1, 1, 32)[:, None]
    model = make()
    assert not np.allclose(model(x, training=True), model(x))
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(np.tile(x, (100, 1)), np.tile(3 * x, (100, 1)), verbose=0)
    np.testing.assert_allclose(model(x), 3 * x, atol=0.3)
