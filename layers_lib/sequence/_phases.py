"""The angles `position / timescale`, without the rounding that grows with the position.

A whole position is cut into digits. How far one unit of each digit turns is worked out beforehand
in float64, less its whole turns, and is split so that the large part of every product is exact in
float32. So the graph needs no float64, which accelerators and LiteRT lack.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._core.dtypes import dtype_of, has_64_bits, is_float, wide_dtype, widest_integer
from layers_lib._core.tensors import constant

_DIGIT_BITS = 11
# A digit times a multiple of this, up to 1/2, has 22 bits. Float32 holds that and 2 more.
_COARSE_STEP = 2.0**-12


def angles(
    wholes: Sequence[Any], fraction: Any, timescales: np.ndarray[Any, Any], dtype: str
) -> Any:
    """Returns `(sum(wholes) + fraction)[..., None] / timescales`, give or take whole turns.

    Args:
        wholes: Tensors of whole numbers, as `split` gives them.
        fraction: A small float tensor of `dtype`, or `None` for 0.
        timescales: A float64 vector.
        dtype: Float32 or float64.
    """
    if dtype == "float64":
        result = sum(ops.cast(whole, dtype)[..., None] for whole in wholes) / constant(
            timescales, dtype
        )
    else:
        result = 2 * math.pi * sum(_turns(each, 1 / (2 * math.pi * timescales)) for each in wholes)
    if fraction is None:
        return result
    return result + ops.expand_dims(fraction, -1) / constant(timescales, dtype)


def split(positions: Any, dtype: str) -> tuple[Any, Any]:
    """Returns the `whole` and `fraction` of positions. The second carries their gradient."""
    if not is_float(positions):
        return ops.cast(
            positions, "int32" if dtype_of(positions) == "int32" else widest_integer()
        ), None
    positions = ops.cast(positions, wide_dtype(positions.dtype, dtype))
    # Where there is no int64, a float holds the whole part, which may not fit an int32.
    whole = (
        ops.cast(positions, "int64") if has_64_bits() else ops.floor(ops.stop_gradient(positions))
    )
    return whole, ops.cast(positions - ops.cast(whole, positions.dtype), dtype)


def _turns(whole: Any, frequencies: np.ndarray[Any, Any]) -> Any:
    bits = 32 if dtype_of(whole) == "int32" else 64
    turns = corrections = ops.zeros((), "float32")
    for place in range(0, bits, _DIGIT_BITS):
        is_top = place + _DIGIT_BITS >= bits
        part = whole if is_top else _low_digits(whole, 2 ** (place + _DIGIT_BITS))
        whole = whole - part
        digit = ops.expand_dims(ops.cast(part, "float32") * 2.0**-place, -1)
        unit = frequencies * 2.0**place
        unit -= np.round(unit)
        coarse = np.round(unit / _COARSE_STEP) * _COARSE_STEP
        turns = turns + digit * constant(coarse, "float32")
        turns = turns - ops.round(turns)
        corrections = corrections + digit * constant(unit - coarse, "float32")
    turns = turns + corrections
    return turns - ops.round(turns)


def _low_digits(whole: Any, unit: int) -> Any:
    if is_float(whole):
        return whole - ops.floor(whole / float(unit)) * float(unit)
    return whole % constant(unit, whole.dtype)
