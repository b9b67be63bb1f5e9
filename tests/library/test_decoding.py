"""What the `decoding` check cannot say: strides, cost, wrappers and users' own layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def decoded(layer, x, size=1):
    state, outputs = layer.initial_state(len(x)), []
    for start in range(0, x.shape[1], size):
        y, state = layer.step(x[:, start : start + size], state)
        outputs.append(y)
    return tf.concat(outputs, axis=1)


def test_a_dilated_convolution_fed_one_step_at_a_time():
    conv = ll.Conv(1, 2, padding="causal", dilation_rate=2, kernel_initializer="ones")
    conv.build((None, None, 1))
    y = decoded(conv, np.arange(1.0, 7.0).reshape(1, 6, 1))
    np.testing.assert_array_equal(y[0, :, 0], [1, 2, 4, 6, 8, 10])


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
@pytest.mark.parametrize("size", [2, 4])
def test_strided_rows_of_an_image(size, dtype):
    block = ll.ConvBlock(
        4,
        kernel_sizes=[3, 2],
        strides=2,
        padding=("causal", "same"),
        dilation_rates=[3, 1],
        dtype=dtype,
    )
    x = normal(2, 12, 5, 3)
    expected = block(x)
    y = decoded(block, x, size)
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(y, expected, atol=1e-4 if dtype == "float32" else 3e-2)


def causal(filters=3, **options):
    return ll.Conv(filters, 3, padding="causal", **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ll.Recompute(causal()),
        lambda: ll.Recompute(ll.ConvBlock(3, kernel_sizes=[2, 3], padding="causal")),
        lambda: ll.RecomputeStack(
            [causal(5), ll.Recompute(causal(dilation_rate=2)), ll.Conv(2, 1)]
        ),
    ],
)
def test_wrappers_decode_built_or_not_and_with_a_mask(make):
    layer, x = make(), normal(2, 6, 2)
    mask = np.arange(6) >= np.array([[0], [2]])  # Prompts are padded on the left.
    first, state = layer.step(x[:, :3], layer.initial_state(2, step_shape=[2]), mask=mask[:, :3])
    rest, _ = layer.step(x[:, 3:], state)
    np.testing.assert_allclose(tf.concat([first, rest], 1), layer(x, mask=mask), atol=1e-5)
    np.testing.assert_allclose(decoded(layer, x), layer(x), atol=1e-5)


def test_a_step_convolves_only_its_own_taps_however_wide_the_dilation():
    conv = causal(dilation_rate=512)
    state = conv.initial_state(1, step_shape=[2])
    graph = tf.function(conv.step).get_concrete_function(tf.zeros((1, 1, 2)), state).graph
    (op,) = (op for op in graph.get_operations() if op.type == "Conv2D")
    assert op.inputs[0].shape == (1, 1, 3, 2)


def test_gradients_flow_through_the_state():
    block, x = ll.ConvBlock(3, kernel_sizes=[2, 3], padding="causal"), tf.constant(normal(2, 5, 2))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        losses = [tf.reduce_sum(y**3) for y in (block(x), decoded(block, x))]
    full, stepped = (tape.gradient(loss, [x, *block.weights]) for loss in losses)
    for found, expected in zip(stepped, full, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_a_loaded_model_decodes_at_its_own_width_and_at_another(tmp_path):
    conv = ll.Conv(2, 3, padding=("causal", "same"))
    keras.Sequential([keras.Input((None, 4, 2)), conv]).save(tmp_path / "model.keras")
    (loaded,) = keras.models.load_model(tmp_path / "model.keras").layers
    x, wider = normal(2, 5, 4, 2), normal(2, 5, 7, 2)
    np.testing.assert_allclose(decoded(loaded, x), conv(x), atol=1e-5)
    y, _ = loaded.step(wider, loaded.initial_state(2, step_shape=wider.shape[2:]))
    np.testing.assert_allclose(y, conv(wider), atol=1e-5)


def test_a_float32_layer_steps_in_float32_inside_a_16_bit_one():
    conv, x = causal(dtype="float32"), normal(2, 4, 2)
    expected = conv(x)

    class Sampler(keras.Layer):
        def call(self, _):
            return decoded(conv, x)

    np.testing.assert_allclose(Sampler(dtype="mixed_bfloat16")(x), expected, atol=1e-5)


class RunningCentering(keras.Layer):
    """Causal, so a block takes it, but it needs a state of its own."""

    def call(self, x):
        return x - keras.ops.cumsum(x, axis=1)


def test_a_norm_that_remembers_earlier_steps_is_refused():
    block = ll.ConvBlock(2, kernel_sizes=[2], padding="causal", norm=RunningCentering())
    block(normal(1, 4, 2))
    with pytest.raises(ValueError, match="`norm` to treat each step alone"):
        block.initial_state(1)
