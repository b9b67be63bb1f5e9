"""The base of the layers that have one kernel, a bias and an activation."""

from collections.abc import Sequence
from typing import Any

import keras

from layers_lib._core.arguments import boolean
from layers_lib._core.options import (
    resolved_option,
    serialized_options,
    weight_keywords,
    weight_options,
)
from layers_lib._core.shapes import Shape
from layers_lib._core.tensors import as_tensor

_WEIGHT_OPTIONS = [
    f"{weight}_{kind}"
    for kind in ("initializer", "regularizer", "constraint")
    for weight in ("kernel", "bias")
]


class Affine(keras.layers.Layer):
    """Checks and saves Keras's usual keywords. A subclass lists them in its own signature."""

    def __init__(self, activation: Any, use_bias: bool, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in _WEIGHT_OPTIONS}
        super().__init__(**kwargs)
        self.activation = resolved_option("activation", activation)
        self.use_bias = boolean("use_bias", use_bias)
        self._weight_options = weight_options(False, **given)

    def _add_weights(self, kernel_shape: Sequence[Any], output_shape: Shape) -> None:
        def add(name: str, shape: Sequence[int]) -> Any:
            options = weight_keywords(name, self._weight_options)
            return self.add_weight(name=name, shape=tuple(shape), **options)

        self.kernel = add("kernel", kernel_shape)
        self.bias = add("bias", kernel_shape[-1:]) if self.use_bias else None
        if isinstance(self.activation, keras.layers.Layer) and not self.activation.built:
            self.activation(keras.KerasTensor(output_shape))

    def _biased(self, x: Any) -> Any:
        return x if self.bias is None else x + as_tensor(self.bias)

    def get_config(self) -> dict[str, Any]:
        options = serialized_options({"activation": self.activation, **self._weight_options})
        return {**super().get_config(), "use_bias": self.use_bias, **options}
