"""The options of a logistic mixture, and where its parameters are in a network's output."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from layers_lib._core.arguments import option, real_number, whole_number
from layers_lib._core.shapes import shape_of
from layers_lib.losses._logistic_grid import Grid


def mix_logistic_parameter_count(components: int, channels: int) -> int:
    """Returns how many numbers a network must output at each position for a logistic mixture.

    `count = components * (1 + 2 * channels + channels * (channels - 1) / 2)`

    Args:
        components: The number of logistics in the mixture.
        channels: The size of the labels' last axis.

    Returns:
        The size of the last axis of `y_pred`, in either layout.

    Raises:
        ValueError: If `components` or `channels` is less than 1 or not a whole number.

    Examples:
        >>> mix_logistic_parameter_count(10, 3)
        100
        >>> mix_logistic_parameter_count(components=5, channels=1)
        15
        >>> mix_logistic_parameter_count(2, 4)
        30
    """
    components = whole_number("components", components, minimum=1)
    channels = whole_number("channels", channels, minimum=1)
    return components * (1 + 2 * channels + channels * (channels - 1) // 2)


class Columns(NamedTuple):
    """The four kinds of parameter in `y_pred`, or their indices, each with an axis of components.

    Before it, `means` and `log_scales` have one of channels, and `coefficients` one of pairs.
    """

    logits: Any
    means: Any
    log_scales: Any
    coefficients: Any


def locate(layout: str, size: int, channels: int) -> Columns:
    """Returns where `layout` puts each of `size` parameters."""
    return split(layout, np.arange(size, dtype=np.int32), channels)


def split(layout: str, rows: Any, channels: int) -> Columns:
    """Returns views of `rows`, which has the parameters on its first axis."""
    components, others = len(rows) // mix_logistic_parameter_count(1, channels), rows.shape[1:]
    logits, rest = rows[:components], rows[components:]
    if layout == "pixelcnn++":
        return Columns(logits, *rest.reshape(3, 3, components, *others).swapaxes(0, 1))
    size = components * channels
    blocks = rest[:size], rest[size : 2 * size], rest[2 * size :]
    return Columns(
        logits,
        *(x.reshape(components, len(x) // components, *others).swapaxes(0, 1) for x in blocks),
    )


def pairs_into(channel: int) -> slice:
    """Returns the coefficients that add the earlier channels to the mean of `channel`."""
    first = channel * (channel - 1) // 2
    return slice(first, first + channel)


class Mixture:
    """The four options that the loss, the metric and the sampler share, checked."""

    def __init__(
        self,
        levels: int,
        value_range: Sequence[float] | None,
        layout: str,
        log_scale_min: float | None,
    ) -> None:
        self.grid = Grid(levels, value_range)
        self.layout = option("layout", layout, ("t2t", "pixelcnn++"))
        self.log_scale_min = log_scale_min
        self.floor = -7 - math.log(self.grid.top / 255)
        if log_scale_min is not None:
            # Bounded so that a distance over a scale stays far from overflow in float32.
            self.floor = self.log_scale_min = real_number(
                "log_scale_min", log_scale_min, minimum=-50, maximum=50
            )

    def config(self) -> dict[str, Any]:
        """Returns the options as `__init__` takes them."""
        return {
            "levels": self.grid.levels,
            "value_range": self.grid.value_range,
            "layout": self.layout,
            "log_scale_min": self.log_scale_min,
        }

    def checked_size(self, y_pred: Any, channels: int) -> int:
        """Returns the size of the last axis of `y_pred`, once sure that it suits `channels`."""
        if self.layout == "pixelcnn++" and channels != 3:
            raise ValueError(
                "`layout='pixelcnn++'` needs 3 channels; `layout='t2t'` takes any number. "
                f"Received: {channels} channels"
            )
        each = mix_logistic_parameter_count(1, channels)
        size = shape_of(y_pred)[-1] if y_pred.ndim else None
        if not size or size % each:
            raise ValueError(
                f"The last axis of `y_pred` must have a known size that is a multiple of {each}, "
                f"for {channels} channels: `mix_logistic_parameter_count(components, {channels})`."
                f" Received: y_pred of shape {shape_of(y_pred)}"
            )
        return int(size)
