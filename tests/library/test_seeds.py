"""Every bit of a seed counts, in every way of running, and small seeds keep their streams."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll
from layers_lib._core.seeds import seed_pair

POINTS = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")
SAMPLERS = {
    "categorical": lambda seed: ll.sample_categorical(tf.zeros((16, 50)), seed=seed),
    "logistic": lambda seed: ll.sample_discretized_mix_logistic(tf.zeros((16, 3)), 1, seed=seed),
    "wasserstein": lambda seed: ll.research.sliced_wasserstein_distance(*POINTS, seed=seed),
}
WIDE = [5, 5 + 2**32, 5 + 2**33, 5 - 2**32, 5 - 2**63, -5, 2**32 - 5, 2**63 - 1, -1]


def compiled(function):
    return tf.function(function, jit_compile=True, autograph=False)


def all_differ(draws):
    return len({np.asarray(draw).tobytes() for draw in draws}) == len(draws)


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_bit_of_either_word_changes_the_samples_under_xla(name):
    flips = [bit << np.arange(64, dtype=np.uint64) for bit in np.eye(2, dtype=np.uint64)[..., None]]
    pairs = np.concatenate([[[0, 0]], *(flip.T.view(np.int64) for flip in flips)]) ^ [5, 0]
    sample = compiled(SAMPLERS[name])
    assert all_differ([sample(tf.constant(pair)) for pair in pairs])


def test_each_form_of_a_seed_gives_the_same_pair():
    for seed in WIDE:
        forms = seed, [seed, 0], tf.constant(seed, tf.int64), keras.random.SeedGenerator(seed)
        assert len({np.asarray(seed_pair(form)).tobytes() for form in forms}) == 1
    in_python = compiled(lambda: [seed_pair(seed) for seed in WIDE])()
    np.testing.assert_array_equal(in_python, [seed_pair(seed) for seed in WIDE])
    assert all_differ(in_python)


@pytest.mark.parametrize("pair", [[0, 0], [7, 3], [-5, 1], [2**31 - 1, -(2**31)]])
def test_a_seed_that_fits_32_bits_is_used_as_it_is(pair):
    for convert in (seed_pair, tf.function(seed_pair, autograph=False)):
        np.testing.assert_array_equal(convert(tf.constant(pair, tf.int64)), pair)


def test_a_wide_seed_is_not_a_later_call_of_another():
    layers, x = [ll.Dropout(0.5, seed=seed) for seed in WIDE], tf.ones((1, 64))
    step = compiled(lambda: [layer(x, training=True) for layer in layers])
    assert all_differ([draw for _ in range(4) for draw in step()])


def test_replicas_tell_wide_seeds_apart_under_xla(mirrored):
    step = tf.function(lambda seed: mirrored.run(compiled(SAMPLERS["categorical"]), (seed,)))
    draws = [mirrored.experimental_local_results(step(tf.constant(s, tf.int64))) for s in WIDE]
    assert all_differ([draw for pair in draws for draw in pair])
