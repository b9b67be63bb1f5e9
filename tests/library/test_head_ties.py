"""A head stays tied to its embedding in every copy of a model."""

import copy
import pickle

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
    for each in (again, reloaded(again)):
        assert len(each.weights) == len(model.weights)
        np.testing.assert_allclose(each(batch), model(batch), rtol=1e-6)


TOKENS = np.array([[0, 3, 1, 4, 2]])
registered = keras.saving.register_keras_serializable("test_head_ties")
serialize, deserialize = keras.saving.serialize_keras_object, keras.saving.deserialize_keras_object


@registered
class Backbone(keras.Model):
    """Makes its own embeddings, which look alike."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tables = [layers.Embedding(7, 4), layers.Embedding(7, 4)]

    def build(self, input_shape):
        for table in self.tables:
            table.build(None)

    @property
    def embedding(self):
        return self.tables[1]

    def call(self, tokens):
        return self.tables[0](tokens) + self.embedding(tokens)


@registered
class LazyBackbone(keras.Layer):
    def build(self, input_shape):
        self.embedding = layers.Embedding(7, 4)
        self.embedding.build(None)

    def call(self, tokens):
        return self.embedding(tokens)


@registered
class Outer(keras.Model):
    """Is given both, and stores them in the `order` of their names."""

    def __init__(self, backbone, head, order=("backbone", "head"), **kwargs):
        super().__init__(**kwargs)
        self.order = tuple(order)
        for name in order:
            setattr(self, name, backbone if name == "backbone" else head)

    def call(self, tokens):
        return self.head(self.backbone(tokens), tokens)

    def get_config(self):
        parts = {name: serialize(getattr(self, name)) for name in self.order}
        return {**super().get_config(), **parts, "order": self.order}

    @classmethod
    def from_config(cls, config):
        return cls(**config | {name: deserialize(config[name]) for name in config["order"]})


def as_graph(backbone, head):
    tokens = keras.Input((5,), dtype="int32")
    return keras.Model(tokens, head(backbone(tokens), tokens))


def tied(outer, kind=Backbone):
    backbone = kind()
    backbone(TOKENS)
    model = outer(backbone, ll.CrossEntropyHead(7, embedding=backbone.embedding, use_bias=True))
    model(TOKENS)
    return model


def assert_same_and_tied(found, model):
    assert len(found.weights) == len(model.weights)
    np.testing.assert_allclose(found(TOKENS), model(TOKENS), rtol=1e-6)


@pytest.mark.parametrize("kind", [Backbone, LazyBackbone])
@pytest.mark.parametrize(
    "outer",
    [
        as_graph,
        Outer,
        lambda backbone, head: Outer(backbone, head, ("head", "backbone")),
        lambda backbone, head: as_graph(keras.Sequential([backbone, layers.Dense(4)]), head),
        lambda backbone, head: as_graph(ll.Recompute(backbone), ll.Recompute(head)),
    ],
    ids=["functional", "subclassed", "head first", "nested", "wrapped"],
)
def test_backbone_that_makes_its_own_embedding(outer, kind, reloaded):
    model = tied(outer, kind)
    assert_same_and_tied(reloaded(reloaded(model)), model)


def test_pickle_deepcopy_and_weights(tmp_path):
    model, fresh = tied(as_graph), tied(as_graph)
    model.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    for each in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_and_tied(each, model)


def test_training_goes_on_as_it_would_have(reloaded):
    model = tied(lambda backbone, head: Outer(backbone, head, ("head", "backbone")))
    model.compile(keras.optimizers.Adam(0.1), run_eagerly=True)
    model.train_on_batch(TOKENS)
    again = reloaded(model)
    for each in (model, again):
        each.train_on_batch(TOKENS)
    assert_same_and_tied(again, model)


@registered
class KeepsTheHead(keras.Model):
    """Stores only its head, and takes the embedding from it or makes one."""

    def __init__(self, head=None, takes=False, **kwargs):
        super().__init__(**kwargs)
        head, self.takes = deserialize(head) if isinstance(head, dict) else head, takes
        self.embedding = head.embedding if takes else layers.Embedding(7, 4)
        self.head = head or ll.CrossEntropyHead(7, embedding=self.embedding)

    def call(self, tokens):
        return self.head(self.embedding(tokens))

    def get_config(self):
        return super().get_config() | {"head": serialize(self.head), "takes": self.takes}


def test_model_that_takes_the_embedding_from_its_head(reloaded):
    model = KeepsTheHead(ll.CrossEntropyHead(7, embedding=layers.Embedding(7, 4)), takes=True)
    model(TOKENS)
    assert_same_and_tied(reloaded(model), model)


def test_saving_is_refused_where_loading_would_untie(reloaded):
    model = KeepsTheHead()
    model(TOKENS)
    with pytest.raises(ValueError, match=r"no longer be tied.*Create the head in the constructor"):
        reloaded(model)


def test_file_without_the_way_to_the_embedding_says_how_to_get_its_weights(tmp_path, monkeypatch):
    model, fresh = tied(as_graph), tied(as_graph)
    monkeypatch.setattr("layers_lib.losses._tying.model_being_saved", lambda: None)
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"call `model.load_weights` on this file"):
        keras.saving.load_model(tmp_path / "model.keras")
    fresh.load_weights(tmp_path / "model.keras")
    assert_same_and_tied(fresh, model)


def test_a_wrapper_around_both_is_cloned_tied():
    embedding = layers.Embedding(7, 4)
    stack = ll.RecomputeStack([embedding, ll.CrossEntropyHead(7, embedding=embedding)])
    model = keras.Sequential([keras.Input((5,), dtype="int32"), stack])
    assert keras.models.clone_model(model).count_params() == 28


def test_legacy_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Save the model as `.keras`"):
        language_model().save(tmp_path / "model.h5")


@pytest.mark.parametrize("wrap", [lambda head: head, ll.Recompute], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    "clone",
    [
        keras.models.clone_model,
        lambda model: keras.Model.from_config(model.get_config()),
        lambda model: keras.models.model_from_json(model.to_json()),
    ],
    ids=["clone", "config", "json"],
)
def test_a_copy_that_would_untie_the_head_is_an_error(clone, wrap):
    embedding = layers.Embedding(7, 4)
    with pytest.raises(ValueError, match=r"copy.deepcopy"):
        clone(as_graph(embedding, wrap(ll.CrossEntropyHead(7, embedding=embedding))))


def test_a_config_takes_the_layer_to_tie_to():
    config, other = (
        ll.CrossEntropyHead(7, embedding=layers.Embedding(7, 4)).get_config(),
        layers.Embedding(7, 4),
    )
    assert ll.CrossEntropyHead.from_config(config | {"embedding": other}).embedding is other
