"""Reading values in Python, and checks of data."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch

from layers_lib._backends.private_keras.lookup import Module

SHAPE_ERRORS = (ValueError, RuntimeError)

_functorch = Module("torch._C._functorch")


def alias(tensor: Any) -> Any:
    return tensor.view_as(tensor)


def cast(plain: Callable[..., Any], x: Any, dtype: Any) -> Any:
    return x if str(x.dtype) == f"torch.{dtype}" else plain(x, dtype)


def reshaped(x: Any, shape: Sequence[Any]) -> Any:
    return x.reshape(shape)


def with_entries(x: Any, rows: Any, columns: Any, values: Any) -> Any:
    """Keras assigns into a copy, which `vmap` refuses if only `values` is mapped."""
    return x.index_put((rows.long(), columns.long()), values)


def is_variable(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether the running code is traced by `torch.compile`, or runs under `torch.func`."""
    return torch.compiler.is_compiling() or _functorch.peek_interpreter_stack() is not None


def is_batched(cotangent: Any) -> bool:
    """Whether it stands for many, as in a Jacobian that is vectorized."""
    return is_transformed() or bool(_functorch.is_legacy_batchedtensor(cotangent))


@torch.compiler.disable  # Inductor drops the copy, and the backward pass sees the new count.
def advance(plain: Callable[[Any], Any], counter: Any) -> Any:
    return plain(counter)


def known_value(x: Any) -> Any:
    """Returns `x` as a NumPy array, or `None` where it has no one value."""
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    return None if x.is_meta or is_transformed() else keras.ops.convert_to_numpy(x)


def passed(fine: Any, message: str, details: Callable[[], Sequence[Any]]) -> Any:
    """Raises `ValueError`."""
    known = known_value(fine.all())
    if known is not None and not known:
        raise ValueError(" ".join([message, *(str(known_value(each)) for each in details())]))
    return fine
