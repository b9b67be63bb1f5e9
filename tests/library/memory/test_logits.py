"""Keras's cross entropies read the logits behind a softmax or a sigmoid, from an attribute.

Without it they clip the probabilities, and a confidently wrong example gets no gradient.
"""

import keras
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

LOSSES = {
    "softmax": keras.losses.categorical_crossentropy,
    "sigmoid": keras.losses.binary_crossentropy,
}
WRAPPERS = {
    "recompute_grad": ll.recompute_grad,
    "Recompute": ll.Recompute,
    "RecomputeStack": lambda model: ll.RecomputeStack(model.layers),
    "recompute_model": ll.recompute_model,
}


def confident(activation):
    hidden = [layers.Dense(6, "tanh") for _ in range(4)]
    head = layers.Dense(3, activation, kernel_initializer=keras.initializers.RandomNormal(0, 50))
    return keras.Sequential([keras.Input((4, 6)), *hidden, head])


def scored(activation, probabilities):
    labels = tf.broadcast_to([1.0, 0.0, 0.0], probabilities.shape)
    return LOSSES[activation](labels, probabilities) / 50


@pytest.mark.parametrize(("activation", "mode"), [("softmax", "eager"), ("sigmoid", "graph")])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_loss_after_the_block_sees_its_logits(wrap, activation, mode, x, assert_same):
    model = confident(activation)
    plain, wrapped = (lambda x, f=f: scored(activation, f(x)) for f in (model, wrap(model)))
    assert tf.reduce_max(plain(x)) > 17 / 50  # Clipping would stop at 16.1.
    assert_same(plain, wrapped, [x], [model], mode, tolerance=1e-4)


@pytest.mark.parametrize(("mode", "order"), [("eager", 1), ("xla", 1), ("graph", 2)])
def test_a_loss_in_the_block_sees_its_arguments_logits(mode, order, x, assert_same):
    model, head = confident("softmax"), lambda y: scored("softmax", y)
    wrapped = ll.recompute_grad(head), ll.Recompute(model)
    plain, wrapped = (lambda x, f=f, g=g: f(g(x)) for f, g in ((head, model), wrapped))
    assert_same(plain, wrapped, [x], [model], mode, order=order, tolerance=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", [tf.nn.softmax, tf.sigmoid])
def test_in_a_graph_a_matching_loss_looks_behind_a_bare_op(activation, loss, x, assert_same):
    def model(wrap, x):
        probabilities = wrap(lambda x: activation(40 * x[..., :3]))(x)
        inside = wrap(lambda y: (scored(loss, y), y * y))(probabilities)
        return scored(loss, probabilities), inside

    plain, wrapped = (lambda x, f=f: model(f, x) for f in (lambda f: f, ll.recompute_grad))
    assert_same(plain, wrapped, [x], [], "graph")


def test_probabilities_that_a_block_is_given_keep_a_gradient_of_their_own():
    @tf.function(autograph=False)
    def slope(logits):
        probabilities = tf.sigmoid(logits)
        with tf.GradientTape() as tape:
            tape.watch(probabilities)
            y = ll.recompute_grad(tf.square)(probabilities)
        return tape.gradient(y, probabilities)

    assert slope(tf.constant(0.0)) == 1
