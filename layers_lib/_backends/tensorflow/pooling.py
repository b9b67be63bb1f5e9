"""A max pool whose second order is exact."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib._backends.tensorflow import derived
from layers_lib._core.windows import Window


def plane_maxima(x: Any, windows: Sequence[Window]) -> Any:
    """TensorFlow's op is fast, but under XLA its second order rounds the inputs."""

    def plain(x: Any) -> Any:
        for axis in (2, 1):  # In this order, ties fall as they do in the op.
            x = functools.reduce(tf.maximum, _taps(x, windows[axis - 1], axis))
        return x

    def tuned(x: Any) -> tuple[Any, derived.Backward]:
        options = _options(windows)
        y = tf.nn.max_pool2d(x, **options)

        def backward(d_y: Any) -> list[Any]:
            return [tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=d_y, **options)]

        return y, backward

    return derived.with_derived_gradient(plain, tuned, x)


def _options(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "ksize": [1, *(window.size for window in windows), 1],
        "strides": [1, *(window.stride for window in windows), 1],
        "padding": "VALID",
    }


def _taps(x: Any, window: Window, axis: int) -> list[Any]:
    """Returns `window.taps(x, axis)` without strided slices, which are slow on a CPU.

    It folds the axis into rows of `stride` positions, so that each tap reads down one column.
    """
    if window.stride == 1:
        return window.taps(x, axis)
    shape = list(keras.ops.shape(x))
    spanned = math.ceil(window.size / window.stride)
    rows = (shape[axis] - window.size) // window.stride + spanned
    if window.size % window.stride:  # The last row may be short. No tap reads what fills it.
        x = tf.pad(x, [(0, window.stride - 1 if i == axis else 0) for i in range(len(shape))])
    x = x[(slice(None),) * axis + (slice(rows * window.stride),)]
    shape[axis : axis + 1] = rows, window.stride
    columns = tf.unstack(tf.reshape(x, shape), window.stride, axis + 1)
    by_column = [Window(spanned).taps(column, axis) for column in columns]
    return [by_column[i % window.stride][i // window.stride] for i in range(window.size)]
