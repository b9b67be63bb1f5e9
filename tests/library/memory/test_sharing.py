"""Ties and settings that cross a wrapper are kept, also in saved models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        model.save(tmp_path / "model.keras")
        return keras.saving.load_model(tmp_path / "model.keras")

    return reload


def test_a_layer_in_several_wrappers_stays_one(reloaded):
    dense, x = layers.Dense(6), keras.Input((6,))
    model = keras.Model(x, ll.RecomputeStack([dense])(ll.Recompute(dense)(x)))
    assert len(reloaded(model).weights) == 2


@pytest.mark.parametrize(
    "wrap", [lambda x: ll.Recompute(x, name="wrapper"), lambda x: ll.RecomputeStack([x])]
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_layer_used_bare_and_wrapped_keeps_its_wiring(wrap, order, reloaded):
    dense, x, batch = layers.Dense(6, "tanh"), keras.Input((6,)), np.random.normal(size=(3, 6))
    first, second = [wrap(dense), dense][::order]
    model = keras.Model(x, second(first(x)))
    again = reloaded(model)
    assert len(again.weights) == 2
    np.testing.assert_allclose(again(batch), model(batch), rtol=1e-6)


@pytest.mark.parametrize("at_first", [True, False])
def test_freezing_the_inner_layer_survives_saving(at_first, reloaded):
    dense = layers.Dense(3, trainable=at_first)
    model = keras.Sequential([keras.Input((6,)), ll.Recompute(dense)])
    dense.trainable = not at_first
    counts = [len(each.trainable_weights) for each in (model, reloaded(model))]
    assert counts == [0 if at_first else 2] * 2


def test_setting_an_attribute_of_the_wrapper_sets_the_layers():
    wrapper = ll.Recompute(layers.Dropout(0.5))
    wrapper.rate = 0.0
    wrapper.dtype_policy = "mixed_float16"
    outputs = wrapper(tf.ones((4, 8)), training=True)
    assert outputs.dtype == tf.float16
    np.testing.assert_array_equal(outputs, 1)


def test_a_functional_model_refuses_a_bare_variable():
    with pytest.raises(TypeError, match="inside a layer that owns it"):
        ll.layer_norm(keras.Input((3,)), keras.Variable(np.ones(3, "float32")))
