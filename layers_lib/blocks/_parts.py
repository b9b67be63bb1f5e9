"""The base of the blocks that make their own dense and convolutional parts."""

from collections.abc import Sequence
from typing import Any, Self

import keras

from layers_lib._backends.private_keras.files import sublayers
from layers_lib._core.options import serialized_options, weight_keywords, weight_options
from layers_lib._core.shapes import Shape
from layers_lib._core.windows import checked_padding
from layers_lib.convolution.conv import Conv
from layers_lib.regularization.dropout import Dropout


class Block(keras.layers.Layer):
    """Has one dropout, and gives its parts its own kernel options, policy and trainability.

    The parts are channels last, whatever the block's layout.
    """

    def __init__(
        self,
        rate: float,
        seed: int | None,
        kernel_initializer: Any,
        kernel_regularizer: Any,
        axes: int | Sequence[int] = (),
        /,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dropout = Dropout(
            rate, shared_axes=axes, seed=seed, name="dropout", dtype=self.dtype_policy
        )
        self._kernel_options = weight_options(
            False, kernel_initializer=kernel_initializer, kernel_regularizer=kernel_regularizer
        )
        self._built_shape: Shape | None = None
        self._stored_parts: dict[str, Any] = {}
        self.supports_masking = True

    def _part(self, kind: Any, name: str, input_shape: Shape, *args: Any, **kwargs: Any) -> Any:
        options = weight_keywords("kernel", {**self._kernel_options, "kernel_constraint": None})
        kwargs |= {f"kernel_{option}": value for option, value in options.items()}
        stored = keras.saving.deserialize_keras_object(self._stored_parts.get(name, {}))
        kwargs |= {"dtype": self.dtype_policy, **stored}
        part = kind(*args, name=name, trainable=self.trainable, **kwargs)
        part.build(input_shape)
        return part

    def _dense(self, name: str, input_shape: Shape, *args: Any, **kwargs: Any) -> Any:
        return self._part(keras.layers.Dense, name, input_shape, *args, **kwargs)

    def _conv(self, name: str, input_shape: Shape, *args: Any, **kwargs: Any) -> Any:
        return self._part(Conv, name, input_shape, *args, data_format="channels_last", **kwargs)

    def get_config(self) -> dict[str, Any]:
        dropout = {"rate": self.dropout.rate, "seed": self.dropout.seed}
        config = super().get_config() | dropout | serialized_options(self._kernel_options)
        quantized = self._quantized_parts()
        return config | {"quantized_parts": quantized} if quantized else config

    def _quantized_parts(self) -> dict[str, Any]:
        """`model.quantize` changes the parts' policies, and not the block's."""
        return dict(self._stored_parts) | {
            part.name: {key: part.get_config()[key] for key in ("dtype", "quantization_config")}
            for part in sublayers(self)
            if isinstance(part, keras.layers.Dense) and part.quantization_mode
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        stored = config.pop("quantized_parts", {})
        block: Self = super().from_config(config)
        block._stored_parts = stored
        return block


def size_keeping_padding(padding: Any) -> Any:
    checked = checked_padding(padding)
    if "valid" in checked:
        raise ValueError(
            "`padding` must be 'same' or 'causal': the outputs keep the size of the inputs. "
            f"Received: padding={padding!r}"
        )
    return checked
