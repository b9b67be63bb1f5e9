"""The angles `position / timescale`, without the rounding that grows with the position.

A whole position is cut into digits. How far one unit of each digit turns is worked out beforehand
in float64, less its whole turns, and is split so that the large part of every product is exact in
float32. So the graph needs no float64, which accelerators and LiteRT lack.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

_DIGIT_BITS = 11
# A digit times a multiple of this, up to 1/2, has 22 bits. Float32 holds that and 2 more.
_COARSE_STEP = 2.0**-12


def angles(whole: Any, fraction: Any, timescales: np.ndarray[Any, Any], dtype: tf.DType) -> Any:
    """Returns `(whole + fraction)[..., None] / timescales`, give or take whole turns.

    Args:
        whole: An int32 or int64 tensor.
        fraction: A small float tensor of `dtype`, or `None` for 0.
        timescales: A float64 vector.
        dtype: Float32 or float64.
    """
    if dtype == tf.float64:
        result = tf.cast(whole, dtype)[..., None] / timescales
    else:
        result = 2 * math.pi * _turns(whole, 1 / (2 * math.pi * timescales))
    return result if fraction is None else result + tf.expand_dims(fraction, -1) / timescales


def split(positions: Any, dtype: tf.DType) -> tuple[Any, Any]:
    """Returns the `whole` and `fraction` of positions. The second carries their gradient."""
    if not positions.dtype.is_floating:
        return tf.cast(positions, tf.int32 if positions.dtype == tf.int32 else tf.int64), None
    positions = tf.cast(positions, tf.float64 if positions.dtype == tf.float64 else dtype)
    whole = tf.cast(positions, tf.int64)
    return whole, tf.cast(positions - tf.cast(whole, positions.dtype), dtype)


def _turns(whole: Any, frequencies: np.ndarray[Any, Any]) -> Any:
    bits = 8 * whole.dtype.size
    turns = corrections = tf.zeros(())
    for place in range(0, bits, _DIGIT_BITS):
        is_top = place + _DIGIT_BITS >= bits
        part = whole if is_top else whole % 2 ** (place + _DIGIT_BITS)
        whole -= part
        digit = tf.expand_dims(tf.cast(part, tf.float32) * 2.0**-place, -1)
        unit = frequencies * 2.0**place
        unit -= np.round(unit)
        coarse = np.round(unit / _COARSE_STEP) * _COARSE_STEP
        turns += digit * coarse
        turns -= tf.round(turns)
        corrections += digit * (unit - coarse)
    turns += corrections
    return turns - tf.round(turns)
