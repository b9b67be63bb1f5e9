"""The grid of levels, the labels that stand for them, and their places on [-1, 1]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._core.arguments import real_number, whole_number
from layers_lib._core.dtypes import dtype_of, has_64_bits, is_float, wide_dtype
from layers_lib._core.tensors import constant

# Scaling a label in float32 rounds it a few times. Relative to the largest label.
_SCALING_ERROR = 4 * float(np.finfo(np.float32).eps)
_ROUNDING_ERROR = {"float16": 2**-10, "bfloat16": 2**-7}
# The least and the most that a scaled label may be off the grid, in levels.
_MIN_SLACK, _MAX_SLACK = 1e-3, 0.1
_UNITS = 2**15


class Grid:
    """`levels` evenly spaced labels, from `low` to `high`."""

    def __init__(self, levels: int, value_range: Sequence[float] | None) -> None:
        self.levels = whole_number("levels", levels, minimum=2, maximum=65536)
        self.value_range = None if value_range is None else _checked_range(value_range)
        self.top = self.levels - 1
        self.low, self.high = self.value_range or (0.0, float(self.top))
        self._step = (self.high - self.low) / self.top
        self._reach = max(abs(self.low), abs(self.high)) / self._step
        self._fits_float32 = _SCALING_ERROR * self._reach <= _MAX_SLACK

    def levels_of(self, labels: Any) -> Any:
        """Returns each label's level as int32, or -1 if it is off the grid or out of range."""
        position = ops.cast(labels, wide_dtype(labels.dtype))
        if self.value_range is not None:
            position = self._above_low(labels) / self._step
        level = ops.round(position)
        on_grid = ops.abs(position - level) <= self._slack(dtype_of(labels))
        good = on_grid & (level >= 0) & (level <= self.top)
        return ops.cast(ops.where(good, level, -1), "int32")

    def _above_low(self, labels: Any) -> Any:
        if self._fits_float32 or has_64_bits():
            return ops.cast(labels, self._label_dtype(labels.dtype)) - self.low
        # The grid is far from 0, so subtracting a number near it is exact.
        dtype = "float32" if is_float(labels) or abs(self.low) >= 2**31 else "int32"
        near = np.array(self.low).astype(dtype).item()
        return ops.cast(ops.cast(labels, dtype) - near, "float32") - (self.low - near)

    def labels_of(self, level: Any, dtype: str) -> Any:
        """Returns the label of each level, in `dtype` unless that is too narrow."""
        label = ops.cast(level, self._label_dtype(dtype)) * self._step + self.low
        return ops.clip(label, constant(self.low, label.dtype), constant(self.high, label.dtype))

    def complaint(self) -> str:
        """Returns the start of the error message for a bad label."""
        if self.value_range is None:
            return (
                f"`y_true` must hold whole levels from 0 to {self.top}. Pass `value_range` for "
                "scaled or signed labels, and `levels` for another bit depth. Received:"
            )
        return (
            f"`y_true` must hold only the {self.levels} evenly spaced values from {self.low} to "
            f"{self.high}. Check `levels` and `value_range`, and keep labels out of 16-bit "
            "floats. Received:"
        )

    def _label_dtype(self, dtype: str) -> str:
        return wide_dtype(dtype if self._fits_float32 else "float64")

    def _slack(self, dtype: str) -> float:
        if self.value_range is None:
            return 0.0
        error = _ROUNDING_ERROR.get(dtype, _SCALING_ERROR)
        return min(_MIN_SLACK + error * self._reach, _MAX_SLACK)


def place(level: Any, top: int, dtype: str) -> tuple[Any, Any]:
    """Returns each level's place on [-1, 1] as an exact coarse term and a fine one.

    A single float32 would misplace a 16-bit level by 1% of the smallest scale. The coarse term is
    -1 or 1 at the outermost levels alone.
    """
    scaled = (2 * level - top) * _UNITS  # Just fits int32.
    coarse = scaled // top
    fine = scaled - coarse * top
    return ops.cast(coarse, dtype) / _UNITS, ops.cast(fine, dtype) / (top * _UNITS)


def _checked_range(value_range: Any) -> tuple[float, float]:
    try:
        low, high = (real_number("value_range", end) for end in value_range)
        if low < high:
            return low, high
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "`value_range` must be None or a finite pair `(low, high)` with `low < high`, such as "
        f"(-1, 1). Received: value_range={value_range!r}"
    )
