"""Each way of copying our holders keeps the ties inside them, and makes no others."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest
from keras import layers

import layers_lib as ll

X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


def graph(*parts):
    x = y = keras.Input((4,))
    for part in parts:
        y = part(y)
    return keras.Model(x, y)


def dense():
    return layers.Dense(4, "tanh")


def chain(*parts):
    return keras.Sequential(list(parts))


def on_one_input(shared):
    x = keras.Input((4,))
    y = shared(x)
    return ll.RecomputeStack([keras.Model(x, y), keras.Model(x, dense()(y))])


TIED = {
    "repeated": lambda s: ll.RecomputeStack([s] * 3),
    "in_wrappers": lambda s: ll.RecomputeStack(
        [ll.Residual(ll.Recompute(s)), ll.WeightNorm(s), ll.DropConnect(s, 0.5), s]
    ),
    "in_sequentials": lambda s: ll.Residual(chain(chain(s, dense()), chain(dense(), s))),
    "in_stacks": lambda s: ll.Recompute(ll.RecomputeStack([ll.RecomputeStack([s, s]), chain(s)])),
    "in_graphs": lambda s: ll.RecomputeStack([graph(s, dense(), s), graph(dense(), s), chain(s)]),
    "on_one_input": on_one_input,
    "whole_graph": lambda s: ll.RecomputeStack([graph(s, dense())] * 2),
}
COPIES = {
    "clone": keras.models.clone_model,
    "config": lambda model: type(model).from_config(model.get_config()),
    "json": lambda model: keras.models.model_from_json(model.to_json()),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


def assert_same_but_apart(model, *copies):
    everyones = [id(weight) for each in (model, *copies) for weight in each.weights]
    assert len(set(everyones)) == (1 + len(copies)) * len(model.weights)
    for each in copies:
        each.set_weights(model.get_weights())
        np.testing.assert_array_equal(each(X), model(X))


@pytest.mark.parametrize("kind", TIED)
def test_copies_keep_ties_and_share_nothing(kind):
    model = graph(TIED[kind](dense()), TIED[kind](dense()))
    copies = [make(model) for make in COPIES.values()]
    assert_same_but_apart(model, *copies, keras.models.clone_model(copies[-1]))


def test_one_config_makes_separate_layers_with_that_same_config():
    config = TIED["in_sequentials"](dense()).get_config()
    stored = json.dumps(config)
    first, second = (ll.Residual.from_config(config) for _ in range(2))
    assert json.dumps(config) == json.dumps(first.get_config()) == stored
    assert_same_but_apart(graph(first), graph(second))


def test_a_config_without_ties_has_no_ids():
    assert "shared_" not in json.dumps(ll.RecomputeStack([dense(), dense()]).get_config())


@pytest.mark.parametrize("nest", [chain, graph])
def test_a_file_keeps_a_tie_deep_in_two_wrappers(nest):
    shared = dense()
    model = graph(ll.Residual(nest(shared, dense())), ll.Recompute(nest(dense(), shared)))
    assert_same_but_apart(model, copy.deepcopy(model))


def test_an_activation_used_inside_a_wrapper_and_after_it_still_loads():
    relu = layers.ReLU()
    model = graph(ll.Residual(graph(dense(), relu)), relu)
    assert_same_but_apart(model, copy.deepcopy(model))


def test_a_recomputed_model_is_copied_like_a_plain_one():
    shared = dense()
    model = ll.recompute_model(graph(shared, TIED["repeated"](dense()), shared))
    copies = [make(model) for make in COPIES.values()]
    assert {type(each) for each in copies} == {type(model)}
    assert_same_but_apart(model, *copies)


@keras.saving.register_keras_serializable("tests")
class Scale(keras.Layer):
    """Leaves its config to Keras."""

    def __init__(self, by=1.0, **kwargs):
        super().__init__(**kwargs)
        self.by = by

    def call(self, x):
        return self.by * x


def test_wrapping_keeps_the_config_that_keras_writes_for_a_layer():
    scale = Scale(3.0)
    assert copy.deepcopy(ll.Recompute(scale)).by == copy.deepcopy(scale).by == 3


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        ll.Recompute,
        lambda layer: ll.Recompute(ll.Recompute(chain(layer))),
        lambda layer: ll.RecomputeStack([layer] * 2),
        ll.Residual,
        ll.WeightNorm,
    ],
)
def test_a_bare_wrapper_pickles_and_so_does_its_layer(wrap, built):
    inner = dense()
    wrapper = wrap(inner)
    if built:
        wrapper(X)
    for original in (wrapper, inner):
        again = pickle.loads(pickle.dumps(original))
        assert type(again) is type(original)
        np.testing.assert_equal(again.get_weights(), original.get_weights())
        assert again(X).shape == X.shape


def test_a_layer_frozen_inside_its_wrapper_stays_frozen():
    wrapper = ll.WeightNorm(dense())
    wrapper(X)
    wrapper.layer.trainable = False
    assert [weight.name for weight in copy.deepcopy(wrapper).trainable_weights] == ["gain"]


def test_loading_does_not_tie_the_copies_of_a_wrapped_norm():
    block = ll.ConvBlock(4, kernel_sizes=[1, 1], norm=ll.Recompute(ll.LayerNorm()))
    model = keras.Sequential([keras.Input((3, 4)), block])
    assert len(copy.deepcopy(model).weights) == len(model.weights)
