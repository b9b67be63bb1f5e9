"""Blocks that make their own dense layers are still quantized in every copy."""

import copy

import keras
import numpy as np
import pytest

import layers_lib as ll

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")


@pytest.mark.parametrize("mode", ["float8", "int8", "int4"])
def test_a_quantized_block_loads_and_clones(mode):
    x = keras.Input((3, 4))
    y = ll.Residual(ll.FeedForward(6, kernel_sizes=(1, 3)))(x)
    y = ll.research.ConvGRU(1)(y)
    model = keras.Model(x, ll.GatedResidualBlock(2, "same")([y, x]))
    model.quantize(mode)
    if mode == "float8":
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        model.fit(X, X, batch_size=1, verbose=0)
        assert model.layers[1].layer.hidden_layer.kernel_scale.numpy() != 1
    loaded = copy.deepcopy(model)
    clone = keras.models.clone_model(loaded)
    clone.set_weights(loaded.get_weights())
    for each in (loaded, clone):
        assert each.layers[1].layer.hidden_layer.quantization_mode == mode
        np.testing.assert_array_equal(each(X), model(X))
