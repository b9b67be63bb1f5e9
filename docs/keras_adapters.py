"""Keras's own layers, mapped onto this library's specs. See conformance.md for the findings."""

from typing import Any

import keras

from layers_conform import Adapter
from layers_specs import choice

# Keras's layer norm passes a mask on without using it, which would fail nearly every check.
unmasked_layer_norm = Adapter(keras.layers.LayerNormalization, cases={"mask": None})

_NOT_OFFERED = dict.fromkeys(
    f"{part}_{kind}"
    for part in ("depthwise", "pointwise")
    for kind in ("initializer", "regularizer", "constraint")
)


def _convolution(layer: Any, rank: int, *paddings: str) -> Adapter:
    return Adapter(
        layer,
        arguments={"separable": None, **_NOT_OFFERED},
        cases={
            "rank": rank,
            "padding": choice(*paddings),
            "strides": choice(1, 2),
            "dilation_rate": lambda strides: choice(1, 2) if strides == 1 else 1,
            "activation": choice(None, "tanh"),
            "mask": None,
        },
    )


conv1d = _convolution(keras.layers.Conv1D, 1, "same", "valid", "causal")
conv2d = _convolution(keras.layers.Conv2D, 2, "same", "valid")
conv3d = _convolution(keras.layers.Conv3D, 3, "same", "valid")


def remat(fn: Any) -> Any:
    """`keras.remat` takes keyword arguments in a graph only through a closure."""
    return lambda *args, **kwargs: keras.remat(lambda *args: fn(*args, **kwargs))(*args)
