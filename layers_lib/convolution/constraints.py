"""The zero-mean constraint."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._core.arguments import whole_number
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.shapes import shape_of
from layers_lib._core.tensors import as_tensor, constant
from layers_lib._core.windows import is_sequence


@keras.saving.register_keras_serializable(package="layers_lib")
class ZeroMean(keras.constraints.Constraint):
    """A Keras constraint that subtracts a kernel's mean.

    By default each pair of an input and an output channel has its own mean, over the taps. That
    suits every convolution, whichever way round it keeps its last two axes. In a `MaskedConv`, only
    the visible taps count. Away from the borders the layer then ignores a constant image, unless it
    is transposed with strides, where each output meets only some of the taps.

    Like any constraint, it is applied after each update, and not to the initial kernel.

    Args:
        axis: The axis or axes to average over. `None` means all but the last two.

    Raises:
        ValueError: If `axis` holds anything but distinct axes of the kernel, or none.
        ValueError: If `axis` leaves each mean a single entry, as in a pointwise kernel, which would
            become all zeros.

    Examples:
        >>> kernel = np.array([[[1.0, 10.0]], [[3.0, 30.0]]])
        >>> ZeroMean()(kernel)
        [[[-1.000, -10.000]], [[1.000, 10.000]]]
        >>> ZeroMean(axis=(0, -1))(kernel)
        [[[-10.000, -1.000]], [[-8.000, 19.000]]]

    References:
        Yong, Huang, Hua and Zhang, 2020, "Gradient Centralization", arXiv:2004.01461.
    """

    def __init__(self, axis: int | Sequence[int] | None = None) -> None:
        self.axis = None
        if axis is not None:
            listed: Any = axis if is_sequence(axis) else [axis]
            self.axis = tuple(whole_number("axis", each) for each in listed)
            if not self.axis:
                raise ValueError(f"`axis` must name an axis, or be None. Received: axis={axis!r}")

    def __call__(self, kernel: Any) -> Any:
        return self._centered(kernel, used=True)

    def _centered(self, kernel: Any, used: Any) -> Any:
        kernel = as_tensor(kernel)
        rank = kernel.ndim
        axes = self.axis or range(rank - 2)
        received = f"Received: axis={self.axis}, and a kernel of shape {shape_of(kernel)}"
        if len({axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
            raise ValueError(f"`axis` must hold distinct axes of the kernel. {received}")
        counts = np.broadcast_to(used, shape_of(kernel)).sum(tuple(axes), keepdims=True)
        if counts.max() < 2:
            raise ValueError(
                "`axis` must span several entries, or the kernel would become all zeros. Name the "
                "axis of the input channels, or in a separable layer use `depthwise_constraint`. "
                f"{received}"
            )
        wide = ops.cast(kernel, wide_dtype(kernel.dtype))
        total = ops.sum(ops.where(used, wide, 0), list(axes), keepdims=True)
        centered = wide - total / constant(np.maximum(counts, 1), wide.dtype)
        return ops.cast(centered, float_dtype(kernel.dtype))

    def get_config(self) -> dict[str, Any]:
        return {"axis": self.axis}
