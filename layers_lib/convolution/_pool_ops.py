"""Reduces every pool to unpadded 2-D ones, which all devices and LiteRT have in every dtype.

`real` is a boolean mask with a channel axis of size 1, or `None`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _tensors
from layers_lib._gradients import Backward, with_derived_gradient
from layers_lib.convolution._ops import _long_enough
from layers_lib.convolution._window import Window

PlanePool = Callable[[Any, Sequence[Window]], Any]


def window_maxima(x: Any, real: Any, windows: Sequence[Window]) -> Any:
    """Returns the largest real value in each window, or 0 if it has none."""
    if real is None:
        return _slide(_maxima, x, windows, fill=-math.inf)
    # Selected and not multiplied: masked positions may hold NaN.
    x = tf.where(real, x, tf.constant(-math.inf, x.dtype))
    occupied = _slide(_means, tf.cast(real, tf.float32), windows) > 0
    return tf.where(occupied, _slide(_maxima, x, windows, fill=-math.inf), tf.zeros((), x.dtype))


def window_means(x: Any, real: Any, windows: Sequence[Window]) -> Any:
    """Returns the mean of the real values in each window, or 0 if it has none."""
    wide = tf.cast(x, _tensors.wide_dtype(x.dtype))
    if real is not None:
        wide = tf.where(real, wide, tf.zeros((), wide.dtype))
        counted = tf.cast(real, wide.dtype)
    elif any(window.padding != "valid" for window in windows):
        counted = tf.ones([1, *keras.ops.shape(x)[1:-1], 1], wide.dtype)
    else:
        return tf.cast(_slide(_means, wide, windows), x.dtype)
    share = _slide(_means, counted, windows)
    share = tf.where(share > 0, share, tf.ones((), share.dtype))
    return tf.cast(_slide(_means, wide, windows) / share, x.dtype)


def _slide(pool: PlanePool, x: Any, windows: Sequence[Window], fill: float = 0.0) -> Any:
    """Pads with `fill`, and pools one plane at a time."""
    x = _long_enough(x, windows)
    if any(window.padding != "valid" and window.size > 1 for window in windows):
        axes = zip(windows, keras.ops.shape(x)[1:-1], strict=True)
        margins = [(0, 0), *(window.zeros(length) for window, length in axes), (0, 0)]
        x = tf.pad(x, margins, constant_values=fill)
    if len(windows) == 1:
        return tf.squeeze(pool(tf.expand_dims(x, 1), [Window(1), *windows]), [1])
    if len(windows) == 2:
        return pool(x, windows)
    batch, depth, *plane, channels = keras.ops.shape(x)
    x = pool(tf.reshape(x, [batch * depth, *plane, channels]), windows[1:])
    _, height, width, _ = keras.ops.shape(x)
    x = pool(tf.reshape(x, [batch, depth, height * width, channels]), [windows[0], Window(1)])
    return tf.reshape(x, [batch, keras.ops.shape(x)[1], height, width, channels])


def _options(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "ksize": [1, *(window.size for window in windows), 1],
        "strides": [1, *(window.stride for window in windows), 1],
        "padding": "VALID",
    }


def _means(x: Any, windows: Sequence[Window]) -> Any:
    return tf.nn.avg_pool2d(x, **_options(windows))


def _maxima(x: Any, windows: Sequence[Window]) -> Any:
    """TensorFlow's op is fast, but under XLA its second order rounds the inputs."""

    def plain(x: Any) -> Any:
        for axis in (2, 1):  # In this order, ties fall as they do in the op.
            x = functools.reduce(tf.maximum, _taps(x, windows[axis - 1], axis))
        return x

    def tuned(x: Any) -> tuple[Any, Backward]:
        options = _options(windows)
        y = tf.nn.max_pool2d(x, **options)

        def backward(d_y: Any) -> list[Any]:
            return [tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=d_y, **options)]

        return y, backward

    # Both the op and XLA's `maximum` may skip NaN.
    has_nan = tf.nn.max_pool2d(tf.cast(tf.math.is_nan(x), tf.float32), **_options(windows)) > 0
    return tf.where(has_nan, tf.constant(math.nan, x.dtype), with_derived_gradient(plain, tuned, x))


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
