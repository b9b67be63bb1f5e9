"""Tensors to and from NumPy, and in other layouts in memory."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from layers_specs import Array


def from_numpy(array: Array) -> Any:
    array = np.asarray(array)
    if array.dtype.name == "bfloat16":  # PyTorch does not know NumPy's.
        return from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def to_numpy(tensor: Any) -> Array:
    if not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    tensor = tensor.detach().to_dense().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.float().numpy().astype(ml_dtypes.bfloat16))
    return np.array(tensor.numpy())


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def reversed_axes(x: Any) -> Any:
    order = [*range(x.ndim)][::-1]
    return x.permute(order).contiguous().permute(order)


def swapped_rows(x: Any) -> Any:
    return x.transpose(-3, -2).contiguous().transpose(-3, -2) if x.ndim > 2 else x


def every_other(x: Any) -> Any:
    return torch.stack([x, x.flip(-1)], -1)[..., 0] if x.ndim else x


def second_half(x: Any) -> Any:
    return torch.cat([x.flip(-1), x], -1)[..., x.shape[-1] :] if x.ndim else x


def expanded(x: Any) -> Any:
    """Gives a stride of 0 to each axis along which the values are equal."""
    first = x
    for axis, size in enumerate(x.shape):
        if size and (first == first.narrow(axis, 0, 1)).all():
            first = first.narrow(axis, 0, 1)
    return first.clone().expand(x.shape)


# Each returns the same values with other strides, as the op in its words would.
LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "transposed": reversed_axes,
    "transposed like attention's heads": swapped_rows,
    "sliced with a step": every_other,
    "cut from longer rows": second_half,
}
