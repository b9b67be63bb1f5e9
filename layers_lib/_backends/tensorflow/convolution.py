"""Reduces every convolution to ops with gradients on all devices and built-in LiteRT kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib._backends.tensorflow import blockwise, private
from layers_lib._core.tensors import passed
from layers_lib._core.windows import Window, padded

_PIECE_ELEMENTS = 2**21
_MOST_PIECES = 8  # Each is compiled separately.


with_bias = tf.nn.bias_add  # A graph fuses it with the convolution.


def convolve(x: Any, kernel: Any, windows: Sequence[Window]) -> Any:
    """Correlates `x` with a `[*sizes, channels / groups, filters]` kernel."""
    return never_empty(lambda x: _convolve(x, kernel, windows), x)


def never_empty(function: Callable[[Any], Any], x: Any) -> Any:
    """Returns `function(x)`, and gives it one example of zeros in place of an empty batch.

    Given none, oneDNN returns the wrong shape or aborts. A graph for any batch size is guarded
    only under a tape or a strategy, so that an export has no sizes that depend on data.
    """
    is_no_export = private.any_tape() or tf.distribute.has_strategy()
    if not (x.shape[0] == 0 or (is_no_export and _may_be_empty(x))):
        return function(x)
    # Neither op copies a batch that has examples, nor do their gradients.
    batch, *sizes = keras.ops.shape(x)
    rows = tf.maximum(batch, 1)
    filled = tf.pad(x, [[0, rows - batch], *[[0, 0]] * len(sizes)])
    y = function(tf.reshape(filled, [rows, *sizes]))
    kept = tf.slice(y, [0] * y.shape.rank, [batch, *[-1] * (y.shape.rank - 1)])
    kept.set_shape([x.shape[0], *y.shape[1:]])
    return kept


def _may_be_empty(x: Any) -> bool:
    return x.shape[0] is None and not private.in_xla_context()


def _convolve(x: Any, kernel: Any, windows: Sequence[Window]) -> Any:
    at_rank = {1: _convolve_1d, 2: _convolve_2d, 3: _convolve_3d}[len(windows)]
    sizes = _piece_sizes(x, kernel)
    if len(sizes) > 1 and len(windows) < 3:  # In three dimensions, pieces are slower.
        return tf.concat([at_rank(piece, kernel, windows) for piece in tf.split(x, sizes)], axis=0)
    return at_rank(long_enough(x, windows), kernel, windows)


def _piece_sizes(x: Any, kernel: Any) -> list[int]:
    """Cuts up a large batch where XLA trains on a CPU: its time grows faster than the batch."""
    batch = x.shape[0]
    count = min((x.shape.num_elements() or 0) // _PIECE_ELEMENTS, batch or 0, _MOST_PIECES)
    trained_by_xla = count > 1 and private.in_xla_context() and private.is_recorded([kernel])
    if not (trained_by_xla and blockwise.is_cpu_host()):
        return [batch]
    return [(batch + index) // count for index in range(count)]


def long_enough(x: Any, windows: Sequence[Window]) -> Any:
    """Checks lengths known only at run time: with no outputs, oneDNN returns stale memory."""
    for axis, window in enumerate(windows, start=1):
        if x.shape[axis] is None and window.padding == "valid" and window.span > 1:
            length = tf.shape(x)[axis]
            message = (
                f"`inputs` needs at least {window.span} positions on spatial axis {axis}, where "
                "`padding` is 'valid'. Received:"
            )
            is_long = passed(length >= window.span, message, functools.partial(list, [length]))
            with tf.control_dependencies([is_long]):
                x = tf.identity(x)
    return x


def _convolve_1d(x: Any, kernel: Any, windows: Sequence[Window]) -> Any:
    y = _convolve_2d(tf.expand_dims(x, 1), tf.expand_dims(kernel, 0), [Window(1), *windows])
    return tf.squeeze(y, [1])


def _convolve_2d(x: Any, kernel: Any, windows: Sequence[Window]) -> Any:
    x, windows = _stride_pointwise(x, windows)
    groups = x.shape[-1] // kernel.shape[-2]
    depthwise = groups > 1 and kernel.shape[-2] == 1
    strides = [window.stride for window in windows]
    dilations = [window.dilation if window.size > 1 else 1 for window in windows]
    if max(strides) > 1 and (max(dilations) > 1 or (depthwise and strides[0] != strides[1])):
        # No kernel takes these strides, so compute every output and keep some.
        unstrided = [Window(window.size, dilation=window.dilation) for window in windows]
        return _convolve_2d(_pad(x, windows), kernel, unstrided)[:, :: strides[0], :: strides[1]]
    x, padding = _pad_unless_native(x, windows)
    if depthwise:
        kernel = tf.reshape(kernel, [*kernel.shape[:2], groups, kernel.shape[-1] // groups])
        if _may_be_empty(x) and not (private.any_tape() or private.has_tangent([kernel])):
            kernel = _unmoved_by_an_empty_batch(kernel, x)
        dilated = dilations if max(dilations) > 1 else None
        return tf.nn.depthwise_conv2d(x, kernel, [1, *strides, 1], padding, "NHWC", dilated)
    return _by_groups(x, kernel, strides=strides, padding=padding, dilations=dilations)


def _unmoved_by_an_empty_batch(kernel: Any, x: Any) -> Any:
    """For a tape outside the graph. The depthwise op's own gradient is then stale memory."""

    @tf.custom_gradient  # An export drops it, where a `where` would stay.
    def same(kernel: Any, batch: Any) -> tuple[Any, Callable[[Any], Any]]:
        return tf.identity(kernel), lambda d: (tf.where(batch > 0, d, tf.zeros_like(d)), None)

    return same(kernel, tf.shape(x)[0])


def _convolve_3d(x: Any, kernel: Any, windows: Sequence[Window]) -> Any:
    x, windows = _stride_pointwise(x, windows)
    depthwise = x.shape[-1] > 1 and kernel.shape[-2] == 1
    if not depthwise and all(window.dilation == 1 or window.size == 1 for window in windows):
        x, padding = _pad_unless_native(x, windows)
        return _by_groups(x, kernel, strides=[window.stride for window in windows], padding=padding)
    # TensorFlow has no depthwise 3-D kernel and LiteRT no 3-D space-to-batch, so sum one 2-D
    # convolution for each tap along the first axis.
    taps = windows[0].taps(_pad(x, windows[:1]), axis=1)
    batch, depth, *plane = keras.ops.shape(taps[0])
    y = tf.add_n(
        [
            _convolve_2d(tf.reshape(tap, [batch * depth, *plane]), kernel[i], windows[1:])
            for i, tap in enumerate(taps)
        ]
    )
    return tf.reshape(y, [batch, depth, *keras.ops.shape(y)[1:]])


def _stride_pointwise(x: Any, windows: Sequence[Window]) -> tuple[Any, Sequence[Window]]:
    """Strides a one-tap kernel by slicing: oneDNN's gradient for it can overrun its buffer."""
    if any(window.size > 1 for window in windows) or all(window.stride == 1 for window in windows):
        return x, windows
    steps = (slice(None, None, window.stride) for window in windows)
    return x[(slice(None), *steps)], [Window(1)] * len(windows)


def _by_groups(x: Any, kernel: Any, **options: Any) -> Any:
    """Convolves group by group: TensorFlow's grouped kernels have no gradient on a CPU."""
    groups = x.shape[-1] // kernel.shape[-2]
    # Left to its default, the format breaks some eager gradients.
    options["data_format"] = "NHWC" if x.shape.rank == 4 else "NDHWC"
    if groups == 1:
        return tf.nn.convolution(x, kernel, **options)
    pairs = zip(tf.split(x, groups, axis=-1), tf.split(kernel, groups, axis=-1), strict=True)
    return tf.concat([tf.nn.convolution(*pair, **options) for pair in pairs], axis=-1)


def _pad_unless_native(x: Any, windows: Sequence[Window]) -> tuple[Any, str]:
    """Returns `x` and the padding left for the op to do, which saves a copy where it can."""
    # Causal zeros could ride on a dilated op's space-to-batch, but LiteRT would centre them.
    paddings = {window.padding for window in windows if window.size > 1}
    return (x, "SAME") if paddings == {"same"} else (_pad(x, windows), "VALID")


def _pad(x: Any, windows: Sequence[Window]) -> Any:
    y = padded(x, windows)
    axes = zip(windows, x.shape[1:], strict=False)
    if any(w.padding == "same" and w.stride > 1 and length is None for w, length in axes):
        # LiteRT's converter loses the number of channels here, and a depthwise op needs it.
        return tf.reshape(y, [*keras.ops.shape(y)[:-1], x.shape[-1]])
    return y
