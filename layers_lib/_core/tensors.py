"""Conversions of what users pass, and the few operations that `keras.ops` lacks."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._backends import backend, specialized
from layers_lib._core import ragged
from layers_lib._core.dtypes import dtype_of, float_dtype, has_64_bits
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import Shape, can_be_equal, shape_of


def as_tensor(value: Any, dtype: Any = None) -> Any:
    """Returns a tensor, variable, array or list as a dense tensor, cast to `dtype` if given."""
    if isinstance(value, keras.Variable):
        value = value.value
    if is_ragged(value):
        ragged.refuse(value, "An input")
    # The hint keeps Python floats from passing through float32 on their way to float64.
    hint = None
    if isinstance(value, list | tuple | float):
        leaves = keras.tree.flatten(value)
        is_whole = leaves and all(isinstance(each, int) for each in leaves)
        hint = dtype or (None if is_whole else keras.config.floatx())
    tensor = converted(value, hint, dtype)
    return tensor if dtype is None else cast(tensor, dtype)


@specialized("tensors")
def cast(x: Any, dtype: Any) -> Any:
    """`ops.cast`. An eager backend spares it Keras's checks, which cost more than a small op."""
    return ops.cast(x, dtype)


@specialized("tensors")
def reshaped(x: Any, shape: Sequence[Any]) -> Any:
    """`ops.reshape`, likewise."""
    return ops.reshape(x, shape)


@specialized("tensors")
def converted(value: Any, hint: Any, wanted: Any) -> Any:
    """Returns `value` as a tensor, in 32 bits if Keras has no more. A cast to `wanted` follows."""
    if not ops.is_tensor(value) and not any(map(ops.is_tensor, keras.tree.flatten(value))):
        value = np.asarray(value)
        if value.dtype.kind in "OSU":
            raise ValueError(f"A tensor such as `x` must hold numbers. Received: {value!r:.200}")
    if isinstance(value, list | tuple):
        return ops.convert_to_tensor(value)
    name = dtype_of(value)
    if wanted is not None and "int" not in str(wanted):
        return ops.convert_to_tensor(value, wanted)
    if name == "float64" and (hint or not has_64_bits()):
        return ops.convert_to_tensor(value, float_dtype(hint or "float32"))
    if name in ("int64", "uint64") and not has_64_bits():
        return _in_32_bits(value)
    return ops.convert_to_tensor(value, name)


def _in_32_bits(integers: Any) -> Any:
    """Keras would wrap a large label or position around, into a plausible one."""
    message = (
        "Keras holds integers in 32 bits on this backend, and these do not fit. First call "
        "`keras.config.set_x64_mode('explicit_x64')`."
    )
    fits = (integers >= -(2**31)) & (integers < 2**31)
    return ops.where(passed(fits, message), ops.convert_to_tensor(integers, "int32"), -(2**31))


def constant(value: Any, dtype: Any) -> Any:
    """Returns a number or a NumPy array as a tensor, rounded only once."""
    return ops.convert_to_tensor(value, keras.backend.standardize_dtype(dtype))


def passed(fine: Any, message: str, details: Callable[[], Sequence[Any]] = tuple) -> Any:
    """Returns the booleans `fine`, or raises `message` and `details()` if any is false.

    A compiled program cannot raise, so the caller must use the result to spoil its own.
    """
    return backend.tensors.passed(fine, message, details)


@specialized("tensors")
def advance(counter: Any) -> Any:
    """Adds 1 to a variable, and returns what it held before."""
    before = ops.copy(counter)  # On PyTorch, the assignment would change it.
    counter.assign(before + 1)
    return before


def nan_unless(fine: Any, x: Any) -> Any:
    return ops.where(fine, x, constant(math.nan, x.dtype))


@specialized("tensors")
def with_entries(x: Any, rows: Any, columns: Any, values: Any) -> Any:
    """Returns `x` with `values` in place of `x[rows, columns]`."""
    return ops.scatter_update(x, ops.stack([rows, columns], 1), values)


@specialized("tensors")
def exact_sum(terms: Sequence[Any]) -> Any:
    """Adds tensors of one shape. Unlike `+`, it never broadcasts sizes known only at run time."""
    return functools.reduce(operator.add, terms)


@specialized("tensors")
def product(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Multiplies two matrices or stacks of them, with no copy for a transpose."""
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


@specialized("tensors")
def largest(x: Any, axes: Any = None, keepdims: bool = False) -> Any:
    """The maximum of floats, or -inf of none. Keras's refuses even an empty batch."""
    if 0 in shape_of(x):
        return ops.sum(x, axes, keepdims) - math.inf
    return ops.max(x, axes, keepdims)


@specialized("tensors")
def smallest(x: Any, axes: Any = None, keepdims: bool = False) -> Any:
    return -largest(-x, axes, keepdims)


def leading(name: str, values: Any, positions: Shape) -> Any:
    """Gives `values`, which describe the leading axes of `positions`, the rank of `positions`."""
    shape = shape_of(values)
    if shape is not None and len(shape) == len(positions) + 1 and shape[-1] == 1:
        values, shape = values[..., 0], shape[:-1]
    if shape is None or not _broadcasts(shape, positions[: len(shape)]):
        raise ValueError(
            f"`{name}` must match the leading axes of the positions, {tuple(positions)}: one entry "
            f"for each example, say, or for each position. Received: {name} of shape {shape}"
        )
    for _ in range(len(positions) - len(shape)):
        values = ops.expand_dims(values, -1)
    return values


def broadcast_like(name: str, values: Any, like: Any) -> Any:
    """Broadcasts `values` to the shape of `like`, never the reverse. A scalar stays a scalar."""
    shape = shape_of(values)
    if shape == ():
        return values
    if shape is None or not _broadcasts(shape, shape_of(like)[-len(shape) :]):
        raise ValueError(
            f"`{name}` must broadcast to the shape {shape_of(like)}. "
            f"Received: {name} of shape {shape}"
        )
    return ops.broadcast_to(values, ops.shape(like))


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return can_be_equal([None if size == 1 else size for size in shape], target)
