"""Data initialization sees all the steps of a loop, or is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

# Each step has another mean, so one step's statistics are far from all the steps'.
# There are as many steps as examples: given an unknown length, Keras takes one for the other.
X = (np.random.default_rng(0).normal(size=(4, 4, 5, 2)) + np.arange(4)[:, None, None]).astype("f")
REAL = np.arange(4) < np.array([[4], [1], [2], [3]])


def assert_standard(y):
    y = np.reshape(y, (-1, y.shape[-1]))
    np.testing.assert_allclose([y.mean(0), y.std(0) - 1], 0, atol=1e-5)


def distributed(layer=None):
    return layers.TimeDistributed(ll.WeightNorm(layer or layers.Dense(3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "wrap", "options"),
    [
        (4, ll.Recompute, {"jit_compile": True}),
        (None, lambda layer: layer, {"jit_compile": False, "steps_per_execution": 2}),
    ],
)
def test_the_first_batch_of_fit_pools_every_step(length, wrap, options):
    model = keras.Sequential([keras.Input((length, 5, 2)), wrap(distributed())])
    model.compile(keras.optimizers.SGD(0.0), lambda _, y: y**2, **options)
    signature = (tf.TensorSpec((None, length, 5, 2)),) * 2
    batches = tf.data.Dataset.from_generator(
        lambda: [(X, X), (9 * X, X)], None, None, None, signature
    )
    model.fit(batches, steps_per_epoch=2, shuffle=False, verbose=0)
    assert_standard(model(X))


@pytest.mark.parametrize(
    ("make", "length"), [(lambda: layers.Dense(3), None), (lambda: layers.Conv1D(3, 2), 4)]
)
def test_masked_steps_are_left_out_and_the_first_outputs_are_already_right(make, length):
    layer, x = distributed(make()), np.where(REAL[..., None, None], X, np.float32(1e3))
    layer.build(X.shape)
    signature = [tf.TensorSpec((None, length, 5, 2)), tf.TensorSpec((None, length), tf.bool)]
    run = tf.function(lambda x, mask: layer(x, mask=mask, training=True), input_signature=signature)
    assert_standard(run(x, REAL).numpy()[REAL])


def test_nested_time_distributed():
    assert_standard(layers.TimeDistributed(distributed())(X, training=True))


@pytest.mark.slow
def test_replicas_pool_their_steps(mirrored):
    with mirrored.scope():
        model = keras.Sequential([keras.Input(X.shape[1:]), distributed()])
        model.compile(keras.optimizers.SGD(0.0), lambda _, y: y**2)
    model.fit(X, X, verbose=0)
    assert_standard(model(X))


class Cell(keras.Layer):
    state_size = 2

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x, states, training=False):
        return self.layer(x, training=training), states


class Scans(Cell):
    def call(self, x, training=False):
        return tf.scan(lambda _, step: self.layer(step, training=training), x)


LOOPS = {
    "TimeDistributed": lambda w, x: layers.TimeDistributed(keras.Sequential([w]))(x, training=True),
    "keras.layers.RNN": lambda w, x: layers.RNN(Cell(w))(x, training=True),
    "vectorized_map": lambda w, x: keras.ops.vectorized_map(lambda x: w(x, training=True), x),
    "map_fn": lambda w, x: tf.map_fn(lambda x: w(x, training=True), x),
    "while_loop": lambda w, x: Scans(w)(x, training=True),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_hides_the_other_steps_is_refused_until_the_named_fix(loop):
    layer, x = ll.WeightNorm(layers.Dense(2)), tf.constant(X[:, :, 0])
    layer.build((None, 2))
    with pytest.raises(ValueError, match=f"inside `{loop}`.*data_init=False"):
        LOOPS[loop](layer, x)
    assert_standard(layer(x, training=True))
    np.testing.assert_allclose(np.ravel(LOOPS[loop](layer, x))[-2:], layer(x)[-1, -1], atol=1e-5)


def test_a_traced_loop_over_batches_is_no_such_loop():
    layer = ll.WeightNorm(layers.Dense(3))
    layer.build(X.shape[1:])

    @tf.function
    def train():
        for batch in tf.constant(X):
            layer(batch, training=True)

    train()
    assert_standard(layer(X[0]))


def test_an_explicit_mask_reaches_a_recurrent_layer_beside_its_initial_state():
    gru, given = layers.GRU(2), {"mask": REAL, "initial_state": X[:, 0, 0]}
    expected = gru(X[:, :, 0], **given)
    np.testing.assert_allclose(ll.WeightNorm(gru)(X[:, :, 0], **given), expected, atol=1e-6)
