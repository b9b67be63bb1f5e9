"""What the losses and the head assume of Keras, through its private API."""

import pickle

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from layers_lib._backends.private_keras import files as keras_files
from layers_lib._backends.private_keras import scopes as keras_scopes
from layers_lib._backends.tensorflow import private

serialize, deserialize = keras.saving.serialize_keras_object, keras.saving.deserialize_keras_object


def test_compiled_loss():
    seen = []

    def loss(y_true, y_pred):
        seen.append(keras_scopes.in_compiled_loss())
        return y_pred

    model, x = keras.Sequential([layers.Identity()]), tf.ones((1, 1))
    model.compile(loss=loss)
    model.compute_loss(x, x, x)
    loss(x, x)
    assert seen == [True, False]


def test_a_layer_without_autocast_reads_weights_by_what_is_around_it():
    embedding, seen = layers.Embedding(2, 1, dtype="mixed_float16"), []
    embedding.build(None)

    class Reads(keras.Layer):
        def call(self, x):
            with keras_scopes.callers_autocast() as enclosed:
                seen.append((enclosed, embedding.embeddings.value.dtype))
            seen.append(embedding.embeddings.value.dtype)
            return x

    inner = Reads(autocast=False, dtype="mixed_float16")
    inner(tf.ones(1))
    layers.Lambda(inner, dtype="mixed_float16")(tf.ones(1))
    assert seen == [(False, tf.float32), tf.float16, (True, tf.float32), tf.float32]


def test_what_is_being_saved(tmp_path):
    seen = []

    class Looks(layers.Identity):
        def get_config(self):
            seen.append((keras_files.model_being_saved(), keras_files.is_saving_legacy_h5()))
            return super().get_config()

    model = keras.Sequential([keras.Input((1,)), Looks()])
    model.save(tmp_path / "model.keras")
    pickle.dumps(model)
    model.to_json()
    model.save(tmp_path / "model.h5")
    assert seen[:4] == [(model, False), (model, False), (None, False), (None, True)]
    assert keras_files.sublayers(model) == model.layers


def test_a_class_stored_as_a_public_one():
    class Faster(keras.optimizers.SGD):
        pass

    keras_files.store_as(Faster, keras.optimizers.SGD)
    assert type(deserialize(serialize(Faster()))) is keras.optimizers.SGD


def test_shared_ids():
    early, late, neither = (layers.Identity() for _ in range(3))
    with keras_files.fresh_sharing_scope():
        configs = [serialize(early)]
        keras_files.give_shared_id(early)
        keras_files.give_shared_id(late)
        configs += serialize([late, neither])
        assert [id(x) in keras_files.shared_ids(configs) for x in (early, late, neither)] == [
            1,
            1,
            0,
        ]
        deserialize(configs[0])
        assert [keras_files.is_deserialized(each) for each in configs] == [True, False, False]
    assert keras_files.shared_ids(serialize(late)) == set()


def test_results_on_layers_are_kept():
    layer, unused = (layers.ActivityRegularization(l1=1) for _ in range(2))
    layer.kept = own = layer(np.ones((1, 1)))
    with private.own_results_kept():
        layer.kept = layer(unused(np.full((1, 1), 5.0)))
    assert (layer.losses, unused.losses) == ([1], [])
    assert layer.kept is own
