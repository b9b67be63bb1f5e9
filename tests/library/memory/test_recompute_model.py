"""One call for an existing model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

IDS = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [4, 4, 1, 2]], "int32")


def transformer(depth=3):
    ids, allowed = keras.Input((4,), dtype="int32"), keras.Input((4, 4), dtype="bool")
    x = first = layers.Embedding(5, 6, mask_zero=True)(ids)
    shared = layers.Dropout(0.2)
    for _ in range(depth):
        h = layers.LayerNormalization()(x)
        h = layers.MultiHeadAttention(2, 3, dropout=0.2)(h, h, attention_mask=allowed)
        x = layers.add([x, shared(h)])
        h = layers.Dense(24, "tanh", activity_regularizer="l2")(layers.BatchNormalization()(x))
        x = layers.add([x, layers.Dense(6)(h * 0.5)])
    return keras.Model([ids, allowed], {"last": layers.add([x, first]), "first": first})


def residual(depth):
    x = inputs = keras.Input((4, 6))
    for _ in range(depth):
        x = layers.add([x, layers.Dense(6)(layers.Dropout(0.2)(layers.Dense(24, "tanh")(x)))])
    return keras.Model(inputs, x)


def segments(model):
    return model._schedule.segments


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_transformer_with_masks_long_skips_and_a_shared_layer(mode, assert_same):
    model = transformer()
    lean = ll.recompute_model(model)
    assert len(segments(lean)) > 2
    inputs = [IDS, np.tril(np.ones((3, 4, 4), bool))]
    plain, wrapped = (lambda *x, m=m: m(list(x), training=True) for m in (model, lean))
    assert_same(plain, wrapped, inputs, [model], mode, tolerance=1e-4)


def test_cuts_fall_between_residual_blocks():
    found = segments(ll.recompute_model(residual(12)))
    assert len(found) >= 4
    assert all(segment.stop % 4 == 0 for segment in found)


def test_a_backbone_inside_a_sequential_model_is_cut_too(x, assert_same):
    model = keras.Sequential([keras.Input((4, 6)), residual(4), layers.Dense(2)])
    lean = ll.recompute_model(model)
    assert len(segments(lean._schedule._nested[0])) > 1
    plain, wrapped = (lambda x, m=m: m(x, training=True) for m in (model, lean))
    assert_same(plain, wrapped, [x], [model])


def test_it_trains_the_original_and_files_fit_both(x, tmp_path):
    model = keras.Sequential([keras.Input((4, 6)), residual(2), layers.Dense(6), layers.Dense(6)])
    model.layers[1].trainable = False
    lean = ll.recompute_model(model)
    assert list(map(id, lean.weights)) == list(map(id, model.weights))
    assert len(lean.trainable_weights) == len(model.weights) - 2
    before = model(x)
    lean.compile("sgd", "mse", jit_compile=True)
    lean.fit(x, x, verbose=0)
    trained = model(x)
    assert not np.allclose(trained, before)

    lean.save(tmp_path / "lean.keras")
    loaded = keras.models.load_model(tmp_path / "lean.keras")
    assert type(loaded) is type(lean)
    assert segments(loaded) == segments(lean)
    np.testing.assert_array_equal(loaded(x), trained)
    fresh = keras.models.clone_model(model)
    for source, target in [(lean, fresh), (fresh, loaded)]:
        source.save_weights(tmp_path / "model.weights.h5")
        target.set_weights([tf.zeros_like(weight) for weight in target.weights])
        target.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_array_equal(target(x), trained)


def test_a_custom_training_step_is_not_dropped_silently():
    class Custom(keras.Model):
        def train_step(self, data):
            return {}

    inputs = keras.Input((2,))
    with pytest.raises(TypeError, match="Recompute"):
        ll.recompute_model(Custom(inputs, layers.Dense(1)(inputs)))


@pytest.mark.slow
def test_resnet50_has_the_same_gradients():
    model = keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classes=5)
    images, found = tf.random.stateless_normal((4, 64, 64, 3), [0, 0]), []
    for each in (model, ll.recompute_model(model)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(each(images, training=True) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        found.append(np.concatenate([np.ravel(gradient) for gradient in gradients]))
    assert np.linalg.norm(found[1] - found[0]) < 1e-4 * np.linalg.norm(found[0])


def test_a_call_made_with_its_own_training_flag_is_as_in_the_plain_model(x, assert_same):
    inputs = keras.Input(x.shape[1:])
    frozen = layers.BatchNormalization()(inputs, training=False)
    model = keras.Model(inputs, layers.Dropout(0.5)(layers.Dense(2)(frozen)))
    plain, wrapped = (
        lambda x, f=f: f(x, training=True) for f in (model, ll.recompute_model(model))
    )
    assert_same(plain, wrapped, [x], [model])
