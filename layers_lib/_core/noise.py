"""The coin flips of the layers that drop things, and their arguments."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._core.arguments import real_number, whole_number
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.seeds import uniform
from layers_lib._core.shapes import shape_of, sizes_of
from layers_lib._core.tensors import as_tensor


def checked_rate(rate: Any, *, rescaled: bool) -> float:
    """Returns `rate` as a probability, by whose complement one can divide if `rescaled`."""
    checked = real_number("rate", rate, minimum=0, maximum=1)
    if rescaled and checked == 1:
        raise ValueError(
            f"`rate` must be below 1, since what is kept is divided by `1 - rate`. It is the "
            f"probability of dropping, so 0 keeps everything. Received: rate={rate!r}"
        )
    return checked


def checked_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    return whole_number("seed", seed, minimum=-(2**63), maximum=2**63 - 1)


def checked_axes(shared_axes: Any) -> tuple[int, ...]:
    listed = isinstance(shared_axes, list | tuple | range) or np.ndim(shared_axes) == 1
    axes = shared_axes if listed else [shared_axes]
    return tuple(whole_number("shared_axes", axis) for axis in axes)


def require_axes(shared_axes: Sequence[int], shape: Sequence[int | None]) -> None:
    if not all(-len(shape) <= axis < len(shape) for axis in shared_axes):
        raise ValueError(
            f"`shared_axes` must be axes of the inputs, from {-len(shape)} to {len(shape) - 1}. "
            f"Received: shared_axes={tuple(shared_axes)} and inputs of shape {tuple(shape)}"
        )


def shared_shape(x: Any, shared_axes: Sequence[int]) -> Any:
    """Returns the shape of `x`, with size 1 on `shared_axes`."""
    shape = sizes_of(x)
    if not shared_axes:
        return shape
    require_axes(shared_axes, shape_of(x))
    shared = {axis % x.ndim for axis in shared_axes}
    return [1 if axis in shared else shape[axis] for axis in range(x.ndim)]


def coins(shape: Any, probability: Any, generator: keras.random.SeedGenerator) -> Any:
    """Returns booleans that are each true with `probability`."""
    # In float32 whatever the policy: a bfloat16 uniform has only 128 values.
    return uniform(shape, generator) < as_tensor(probability, "float32")


def rescaled(x: Any, rate: float) -> Any:
    """Returns `x / (1 - rate)`. A factor rounded to 16 bits would bias every element alike."""
    return ops.cast(ops.cast(x, wide_dtype(x.dtype)) * (1 / (1 - rate)), x.dtype)


def without(x: Any, dropped: Any) -> Any:
    """Returns `x` with zeros where `dropped`, even in place of infinities."""
    return ops.where(dropped, ops.zeros((), x.dtype), x)
