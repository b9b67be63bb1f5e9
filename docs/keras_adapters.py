"""Keras's own layers, mapped onto this library's specs. See findings.md."""

from typing import Any

import keras

from layers_conform import Adapter
from layers_specs import choice

# Keras's layer norm passes a mask on without using it, which would fail nearly every check.
unmasked_layer_norm = Adapter(keras.layers.LayerNormalization, cases={"mask": None})

rms_norm = Adapter(
    keras.layers.RMSNormalization, arguments={"scale": None}, cases={"mask": None, "axis": -1}
)


def _attend(query: Any, key: Any, value: Any, *, bias: Any = None, scale: Any = None) -> Any:
    return keras.ops.dot_product_attention(query, key, value, bias=bias, scale=scale)


grouped_attention = Adapter(
    _attend,
    arguments=dict.fromkeys(["attention_mask", "causal", "window", "segments", "soft_cap"]),
    cases={"value_depth": lambda depth: depth},
)
attention = grouped_attention.changed(
    cases={**grouped_attention.cases, "heads": lambda key_heads: key_heads}
)


def _cross_entropy(y_true: Any, logits: Any, *, ignore_class: Any = None) -> Any:
    return keras.losses.sparse_categorical_crossentropy(y_true, logits, True, ignore_class)


cross_entropy = Adapter(
    _cross_entropy, arguments=dict.fromkeys(["label_smoothing", "convention", "subtract_entropy"])
)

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
