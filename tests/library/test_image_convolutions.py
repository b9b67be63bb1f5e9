import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def sees(network, x):
    """Returns `[outputs, inputs]` in raster order: whether one depends on the other."""
    x = tf.constant(x)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        outputs = tf.unstack(tf.reshape(network(x), [-1]))
    return np.array([np.ravel(tape.gradient(y, x)) != 0 for y in outputs])


def test_a_pixel_cnn_sees_every_earlier_value_and_no_other():
    network = keras.Sequential(
        [
            ll.MaskedConv(6, 5, mask_type="A", colors=3, activation="tanh"),
            ll.Residual(ll.WeightNorm(ll.MaskedConv(6, 3, colors=3)), norm=None),
            ll.MaskedConv(3, 1, colors=3),
        ]
    )
    np.testing.assert_array_equal(sees(network, normal(1, 3, 3, 3)), np.tri(27, k=-1))


def test_the_two_streams_of_pixel_cnn_pp_have_no_blind_spot():
    def network(x):
        above = ll.shift(ll.Conv(2, (2, 3), padding=("causal", "same"))(x))
        before = above + ll.shift(ll.Conv(2, (2, 1), padding="causal")(x), axis=2)
        for _ in range(2):
            above = ll.GatedResidualBlock()(above)
            before = ll.GatedResidualBlock(2, "causal")([before, above])
        return before[..., :1]

    np.testing.assert_array_equal(sees(network, normal(1, 4, 5, 1)), np.tri(20, k=-1))


@pytest.mark.parametrize(
    "known",
    [np.array([[1, 0, 1]]), np.array([[[True], [False], [True]]]), np.array([[[255.0], [0], [9]]])],
)
def test_holes_may_hold_nan_and_be_marked_in_any_dtype(known):
    layer, x = ll.PartialConv(1, 3, kernel_initializer="ones"), tf.constant([[[1], [np.nan], [3]]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y, _ = layer([x, known])
    np.testing.assert_allclose(y[0, :, 0], [3, 6, 9])
    d_x, d_kernel = tape.gradient(y, [x, layer.kernel])
    np.testing.assert_allclose(d_x[0, :, 0], [4.5, 0, 4.5])
    np.testing.assert_allclose(np.ravel(d_kernel), [1.5, 12, 4.5])


def test_a_hole_shrinks_with_each_layer_of_a_model():
    inputs = [keras.Input((None, 1)), keras.Input((None,), dtype="bool")]
    outputs = ll.PartialConv(2, 3)(ll.PartialConv(2, 3, bias_initializer="ones")(inputs))
    y, known = keras.Model(inputs, outputs)([normal(1, 5, 1), np.arange(5)[None] == 0])
    np.testing.assert_array_equal(known[0, :, 0], [1, 1, 1, 0, 0])
    np.testing.assert_array_equal(y[0, 3:], 0)


def test_a_wide_window_is_counted_exactly_in_bfloat16():
    layer = ll.PartialConv(1, 301, kernel_initializer="ones", dtype="mixed_bfloat16")
    y, _ = layer([np.ones((1, 301, 1)), np.ones((1, 301))])
    np.testing.assert_allclose(tf.cast(y, tf.float32), 301, rtol=2**-7)


@pytest.mark.parametrize(
    "make",
    [
        lambda zero: ll.Conv(2, 3, padding="valid", use_bias=False, kernel_constraint=zero),
        lambda zero: ll.MaskedConv(3, 3, colors=3, use_bias=False, kernel_constraint=zero),
        lambda zero: layers.Conv2DTranspose(2, 3, use_bias=False, kernel_constraint=zero),
        lambda zero: layers.DepthwiseConv2D(3, use_bias=False, depthwise_constraint=zero),
        lambda zero: layers.SeparableConv2D(2, 3, use_bias=False, depthwise_constraint=zero),
    ],
)
def test_a_zero_mean_kernel_ignores_a_constant_image_also_after_loading(make, tmp_path):
    model, x = keras.Sequential([keras.Input((7, 7, 3)), make(ll.ZeroMean())]), normal(2, 7, 7, 3)
    model.compile("sgd", "mse")
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.fit(x, np.ones(model(x).shape), verbose=0)
    inside = model(np.ones_like(x))[:, 2:-2, 2:-2]
    np.testing.assert_allclose(inside, 0, atol=1e-6)
    assert np.std(model(x)) > 0.1
