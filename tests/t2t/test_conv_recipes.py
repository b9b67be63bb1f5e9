"""What the recordings leave out of the recipes for convolutions, pools and discriminators."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll
from tests.t2t import page
from tests.t2t.replay import loading

ONES = {"kernel_initializer": "ones", "use_bias": False}
STEPS = np.arange(1.0, 7.0, dtype=np.float32).reshape(1, 6, 1)


def recipe(name):
    return page.recipes()[name]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model_of(name, shape, *args, **kwargs):
    keras.utils.set_random_seed(0)
    inputs = keras.Input(shape)
    return keras.Model(inputs, keras.tree.flatten(recipe(name)(inputs, *args, **kwargs))[0])


@pytest.mark.parametrize("name", ["conv", "separable_conv", "subseparable_conv"])
@pytest.mark.parametrize(
    ("kernel", "expected"), [((2, 1), [1, 3, 5, 7, 9, 11]), ((3, 3), [1, 3, 6, 9, 12, 15])]
)
def test_left_padding_takes_even_kernels_and_wide_ones_at_width_1(name, kernel, expected):
    y = recipe(name)(STEPS[..., None], 1, kernel, padding="LEFT", **ONES)
    np.testing.assert_array_equal(y[0, :, 0, 0], expected)


@pytest.mark.parametrize("strides", [2, (2, 1)])
def test_conv1d_takes_even_left_kernels_and_either_form_of_strides(strides):
    y = recipe("conv1d")(STEPS, 1, 2, strides=strides, padding="LEFT", **ONES)
    np.testing.assert_array_equal(y[0, :, 0], [1, 5, 9])


@pytest.mark.parametrize("separability", [2, -2])
def test_subseparable_conv_refuses_filters_that_do_not_divide(separability):
    with pytest.raises(ValueError, match="must divide `filters`"):
        recipe("subseparable_conv")(normal(1, 3, 3, 4), 5, (1, 1), separability=separability)


@pytest.mark.parametrize(
    ("padding", "expected"), [("LEFT", [0, 0, 1, 2, 3, 4]), ("SAME", [0, 1, 2, 3, 4, 5])]
)
def test_tap_0_of_tpu_conv1d_reads_the_earliest_position(padding, expected):
    with loading([tf.constant([3**0.5, 0, 0]), tf.zeros(1)]):
        y = recipe("tpu_conv1d")(STEPS, 1, 3, padding)
    np.testing.assert_allclose(y[0, :, 0], expected, rtol=1e-6)


def test_conv_block_takes_the_mask_and_the_missing_norm_as_the_note_says():
    x, mask = normal(2, 6, 3), np.arange(6) < [[6], [4]]
    block = ll.ConvBlock(4, kernel_sizes=[3, 3], norm=None, bias_initializer="ones")
    expected = block(x, mask=mask)
    with loading(map(tf.constant, block.get_weights())):
        y = recipe("conv1d_block")(
            x, 4, [(1, 3), (1, 3)], padding="SAME", mask=mask[..., None], normalizer_fn=None
        )
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("MAX", [-1, -1, -2, -3, -4, -5]), ("AVG", [-1, -1.5, -2.5, -3.5, -4.5, -5.5])],
)
def test_left_padding_stays_out_of_a_pool(kind, expected):
    y = recipe("pool")(-STEPS[..., None], (2, 1), kind, "LEFT")
    np.testing.assert_array_equal(y[0, :, 0, 0], expected)


def test_the_stride_2_stacks_take_sequences():
    with loading([tf.ones(2), tf.zeros(1)]):
        y, _ = recipe("conv_stride2_multistep")(STEPS, 1, 1)
    np.testing.assert_array_equal(y[0, :, 0], [3, 7, 11])
    with loading([tf.constant([1.0, 10.0]), tf.zeros(2)]):
        y = recipe("deconv_stride2_multistep")(y, 1, 1)
    np.testing.assert_array_equal(y[0, :, 0], [3, 30, 7, 70, 11, 110])


@pytest.mark.parametrize("stride", [(2, 3), (1, 4)])
def test_bilinear_upsampling_is_tensorflow_1s_at_any_stride(stride):
    x = abs(normal(2, 3, 4, 1))
    with loading([tf.pad([[1.0]], [(1, 1), (1, 1)]), tf.zeros(1)]):
        y = recipe("cyclegan_upsample")(x, 1, stride, "bilinear_upsample_conv")
    expected = tf.compat.v1.image.resize_bilinear(x, np.multiply(stride, (3, 4)))
    np.testing.assert_allclose(y, expected, atol=1e-6)


def test_an_unknown_upsampling_is_refused():
    with pytest.raises(ValueError, match="'bicubic'"):
        recipe("cyclegan_upsample")(normal(1, 2, 2, 1), 1, (2, 2), "bicubic")


def test_upscale_takes_tensorflow_1s_methods_and_defaults_to_kerass():
    x, upscale = np.array([0.0, 4.0], np.float32).reshape(1, 2, 1, 1), recipe("upscale")
    bilinear = upscale(x, 2, tf.compat.v1.image.ResizeMethod.BILINEAR)
    np.testing.assert_array_equal(bilinear[0, :, 0, 0], [0, 2, 4, 4])
    np.testing.assert_array_equal(upscale(x, 3), keras.layers.UpSampling2D(3)(x))


@pytest.mark.parametrize("name", ["make_even_size", "standardize_images"])
def test_image_helpers_take_unknown_sizes(name):
    x, helper = 0.1 * normal(2, 3, 4, 3), recipe(name)
    traced = tf.function(helper, [tf.TensorSpec((None, None, None, 3))], autograph=False)
    np.testing.assert_allclose(traced(x), helper(x), atol=1e-6)


def test_deep_discriminator_takes_other_widths_and_normalizes_batches_in_training():
    x = normal(16, 6, 6, 1)
    for is_training in (True, False):
        keras.utils.set_random_seed(0)
        y = recipe("deep_discriminator")(x, True, is_training, filters=3, stride=3, output_size=4)
        normalized = np.minimum(y, np.divide(y, 0.2))  # Undoes the last activation.
        assert np.allclose(normalized.mean(0), 0, atol=1e-5) == is_training


def test_patch_discriminator_scores_a_random_patch_of_each_image():
    model, x = model_of("patch_discriminator", (32, 32, 1), 2, 3, n=3), normal(2, 32, 32, 1)
    assert [tuple(w.shape) for w in model.weights if w.ndim == 4] == [
        (3, 3, 1, 2),
        (3, 3, 2, 4),
        (3, 3, 4, 8),
    ]
    first, second = model(x), model(x)
    assert first.shape == (2, 8)
    assert abs(first[0] - first[1]).numpy().max() > 1e-3
    assert abs(first - second).numpy().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "arguments", "output_shape"),
    [
        ("separable_conv", (4, 3, 2), (6, 6, 4)),
        ("conv_block_downsample", (3, 2, "LEFT", -2), (4, 4, 20)),
        ("conv_stride2_multistep", (2, 3), (2, 2, 3)),
        ("deconv_stride2_multistep", (2, 3), (32, 32, 3)),
        ("cyclegan_upsample", (3, (2, 2), "bilinear_upsample_conv"), (16, 16, 3)),
        ("general_conv", (4, 3, 1, 0.02, "SAME", "instance", True, 0.2), (8, 8, 4)),
        ("double_discriminator", (2,), (20,)),
        ("deep_discriminator", (True, None, 2, 3, 2, 5), (5,)),
    ],
)
def test_recipes_make_models_of_any_image_size_that_save(name, arguments, output_shape, tmp_path):
    model, x = model_of(name, (None, None, 8), *arguments), normal(2, 8, 8, 8)
    model.save(tmp_path / "model.keras")
    y = keras.saving.load_model(tmp_path / "model.keras")(x)
    assert y.shape == (2, *output_shape)
    np.testing.assert_array_equal(y, model(x))
