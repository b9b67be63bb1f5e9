"""Dtypes, as Keras's names for them."""

from typing import Any

import keras

from layers_lib._backends import backend


def dtype_of(x: Any) -> str:
    return str(keras.backend.standardize_dtype(x.dtype))


def is_float(x: Any) -> bool:
    """Whether the tensor `x` holds floats."""
    return "float" in str(x.dtype)


def is_integer(x: Any) -> bool:
    return "int" in str(x.dtype)


def float_dtype(dtype: Any) -> str:
    """Returns `dtype` if it is floating point, and Keras's default float otherwise."""
    name = str(keras.backend.standardize_dtype(dtype))
    if name.startswith(("complex", "string")):
        raise ValueError(f"Expected a tensor of real numbers. Received one of dtype {name}")
    return name if "float" in name else str(keras.config.floatx())


def has_64_bits() -> bool:
    """On JAX and PyTorch, Keras's ops round to 32 bits unless they are told otherwise."""
    return backend.name == "tensorflow" or getattr(keras.config, "x64_mode", str)() not in (
        "off",
        "",
    )


def wide_dtype(*dtypes: Any) -> str:
    """Returns the dtype for statistics: float64 if any of `dtypes` is, and float32 otherwise."""
    if not any("float64" in str(dtype) for dtype in dtypes):
        return "float32"
    if not has_64_bits():
        raise ValueError(
            f"On {backend.name}, Keras would compute this in 32 bits. First call "
            "`keras.config.set_x64_mode('explicit_x64')`, which needs Keras 3.16, or use float32. "
            "Received: dtype float64"
        )
    return "float64"


def widest_integer() -> str:
    return "int64" if has_64_bits() else "int32"
