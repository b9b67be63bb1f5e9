"""The dense and convolutional parts of the blocks' references."""

import dataclasses
from typing import Any

import numpy as np

from layers_specs import Array, Layer, Shape, Weight, Weights, choice

PART_KEYWORDS = {
    "kernel_initializer": choice("glorot_uniform", "ones"),
    "kernel_regularizer": choice(None, "l2"),
    "seed": choice(None, 7, 0.0),
}


def part_keywords(block: Any) -> dict[str, Any]:
    return {name: getattr(block, name) for name in ("kernel_initializer", "kernel_regularizer")}


class Dense(Layer):
    """Keras's dense layer."""

    units: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    kernel_initializer: Any = "glorot_uniform"
    kernel_regularizer: Any = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        shape = (input_shape[-1], self.units)
        kernel = Weight(
            "kernel", shape, self.kernel_initializer, regularizer=self.kernel_regularizer
        )
        return [kernel, Weight("bias", shape[1:], "zeros")] if self.use_bias else [kernel]

    def call(self, inputs: Array, weights: Weights) -> Array:
        return np.asarray(inputs @ weights["kernel"] + weights.get("bias", 0))


def weights_of(name: str, part: Layer, input_shape: Shape) -> list[Weight]:
    return [weight.under(name) for weight in part.weights(input_shape)]
