"""What the `decoding` check cannot say: strides, cost, wrappers and users' own layers."""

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
