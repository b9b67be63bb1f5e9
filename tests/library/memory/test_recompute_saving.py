"""`Recompute` in models and in files."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

IDS = np.array([[1, 2, 0, 0], [4, 4, 1, 2]], "int32")


def functional(wrap):
    ids = keras.Input((4,), dtype="int32")
    x = wrap(layers.Embedding(5, 6, mask_zero=True))(ids)
    x = layers.Dense(6)(x)  # Wrapped and plain layers of one class share a numbering in files.
    x = wrap(wrap(layers.Dense(6)))(x)
    x = wrap(keras.Sequential([layers.Dense(6), wrap(layers.BatchNormalization())]))(x)
    x = wrap(layers.MultiHeadAttention(2, 3))(x, value=x, use_causal_mask=True)
    x, _ = wrap(layers.GRU(6, return_sequences=True, return_state=True))(x)
    x = wrap(layers.SpectralNormalization(layers.Dense(6)))(x)
    return keras.Model(ids, layers.Dense(6)(x))


class Subclassed(keras.Model):
    def __init__(self, wrap):
        super().__init__()
        self.first = wrap(layers.Embedding(5, 6))
        self.rest = [wrap(layers.Dense(6)), layers.Dense(6)]

    def call(self, ids):
        return self.rest[1](self.rest[0](self.first(ids)))


def randomized(model):
    model(IDS)
    model.set_weights([np.random.uniform(0.1, 0.5, w.shape) for w in model.weights])
    return model


@pytest.mark.parametrize("make", [functional, Subclassed])
def test_weights_move_both_ways(make, tmp_path):
    models = [make(lambda layer: layer), make(ll.Recompute)]
    for source, target in (models, models[::-1]):
        randomized(source).save_weights(tmp_path / "model.weights.h5")
        randomized(target).load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_array_equal(target(IDS), source(IDS))
        randomized(target).set_weights(source.get_weights())
        np.testing.assert_array_equal(target(IDS), source(IDS))


def test_keras_file(tmp_path):
    model = randomized(functional(ll.Recompute))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert [type(layer) for layer in loaded.layers] == [type(layer) for layer in model.layers]
    assert isinstance(loaded.layers[1], ll.Recompute)
    np.testing.assert_array_equal(loaded(IDS), model(IDS))


def test_saved_model_can_still_be_differentiated(tmp_path, x):
    block = keras.Sequential([layers.Dense(6, "tanh"), layers.Dropout(0.5), layers.Dense(2)])
    model = keras.Sequential([keras.Input((4, 6)), ll.Recompute(block)])
    model.export(tmp_path, verbose=False)
    x, gradients = tf.constant(x), []
    loaded = tf.saved_model.load(tmp_path)
    for fn in (block, loaded.serve):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x)
        gradients.append(tape.gradient(y, x))
    np.testing.assert_allclose(*gradients, atol=1e-6)


def test_wrapper_stands_in_for_its_layer():
    dense = layers.Dense(3, name="head", dtype="float64")
    wrapper = ll.Recompute(dense)
    wrapper.build((None, 2))
    assert (wrapper.layer, wrapper.name, wrapper.units) == (dense, "head", 3)
    assert wrapper.compute_dtype == "float64"
    assert wrapper.kernel is dense.kernel
    wrapper.trainable = False
    assert not dense.trainable
    assert not ll.Recompute(dense).trainable


def test_function_on_symbolic_tensors_points_to_the_layer():
    with pytest.raises(TypeError, match=r"Recompute\(layer\)"):
        ll.recompute_grad(keras.ops.tanh)(keras.Input((2,)))
