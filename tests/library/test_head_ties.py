"""A head stays tied to its embedding in every copy of a model."""

import keras
import numpy as np
import pytest
from keras import layers

import layers_lib as ll


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        model.save(tmp_path / "model.keras")
        return keras.saving.load_model(tmp_path / "model.keras")

    return reload


def functional(embedding):
    tokens = keras.Input((5,), dtype="int32")
    return keras.Model(tokens, layers.Dense(4)(embedding(tokens)))


def language_model(backbone=lambda embedding: embedding):
    tokens, labels = keras.Input((5,), dtype="int32"), keras.Input((5,), dtype="int32")
    embedding = layers.Embedding(7, 4)
    head = ll.CrossEntropyHead(7, embedding=embedding)
    return keras.Model([tokens, labels], head(backbone(embedding)(tokens), labels))


@pytest.mark.parametrize(
    "backbone",
    [
        functional,
        lambda embedding: keras.Sequential([embedding, layers.Dense(4)]),
        lambda embedding: ll.RecomputeStack([embedding, layers.Dense(4)]),
        ll.Recompute,
    ],
    ids=["functional", "sequential", "stack", "wrapped"],
)
def test_head_stays_tied_to_an_embedding_inside_a_backbone(backbone, reloaded):
    model, batch = language_model(backbone), list(np.random.randint(7, size=(2, 3, 5)))
    again = reloaded(model)
    for copy in (again, reloaded(again)):
        assert len(copy.weights) == len(model.weights)
        np.testing.assert_allclose(copy(batch), model(batch), rtol=1e-6)


def test_a_copy_that_unties_the_head_says_so():
    with pytest.warns(UserWarning, match="own copy of `embedding`"):
        keras.models.model_from_json(language_model().to_json())
