import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_specs.recurrent import SRU as Reference

X = np.random.default_rng(0).normal(size=(4, 5, 2)).astype("float32")
# No padding, trailing, leading and holes.
REAL = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]], bool)
MERGES = {
    "concat": lambda a, b: np.concatenate([a, b], -1),
    "sum": np.add,
    "mul": np.multiply,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: np.stack([a, b]),
}


def directions(both, states=(None, None)):
    """Runs the plain recurrence on each example's real steps alone. Padding gives zeros."""
    halves = np.zeros((2, 4, 5, 3))
    for half, layer, way, state in zip(
        halves, (both.forward_layer, both.backward_layer), (1, -1), states, strict=True
    ):
        weights = dict(zip(("kernel", "bias"), layer.get_weights(), strict=True))
        for i, real in enumerate(REAL):
            start = None if state is None else state[i : i + 1]
            y = Reference(3).call(X[i, real][None, ::way], weights, None, start).outputs
            half[i, real] = y[0, ::way]
    return halves


def sru():
    return ll.SRU(3, bias_initializer="ones")


@pytest.mark.parametrize("mode", MERGES)
def test_padding_anywhere_changes_nothing(mode):
    both = layers.Bidirectional(sru(), merge_mode=mode)
    y = both(np.where(REAL[..., None], X, np.nan), mask=REAL)
    np.testing.assert_allclose(y, MERGES[mode](*directions(both)), atol=1e-6)


def test_each_direction_starts_from_its_own_state():
    both, states = layers.Bidirectional(sru()), [X[:, :3, 0], X[:, :3, 1]]
    y = both(X, initial_state=states, mask=REAL)
    np.testing.assert_allclose(y, MERGES["concat"](*directions(both, states)), atol=1e-6)


@pytest.mark.parametrize(
    ("wrap", "jit_compile"),
    [
        (lambda x: x, True),
        (ll.WeightNorm, False),
        (lambda x: ll.DropConnect(x, 0.2, seed=0), False),
    ],
)
def test_it_trains_and_saves_in_a_masked_model(wrap, jit_compile):
    both = wrap(layers.Bidirectional(sru()))
    model = keras.Sequential([keras.Input((None, 2)), layers.Masking(), both])
    x = X * REAL[..., None]
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
    before = [weight.numpy() for weight in model.trainable_weights]
    model.fit(x, tf.ones((4, 5, 6)), verbose=0)
    assert not any(map(np.array_equal, before, model.trainable_weights))
    expected = MERGES["concat"](*directions(both.fold() if hasattr(both, "fold") else both))
    np.testing.assert_allclose(copy.deepcopy(model)(x), expected, atol=1e-5)
