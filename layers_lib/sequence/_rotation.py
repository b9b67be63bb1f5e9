"""Rotary positions, for the function and for attention."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._core.arguments import option, real_number
from layers_lib._core.dtypes import dtype_of, float_dtype, is_integer, wide_dtype
from layers_lib._core.shapes import can_be_equal, shape_of
from layers_lib._core.tensors import as_tensor, constant, nan_unless, passed
from layers_lib.sequence._frequencies import checked_scaling, frequencies_and_gain

_DIGIT = (
    2**11
)  # A digit of a position, times a multiple of `1 / (2 * _DIGIT)`, is exact in float32.


@dataclasses.dataclass
class Rotation:
    """The checked options of `rotary_embedding`."""

    base: float = 10000.0
    layout: str = "halves"
    fraction: float = 1.0
    scaling: Any = None

    def __post_init__(self) -> None:
        self.base = real_number("base", self.base, minimum=1.001)
        self.layout = option("layout", self.layout, ("halves", "interleaved"))
        self.fraction = real_number("fraction", self.fraction, minimum=1e-6, maximum=1)
        self.scaling = None if self.scaling is None else checked_scaling(self.scaling)

    @classmethod
    def of_mapping(cls, name: str, options: Any) -> "Rotation":
        known = [field.name for field in dataclasses.fields(cls)]
        if not (isinstance(options, Mapping) and options.keys() <= {*known}):
            raise ValueError(
                f"`{name}` must be None, or a mapping with any of {known}. `{{}}` means the "
                f"defaults. Received: {name}={options!r}"
            )
        return cls(**options)

    def width(self, depth: Any, what: str) -> int:
        """Returns how many features turn."""
        width = int(self.fraction * (depth or 0))
        if not width or width % 2:
            raise ValueError(
                f"The depth of {what} must be known, and `fraction` of it an even number above 0. "
                f"Received: a depth of {depth}, fraction={self.fraction}"
            )
        return width

    def turned(self, tensors: Sequence[Any], positions: Any) -> list[Any]:
        """Turns tensors of one rank, depth and dtype."""
        first = tensors[0]
        width, dtype = self.width(shape_of(first)[-1], "`x`"), float_dtype(first.dtype)
        if positions is None:
            positions = ops.arange(ops.shape(first)[1], dtype="int32")[None]
        frequencies, gain = frequencies_and_gain(width, self.base, self.scaling)
        positions = positions[(..., *[None] * (first.ndim - 2))]
        angles = _angles(positions, frequencies, wide_dtype(dtype))
        cos, sin = ops.cos(angles) * gain, ops.sin(angles) * gain

        def turn(x: Any) -> Any:
            x = ops.cast(x, angles.dtype)
            if self.layout == "halves":
                a, b = x[..., : width // 2], x[..., width // 2 : width]
                parts = [a * cos - b * sin, a * sin + b * cos]
            else:
                a, b = x[..., 0:width:2], x[..., 1:width:2]
                pairs = ops.stack([a * cos - b * sin, a * sin + b * cos], -1)
                parts = [ops.reshape(pairs, [*ops.shape(pairs)[:-2], width])]
            parts += [x[..., width:]] if width < x.shape[-1] else []
            return ops.cast(ops.concatenate(parts, -1), dtype)

        return [turn(x) for x in tensors]


def checked_positions(positions: Any, x: Any) -> Any:
    positions, steps = as_tensor(positions), shape_of(x)[:2]
    shape: Any = shape_of(positions) or ()
    fits = len(shape) == 2 and can_be_equal((None if shape[0] == 1 else shape[0], shape[1]), steps)
    if not (fits and is_integer(positions)):
        raise ValueError(
            f"`positions` must be integers of shape {steps}, or one row for all. "
            f"Received: positions of shape {shape} in {dtype_of(positions)}"
        )
    return ops.cast(positions, "int64" if "64" in dtype_of(positions) else "int32")


def _angles(positions: Any, frequencies: Any, dtype: str) -> Any:
    """In float32, takes the whole turns out of each digit's share before anything is rounded."""
    if dtype == "float64":
        return ops.cast(positions, dtype) * constant(frequencies, dtype)
    turns: Any = 0.0
    if "64" in dtype_of(positions):
        given, positions = positions, ops.cast(positions, "int32")
        fits = passed(ops.cast(positions, given.dtype) == given, "`positions` must fit 32 bits.")
        turns = nan_unless(fits, ops.zeros((), dtype))
    for place in range(3):
        digit = ops.cast(positions if place == 2 else positions % _DIGIT, dtype)
        positions = positions // _DIGIT
        rate = frequencies / math.tau * _DIGIT**place % 1
        coarse = np.round(rate * 2 * _DIGIT) / (2 * _DIGIT)
        exact = digit * constant(coarse, dtype)
        turns = turns + (exact - ops.round(exact)) + digit * constant(rate - coarse, dtype)
        turns = turns - ops.round(turns)
    return turns * math.tau
