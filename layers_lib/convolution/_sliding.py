"""Slides a kernel or a pool over channels-last inputs.

`real` is a boolean mask with a channel axis of size 1, or `None`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from layers_lib._backends import specialized
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.tensors import constant, nan_unless
from layers_lib._core.windows import Window, padded

PlanePool = Callable[[Any, Sequence[Window]], Any]


@specialized("convolution")
def convolve(x: Any, kernel: Any, windows: Sequence[Window]) -> Any:
    """Correlates `x` with a `[*sizes, channels / groups, filters]` kernel."""
    strides, dilations = zip(*((window.stride, window.dilation) for window in windows), strict=True)
    return ops.conv(padded(x, windows), kernel, strides, "valid", "channels_last", dilations)


@specialized("convolution")
def with_bias(x: Any, bias: Any) -> Any:
    return x + bias


@specialized("convolution")
def never_empty(function: Callable[[Any], Any], x: Any) -> Any:
    """Returns `function(x)`, whose ops may not take an empty batch."""
    return function(x)


@specialized("convolution")
def long_enough(x: Any, windows: Sequence[Window]) -> Any:
    """Checks lengths that are known only at run time."""
    return x


def window_maxima(x: Any, real: Any, windows: Sequence[Window]) -> Any:
    """Returns the largest real value in each window, or 0 if it has none."""
    if real is None:
        return _slide(_maxima, x, windows, fill=-math.inf)
    # Selected and not multiplied: masked positions may hold NaN.
    x = ops.where(real, x, constant(-math.inf, x.dtype))
    occupied = _slide(_means, ops.cast(real, "float32"), windows) > 0
    return ops.where(occupied, _slide(_maxima, x, windows, fill=-math.inf), ops.zeros((), x.dtype))


def window_means(x: Any, real: Any, windows: Sequence[Window]) -> Any:
    """Returns the mean of the real values in each window, or 0 if it has none."""
    wide = ops.cast(x, wide_dtype(x.dtype))
    if real is not None:
        wide = ops.where(real, wide, ops.zeros((), wide.dtype))
        counted = ops.cast(real, wide.dtype)
    elif any(window.padding != "valid" for window in windows):
        counted = ops.ones([1, *ops.shape(x)[1:-1], 1], wide.dtype)
    else:
        return ops.cast(_slide(_means, wide, windows), x.dtype)
    share = _slide(_means, counted, windows)
    share = ops.where(share > 0, share, ops.ones((), share.dtype))
    return ops.cast(_slide(_means, wide, windows) / share, x.dtype)


def _slide(pool: PlanePool, x: Any, windows: Sequence[Window], fill: float = 0.0) -> Any:
    """Pads with `fill`, and pools by planes, which all devices and LiteRT can in every dtype."""
    x = padded(long_enough(x, windows), windows, fill)
    return never_empty(lambda x: _by_planes(pool, x, windows), x)


def _by_planes(pool: PlanePool, x: Any, windows: Sequence[Window]) -> Any:
    if len(windows) == 1:
        return ops.squeeze(pool(ops.expand_dims(x, 1), [Window(1), *windows]), 1)
    if len(windows) == 2:
        return pool(x, windows)
    batch, depth, *plane, channels = ops.shape(x)
    x = pool(ops.reshape(x, [batch * depth, *plane, channels]), windows[1:])
    _, height, width, _ = ops.shape(x)
    x = pool(ops.reshape(x, [batch, depth, height * width, channels]), [windows[0], Window(1)])
    return ops.reshape(x, [batch, ops.shape(x)[1], height, width, channels])


def _means(x: Any, windows: Sequence[Window]) -> Any:
    return _pooled(ops.average_pool, x, windows)


def _maxima(x: Any, windows: Sequence[Window]) -> Any:
    # Both the op and XLA's `maximum` may skip NaN.
    has_nan = _pooled(ops.max_pool, ops.cast(ops.isnan(x), "float32"), windows) > 0
    return nan_unless(~has_nan, plane_maxima(x, windows))


@specialized("pooling")
def plane_maxima(x: Any, windows: Sequence[Window]) -> Any:
    return _pooled(ops.max_pool, x, windows)


def _pooled(pool: Callable[..., Any], x: Any, windows: Sequence[Window]) -> Any:
    sizes, strides = zip(*((window.size, window.stride) for window in windows), strict=True)
    return pool(x, sizes, strides, "valid", "channels_last")
