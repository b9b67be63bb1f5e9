"""What cannot be replayed is an error, and never a plausible gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll


def gradient(block, x, between=lambda: None):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = ll.recompute_grad(block)(x)
    between()
    return tape.gradient(y, x)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_stateful_ops_are_named(mode, x, in_mode):
    counter, generator = tf.Variable(0.0), tf.random.Generator.from_seed(0)
    dropout = layers.Dropout(0.5)
    inner = tf.function(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: tf.random.shuffle(x), lambda: x))
    blocks = {
        "RandomUniform.*SeedGenerator": lambda x: tf.nn.dropout(x, 0.5),
        "RandomShuffle": inner,
        "RngReadAndSkip": lambda x: x + generator.normal(x.shape),
        "AssignAddVariableOp.*keras.Variable": lambda x: x * counter.assign_add(1.0),
        "seed_generator_state.*tf.function": tf.function(lambda x: dropout(x, training=True)),
        "creates variables at every call": lambda x: layers.Dense(2)(x),
    }
    for message, block in blocks.items():
        with pytest.raises(ValueError, match=message):
            in_mode(lambda block=block: gradient(block, x), mode)()


def test_dropout_inside_a_conditional(x):
    dropout = layers.Dropout(0.5)

    def block(x):
        return tf.cond(x[0, 0, 0] > 0, lambda: dropout(x, training=True), lambda: x)

    with pytest.raises(ValueError, match=r"inside `tf\.cond`"):
        tf.function(lambda: gradient(block, x))()


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_python_state_that_changes_between_the_passes(mode, x, in_mode):
    state, rng, norm = [], np.random.default_rng(0), ll.LayerNorm(center=False, scale=False)

    def reversed_gradient(x):
        strength = tf.ones_like(x) * state[-1]
        return tf.custom_gradient(lambda x: (x, lambda dy: -strength * dy))(x)

    def changing(block, first, second):
        state.append(first())
        return gradient(block, x, lambda: state.append(second()))

    scaled, numbers = lambda x: x * state[-1], (lambda: 2.0, lambda: 3.0)
    for message, *case in [
        ("other tensors", scaled, lambda: tf.cos(x), lambda: tf.sin(x)),
        ("other constants", scaled, *numbers),
        ("other constants", lambda x: norm(x * rng.random(x.shape, "float32")), *numbers),
        ("other constants", reversed_gradient, *numbers),
        ("other constants", lambda x: tf.function(scaled, autograph=False)(x), *numbers),
        ("other ops", lambda x: [x, tf.sin(x)][int(state[-1]) % 2] * x, *numbers),
        ("other ops", lambda x: tf.cumsum(x, reverse=state[-1] == 2), *numbers),
    ]:
        with pytest.raises(ValueError, match=message):
            in_mode(lambda case=case: changing(*case), mode)()


def test_plain_variable_that_changes_between_the_passes(x, in_mode):
    scale = tf.Variable(2.0, trainable=False)

    def step():
        return gradient(lambda x: x * scale, x, lambda: scale.assign_add(1.0))

    for mode in ("eager", "graph"):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"tf\.Variable"):
            in_mode(step, mode)()
    assert np.isnan(in_mode(step, "xla")()).all()


def test_variable_assigned_in_the_block_and_read_by_an_inner_function(x):
    scale = keras.Variable(2.0, name="scale")
    inner = tf.function(lambda x: x * scale)

    def block(x):
        scale.assign(3.0)
        return inner(x)

    with pytest.raises(ValueError, match="assigns `scale` and also reads it"):
        gradient(block, x)
    assert scale.numpy() == 2


def test_watched_variable_that_is_not_trainable():
    bias = tf.Variable([1.0], trainable=False)
    with tf.GradientTape() as tape, pytest.raises(ValueError, match="non-trainable"):
        tape.watch(bias)
        ll.recompute_grad(lambda: tf.nn.relu(bias))()


def test_forward_mode(x):
    x = tf.constant(x)
    with tf.autodiff.ForwardAccumulator(x, x * 2), pytest.raises(ValueError, match="Forward-mode"):
        ll.recompute_grad(tf.tanh)(x)
    weight = keras.Variable(2.0)
    accumulator = tf.autodiff.ForwardAccumulator(weight.value, tf.ones(()))
    with accumulator, pytest.raises(ValueError, match="Forward-mode"):
        ll.recompute_grad(lambda x: x * weight)(x)
