"""Wrappers around quantized layers act as the layers do alone, or refuse."""

import copy

import keras
import numpy as np
import pytest
from keras import layers

import layers_lib as ll

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


class PlainResidual(keras.layers.Wrapper):
    def call(self, x):
        return x + self.layer(x)


# Each wrapper, with options that make it the plain layer beside it.
HOLDERS = {
    "residual": (lambda layer: ll.Residual(layer, norm=None), PlainResidual),
    "recompute": (ll.Recompute, None),
    "stack": (lambda layer: ll.RecomputeStack([layer]), None),
}
REWRITERS = {
    "weight_norm": (lambda layer: ll.WeightNorm(layer, data_init=False), None),
    "drop_connect": (lambda layer: ll.DropConnect(layer, 1e-9, seed=0), None),
    "targeted": (lambda layer: ll.research.TargetedDropout(layer, 1e-9, seed=0), None),
}


def quantized(wrap, mode, wrapped_first):
    dense = layers.Dense(4, "tanh", kernel_initializer=keras.initializers.GlorotNormal(0))
    if not wrapped_first:
        dense.build(X.shape)
        dense.quantize(mode)
    model = keras.Sequential([keras.Input((4,)), wrap(dense) if wrap else dense])
    if wrapped_first:
        model.quantize(mode)
    assert dense.quantization_mode == mode
    return model, dense


@pytest.mark.parametrize(
    ("kind", "mode", "wrapped_first"),
    [(kind, "float8", first) for kind in HOLDERS | REWRITERS for first in (True, False)]
    + [("recompute", "int8", False), ("residual", "int4", True)],
)
def test_values_and_files(kind, mode, wrapped_first):
    ours, plain = (quantized(w, mode, wrapped_first)[0] for w in (HOLDERS | REWRITERS)[kind])
    for model in (ours, copy.deepcopy(ours)):
        np.testing.assert_allclose(model(X), plain(X), atol=1e-6)


@pytest.mark.parametrize("kind", ["residual", "weight_norm"])
def test_training_updates_the_scales_of_float8(kind):
    found = []
    for wrap in (HOLDERS | REWRITERS)[kind]:
        model, dense = quantized(wrap, "float8", wrapped_first=False)
        model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
        model.fit(X, X, batch_size=4, shuffle=False, verbose=0)
        assert dense.kernel_scale.numpy() != 1
        found.append(dense.get_weights())
    for ours, plain in zip(*found, strict=True):
        np.testing.assert_allclose(ours, plain, 1e-5)


def test_weight_norm_initializes_and_folds_in_float8():
    model, _ = quantized(ll.WeightNorm, "float8", wrapped_first=True)
    model(X, training=True)
    folded = model.layers[0].fold()
    assert folded.quantization_mode == "float8"
    np.testing.assert_allclose((X @ folded.kernel.numpy()).std(0), 1, 1e-5)
    np.testing.assert_array_equal(folded(X), model(X))


def test_integer_kernels_are_neither_rewritten_nor_saved(tmp_path):
    model, dense = quantized(ll.WeightNorm, "int4", wrapped_first=True)
    for action in (
        lambda: model(X),
        lambda: model.save(tmp_path / "model.keras"),
        lambda: ll.DropConnect(dense, 0.5)(X),
    ):
        with pytest.raises(ValueError, match=r"Call `fold\(\)` first"):
            action()
