"""`low_memory_trainer` gives the plain model's steps."""

import keras
import numpy as np
import pytest
from hand_loop import BACKEND, assert_same
from keras import layers

import layers_lib as ll

RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(5, size=(2, 4, 6), dtype=np.int32)
WEIGHTS = RNG.random((4, 6), np.float32)


def stock(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def compiled(tied, loss, experts=False, **metrics):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((6,), dtype="int32")
    embedding = layers.ReversibleEmbedding(5, 4, mask_zero=not tied, logit_soft_cap=3.0)
    mixer = ll.FeedForward(4, rate=0.2, kernel_regularizer="l2")
    x = ll.Residual(ll.MixtureOfExperts(3, 4, balance=1) if experts else mixer)(embedding(tokens))
    model = keras.Model(tokens, embedding(x, reverse=True) if tied else layers.Dense(5)(x))
    model.compile(keras.optimizers.SGD(2.0, momentum=0.5), loss, **metrics)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: compiled(
            True, stock(), weighted_metrics=[keras.metrics.SparseCategoricalAccuracy()]
        ),
        pytest.param(
            lambda: compiled(False, stock(ignore_class=2), metrics=["accuracy"], loss_weights=0.5),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: compiled(False, ll.CrossEntropyLoss(label_smoothing=0.1, reduction="sum")),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["tied", "masked", "our loss"],
)
def test_its_steps_are_the_plain_ones(make, tmp_path):
    plain, model = make(), make()
    trainer = ll.low_memory_trainer(model)
    found, due = (
        each.fit(TOKENS, LABELS, 2, verbose=0, shuffle=False, sample_weight=WEIGHTS).history
        for each in (trainer, plain)
    )
    if BACKEND == "jax" and "accuracy" in due:  # There Keras loses the mask before its metrics.
        due["accuracy"] = [6 / 19]  # Of the 19 real tokens.
    assert found == {name: pytest.approx(values, 1e-4) for name, values in due.items()}
    assert_same(model.get_weights(), plain.get_weights(), 1e-4)
    trainer.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert_same(*([m.predict_on_batch(TOKENS)] for m in (trainer, plain)), 1e-4)
    assert_same(loaded.optimizer.variables, plain.optimizer.variables, 1e-4)


def test_it_cannot_be_compiled_to_take_hidden_states_for_logits():
    with pytest.raises(TypeError, match="Compile the model itself"):
        ll.low_memory_trainer(compiled(True, stock())).compile("sgd", stock())


@pytest.mark.skipif(BACKEND != "tensorflow", reason="is about `tf.distribute`")
def test_it_trains_under_the_models_strategy(mirrored):
    """The experts' balance loss sums over the replicas inside a recomputed block."""
    with mirrored.scope():
        model = compiled(True, stock(), experts=True)
    plain = compiled(True, stock(), experts=True)
    for each in (ll.low_memory_trainer(model), plain):
        each.fit(TOKENS, LABELS, verbose=0, shuffle=False)
    assert_same(model.get_weights(), plain.get_weights(), 1e-4)


@pytest.mark.slow
def test_its_steps_are_the_plain_ones_in_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    plain, model = compiled(True, stock()), compiled(True, stock())
    for each in (ll.low_memory_trainer(model), plain):
        each.fit(TOKENS, LABELS, verbose=0, shuffle=False)
    assert_same(model.get_weights(), plain.get_weights(), 1e-2)
