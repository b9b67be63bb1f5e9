"""The grid of levels, the labels that stand for them, and their places on [-1, 1]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from layers_lib import _arguments, _tensors

# Scaling a label in float32 rounds it a few times. Relative to the largest label.
_SCALING_ERROR = 4 * float(np.finfo(np.float32).eps)
_ROUNDING_ERROR = {tf.float16: 2**-10, tf.bfloat16: 2**-7}
# The least and the most that a scaled label may be off the grid, in levels.
_MIN_SLACK, _MAX_SLACK = 1e-3, 0.1
_UNITS = 2**15


class Grid:
    """`levels` evenly spaced labels, from `low` to `high`."""

    def __init__(self, levels: int, value_range: Sequence[float] | None) -> None:
        self.levels = _arguments.whole_number("levels", levels, minimum=2, maximum=65536)
        self.value_range = None if value_range is None else _checked_range(value_range)
        self.top = self.levels - 1
        self.low, self.high = self.value_range or (0.0, float(self.top))
        self._step = (self.high - self.low) / self.top
        self._reach = max(abs(self.low), abs(self.high)) / self._step

    def levels_of(self, labels: Any) -> Any:
        """Returns each label's level as int32, or -1 if it is off the grid or out of range."""
        dtype = self._label_dtype(labels.dtype)
        position = tf.cast(labels, dtype)
        if self.value_range is not None:
            position = (position - self.low) / self._step
        level = tf.round(position)
        on_grid = tf.abs(position - level) <= self._slack(labels.dtype)
        good = on_grid & (level >= 0) & (level <= self.top)
        return tf.cast(tf.where(good, level, -1), tf.int32)

    def labels_of(self, level: Any, dtype: tf.DType) -> Any:
        """Returns the label of each level, in `dtype` unless that is too narrow."""
        label = tf.cast(level, self._label_dtype(dtype)) * self._step + self.low
        return tf.clip_by_value(label, self.low, self.high)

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

    def _label_dtype(self, dtype: tf.DType) -> tf.DType:
        fits_float32 = _SCALING_ERROR * self._reach <= _MAX_SLACK
        return _tensors.wide_dtype(dtype) if fits_float32 else tf.float64

    def _slack(self, dtype: tf.DType) -> float:
        if self.value_range is None:
            return 0.0
        error = _ROUNDING_ERROR.get(dtype, _SCALING_ERROR)
        return min(_MIN_SLACK + error * self._reach, _MAX_SLACK)


def place(level: Any, top: int, dtype: tf.DType) -> tuple[Any, Any]:
    """Returns each level's place on [-1, 1] as an exact coarse term and a fine one.

    A single float32 would misplace a 16-bit level by 1% of the smallest scale. The coarse term is
    -1 or 1 at the outermost levels alone.
    """
    scaled = (2 * level - top) * _UNITS  # Just fits int32.
    coarse = scaled // top
    fine = scaled - coarse * top
    return tf.cast(coarse, dtype) / _UNITS, tf.cast(fine, dtype) / (top * _UNITS)


def _checked_range(value_range: Any) -> tuple[float, float]:
    try:
        low, high = (_arguments.real_number("value_range", end) for end in value_range)
        if low < high:
            return low, high
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "`value_range` must be None or a finite pair `(low, high)` with `low < high`, such as "
        f"(-1, 1). Received: value_range={value_range!r}"
    )
