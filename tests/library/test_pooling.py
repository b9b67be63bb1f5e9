import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_lib._backends.private_keras.attachments import get_mask

MODES = ["max", "average"]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def value_and_gradient(layer, x, **kwargs):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, **kwargs)
    return y, tape.gradient(y, x)


@pytest.mark.parametrize(("mode", "stock"), [("max", "MaxPooling"), ("average", "AveragePooling")])
@pytest.mark.parametrize("geometry", [(2,), (3, 2, "same"), (2, 3, "valid"), (4, 1, "same")])
@pytest.mark.parametrize("space", [(9,), (7, 8), (5, 4, 6)])
def test_agrees_with_keras_with_a_tape_and_without(mode, stock, geometry, space):
    x, ours = normal(2, *space, 3), ll.Pool(*geometry, mode=mode)
    y, gradient = value_and_gradient(getattr(layers, f"{stock}{len(space)}D")(*geometry), x)
    found = (ours(x), *value_and_gradient(ours, x))
    for mine, theirs in zip(found, (y, y, gradient), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ids", [[1, 2, 1], [1, 2, 1, 0, 0]])
def test_an_embeddings_padding_changes_nothing_and_its_mask_is_passed_on(mode, ids):
    embedding = layers.Embedding(3, 1, weights=[np.array([[9.0], [-4.0], [-2.0]])], mask_zero=True)
    model = keras.Sequential([embedding, ll.Pool(3, 1, "same", mode=mode)])
    y = model(np.array([ids]))
    expected = {"max": [-2, -2, -2], "average": [-3, -10 / 3, -3]}[mode]
    np.testing.assert_allclose(y[0, :3, 0], expected, rtol=1e-6)
    np.testing.assert_array_equal(get_mask(y), [np.array(ids) > 0])


@pytest.mark.parametrize("mode", MODES)
def test_nan_in_the_padding_reaches_no_output_or_gradient(mode):
    x, mask = [[[-3.0], [np.nan], [np.nan], [np.nan]]], np.array([[True, False, False, False]])
    y, gradient = value_and_gradient(ll.Pool(2, mode=mode), x, mask=mask)
    np.testing.assert_array_equal(y[0, :, 0], [-3, 0])
    np.testing.assert_array_equal(gradient[0, :, 0], [1, 0, 0, 0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_real_nan_is_not_hidden(mode, jit_compile):
    layer = ll.Pool(2, mode=mode)
    run = tf.function(
        lambda x: (layer(x), value_and_gradient(layer, x)[0]), jit_compile=jit_compile
    )
    for y in run(tf.reshape([np.nan, 1, 1, np.nan, 1, 1], [1, 6, 1])):
        np.testing.assert_array_equal(y[0, :, 0], [np.nan, np.nan, 1])


@pytest.mark.parametrize("how", ["eager", "xla", "tape outside a traced call"])
def test_the_first_of_equal_maxima_gets_the_gradient(how):
    layer, x = ll.Pool(2), tf.reshape([0.0, 1, 1, 1, 1, 1, 1, 1], [1, 2, 2, 2, 1])
    run = tf.function(value_and_gradient, jit_compile=True) if how == "xla" else value_and_gradient
    _, gradient = run(tf.function(layer) if "traced" in how else layer, x)
    np.testing.assert_array_equal(np.ravel(gradient), [0, 1, 0, 0, 0, 0, 0, 0])


def test_second_order_under_xla_tells_close_values_apart():
    x = tf.reshape([1.0002, 1.0001, 1.0001, 1.0002], [1, 4, 1])
    direction = tf.reshape([1.0, 2.0, 4.0, 3.0], [1, 4, 1])

    @tf.function(jit_compile=True)
    def penalty_gradient(layer, x, gains):
        with tf.GradientTape() as tape:
            tape.watch(gains)
            penalty = direction * value_and_gradient(lambda x: layer(x) * gains, x)[1]
        return tape.gradient(penalty, gains)[0, :, 0]

    gains = tf.ones((1, 2, 1))
    np.testing.assert_array_equal(penalty_gradient(ll.Pool(2), x, gains), [1, 3])
    # The docstring says that the stock op gets this wrong.
    assert not np.allclose(penalty_gradient(layers.MaxPooling1D(2), x, gains), [1, 3])


def test_a_mean_in_float16_does_not_overflow():
    y = ll.Pool(4, mode="average", dtype="mixed_float16")(np.full((1, 4, 1), 60000.0))
    np.testing.assert_array_equal(y, [[[60000]]])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("strides", [1, 2])
def test_inputs_found_too_short_at_run_time_give_no_numbers(mode, strides):
    layer, signature = ll.Pool(5, strides, mode=mode), [tf.TensorSpec((1, None, 1))]
    with pytest.raises(tf.errors.InvalidArgumentError, match="at least 5 positions"):
        tf.function(layer, signature)(tf.ones((1, 4, 1)))
    assert tf.function(layer, signature, jit_compile=True)(tf.ones((1, 4, 1))).shape == (1, 0, 1)


@pytest.mark.parametrize("mode", MODES)
def test_recomputation_changes_nothing(mode):
    layer, x = ll.Pool(3, 2, "causal", mode=mode), normal(2, 7, 3)
    mask = np.arange(7) < [[7], [4]]
    plain, wrapped = (value_and_gradient(f, x, mask=mask) for f in (layer, ll.Recompute(layer)))
    for found, expected in zip(wrapped, plain, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("running", [False, True])
def test_a_global_maximum_does_not_hide_a_real_nan_under_xla(running):
    x = tf.reshape([np.nan, 1, 1, np.nan, 1, 1], [3, 2, 1])
    y = tf.function(ll.GlobalPool(running=running, keepdims=True), jit_compile=True)(x)
    np.testing.assert_array_equal(y[:, -1, 0], [np.nan, np.nan, 1])
