"""Where each kind of layer keeps its kernels, and how they are laid out."""

import dataclasses
from typing import Any

import keras
from keras import layers, ops

from layers_lib._core.shapes import is_among
from layers_lib._core.tensors import as_tensor

_PLAIN = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
CONVOLUTIONAL_RNNS = (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
_RECURRENT = (layers.SimpleRNN, layers.GRU, layers.LSTM, *CONVOLUTIONAL_RNNS)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One kernel of a built layer.

    Attributes:
        name: Its attribute's name, such as `recurrent_kernel`.
        owner: The layer or cell that has that attribute.
        unit_axes: The adjacent axes that count its outputs. The others are summed over.
        prefix: What tells the two directions of a bidirectional layer apart.
    """

    name: str
    owner: Any
    unit_axes: tuple[int, ...] = (-1,)
    prefix: str = ""

    @property
    def variable(self) -> Any:
        return getattr(self.owner, self.name)

    @property
    def meets_bias(self) -> bool:
        """Whether its product with the inputs is what the owner's bias is added to."""
        return self.name in ("kernel", "pointwise_kernel")

    @property
    def unit_shape(self) -> list[int]:
        """The shape in which a number for each unit broadcasts against it."""
        shape = self.variable.shape
        return [
            size if is_among(i - len(shape), self.unit_axes) else 1 for i, size in enumerate(shape)
        ]

    @property
    def used(self) -> Any:
        """Which entries the layer uses, as an array, or `True` for all."""
        return getattr(self.owner, "_used_entries", True)

    def value(self) -> Any:
        """Returns the entries that the layer uses, and zeros for the others."""
        value = as_tensor(self.variable)
        return value if self.used is True else ops.where(self.used, value, 0)


def directions_of(layer: Any) -> dict[str, Any]:
    """Returns the two halves of a bidirectional layer by prefix, or any other layer alone."""
    if isinstance(layer, layers.Bidirectional):
        return {"forward_": layer.forward_layer, "backward_": layer.backward_layer}
    return {"": layer}


def check_known(layer: Any) -> None:
    kinds = (*_PLAIN, *_TRANSPOSED, *_DEPTHWISE, *_SEPARABLE, *_RECURRENT)
    for part in directions_of(layer).values():
        if not (isinstance(part, kinds) or getattr(part, "_has_plain_kernels", False)):
            raise TypeError(
                "`layer` must be a Keras dense, convolutional, transposed, depthwise, separable, "
                "recurrent or bidirectional layer, or a `Conv`, `MaskedConv` or `SRU`. Wrap a "
                f"recurrent layer and not its cell, and each layer of a block. Received: {layer!r}"
            )


def kernels_of(layer: Any) -> list[Kernel]:
    kernels = [
        dataclasses.replace(kernel, prefix=prefix)
        for prefix, part in directions_of(layer).items()
        for kernel in _kernels_of_one(part)
    ]
    for kernel in kernels:
        variable = kernel.variable
        if not isinstance(variable, keras.Variable) or "float" not in variable.dtype:
            raise ValueError(
                "`layer` must hold its kernels as plain floats. Call `fold()` first, and quantize "
                f"or enable LoRA on the result. Received: {layer!r}"
            )
    return kernels


def _kernels_of_one(layer: Any) -> list[Kernel]:
    if isinstance(layer, _RECURRENT):
        return [Kernel("kernel", layer.cell), Kernel("recurrent_kernel", layer.cell)]
    if hasattr(layer, "pointwise_kernel"):
        return [Kernel("depthwise_kernel", layer, (-2, -1)), Kernel("pointwise_kernel", layer)]
    if isinstance(layer, _DEPTHWISE):
        return [Kernel("kernel", layer, (-2, -1))]
    return [Kernel("kernel", layer, (-2,) if isinstance(layer, _TRANSPOSED) else (-1,))]
