"""The geometry of a convolution: padding, output sizes and masks, one spatial axis at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._backends import specialized
from layers_lib._core.arguments import option, whole_number
from layers_lib._core.layout import CHANNELS_LAST, Layout
from layers_lib._core.shapes import Shape

Sizes = int | Sequence[int]
Padding = str | Sequence[str]


@dataclasses.dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis."""

    size: int
    stride: int = 1
    padding: str = "valid"
    dilation: int = 1

    @property
    def span(self) -> int:
        """The number of positions from the first tap to the last."""
        return (self.size - 1) * self.dilation + 1

    def output_length(self, length: int | None) -> int | None:
        if not isinstance(length, int):
            return None
        starts = length - self.span + 1 if self.padding == "valid" else length
        return -(-starts // self.stride)

    def zeros(self, length: Any) -> tuple[Any, Any]:
        """Returns how many zeros go before and after `length` positions, which may be a tensor."""
        if self.padding != "same":
            return (self.span - 1 if self.padding == "causal" else 0), 0
        total = self.span - 1
        if self.stride > 1:
            total = not_negative(total - (length - 1) % self.stride)
        return total // 2, total - total // 2

    def taps(self, x: Any, axis: int) -> list[Any]:
        """Returns, for each tap, what it reads of `x` as the window slides with no padding."""
        offsets = range(0, self.span, self.dilation)
        cuts = [slice(offset, offset + 1 - self.span or None, self.stride) for offset in offsets]
        return [x[(slice(None),) * axis + (cut,)] for cut in cuts]


@specialized("tensors")
def not_negative(size: Any) -> Any:
    """`max(size, 0)`, for integers and tensors alike."""
    return (size + abs(size)) // 2


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def _one_or_per_axis(name: str, value: Any, check: Callable[[str, Any], Any]) -> Any:
    if not is_sequence(value):
        return check(name, value)
    if not 1 <= len(value) <= 3:
        raise ValueError(
            f"`{name}` must be one value, or one for each of 1 to 3 spatial axes. "
            f"Received: {name}={value!r}"
        )
    return tuple(check(name, entry) for entry in value)


def checked_sizes(name: str, value: Any) -> Any:
    """Returns a positive `int`, or a tuple of one for each axis."""
    return _one_or_per_axis(name, value, functools.partial(whole_number, minimum=1))


def checked_padding(value: Any) -> Any:
    """Returns a padding in lower case, or a tuple of one for each axis."""
    check = functools.partial(option, options=("valid", "same", "causal"))
    return _one_or_per_axis("padding", value, check)


def check_same_rank(*arguments: tuple[str, Any]) -> None:
    """Refuses `(name, value)` pairs that are given per axis but disagree on how many there are."""
    per_axis = [(name, value) for name, value in arguments if isinstance(value, tuple)]
    if len({len(value) for _, value in per_axis}) > 1:
        listed = ", ".join(f"`{name}`={value}" for name, value in per_axis)
        raise ValueError(f"Arguments given per axis must have the same length. Received: {listed}")


def windows_for(
    input_shape: Shape, *arguments: tuple[str, Any], layout: Layout = CHANNELS_LAST
) -> list[Window]:
    """Returns each spatial axis's window, from `(name, value)` pairs in `Window`'s order."""
    input_shape = tuple(size if isinstance(size, int) else None for size in input_shape)
    rank = len(input_shape) - 2
    channels = input_shape[layout.axis] if 1 <= rank <= 3 else None
    if not isinstance(channels, int) or not channels:
        raise ValueError(
            "`inputs` must be one tensor with a batch axis, 1 to 3 spatial axes and a known number "
            f"of channels on axis {layout.axis}. Received: inputs of shape {input_shape}"
        )
    for name, value in arguments:
        if isinstance(value, tuple) and len(value) != rank:
            raise ValueError(
                f"`{name}` must be one value, or one for each of the {rank} spatial axes of "
                f"`inputs`. Received: {name}={value}, inputs of shape {input_shape}"
            )
    columns = [value if isinstance(value, tuple) else (value,) * rank for _, value in arguments]
    windows = [Window(*row) for row in zip(*columns, strict=True)]
    for axis, window in enumerate(windows, start=layout.time_axis):
        length, least = input_shape[axis], window.span if window.padding == "valid" else 1
        if length is not None and length < least:
            raise ValueError(
                f"`inputs` needs at least {least} positions on axis {axis}, where `padding` is "
                f"{window.padding!r} and the kernel spans {window.span}. "
                f"Received: inputs of shape {input_shape}"
            )
    return windows


def shape_after(
    input_shape: Shape, windows: Sequence[Window], filters: int, layout: Layout = CHANNELS_LAST
) -> Shape:
    batch, *space, _ = layout.shape_to_last(input_shape)
    lengths = (window.output_length(length) for window, length in zip(windows, space, strict=True))
    return layout.shape_from_last((batch, *lengths, filters))


def mask_after(mask: Any, windows: Sequence[Window]) -> Any:
    """Returns which outputs are real. `mask` may be symbolic."""
    for axis, window in enumerate(windows, start=1):
        if window.padding == "same" and window.stride > 1:
            raise ValueError(
                "A `mask` cannot go through `padding='same'` with `strides` above 1: its alignment "
                "depends on the length, so padding would move the real outputs. Use "
                f"`padding='causal'`. Received: a mask, and stride {window.stride} on spatial "
                f"axis {axis}"
            )
        deciding = window if window.padding == "valid" else Window(1, window.stride)
        if deciding.size > 1 or deciding.stride > 1:
            mask = functools.reduce(ops.logical_and, deciding.taps(mask, axis))
    return mask


def padded(x: Any, windows: Sequence[Window], fill: float = 0.0) -> Any:
    """Pads the first `len(windows)` spatial axes of channels-last `x`."""
    if all(window.padding == "valid" or window.size == 1 for window in windows):
        return x
    margins = [window.zeros(n) for window, n in zip(windows, ops.shape(x)[1:], strict=False)]
    margins = [(0, 0), *margins] + [(0, 0)] * (x.ndim - 1 - len(margins))
    return ops.pad(x, margins, constant_values=fill)
