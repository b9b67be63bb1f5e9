"""Where the channels are. Every layer computes channels last, and moves them at its edges."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.arguments import option
from layers_lib._core.shapes import Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """The axis on which a user keeps the channels. A mask has all the other axes, in order."""

    axis: int = -1

    @property
    def time_axis(self) -> int:
        """The first spatial axis, along which layers decode."""
        return 2 if self.axis == 1 else 1

    def shape_to_last(self, shape: Any) -> Shape:
        return tuple(_moved(shape, self.axis, -1))

    def shape_from_last(self, shape: Any) -> Shape:
        return tuple(_moved(shape, -1, self.axis))

    def to_last(self, x: Any) -> Any:
        ragged.refuse(x)
        return x if self.axis == -1 else _transposed(x, self.axis, -1)

    def from_last(self, x: Any) -> Any:
        return x if self.axis == -1 else _transposed(x, -1, self.axis)

    def input_spec(self, input_shape: Any) -> Any:
        return keras.InputSpec(ndim=len(input_shape), axes={self.axis: input_shape[self.axis]})


CHANNELS_LAST = Layout(-1)
_LAYOUTS = {"channels_last": CHANNELS_LAST, "channels_first": Layout(1)}


class LayerWithLayout(keras.layers.Layer):
    """Checks and saves `data_format`. A subclass lists it in its own signature."""

    def __init__(self, *, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        given = keras.config.image_data_format() if data_format is None else data_format
        self.data_format = option("data_format", given, tuple(_LAYOUTS))
        self._layout = _LAYOUTS[self.data_format]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_format": self.data_format}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # A config without the key was stored when every layer was channels last.
        layer: Self = super().from_config({"data_format": "channels_last", **config})
        return layer


def layout_of(layer: Any) -> Layout:
    """Returns the layout of one of our layers. A wrapper has that of its first layer."""
    if isinstance(layer, LayerWithLayout):
        return layer._layout
    inner = getattr(layer, "layer", None) or next(iter(getattr(layer, "blocks", ())), None)
    # Only wrappers that decode keep the axes in place: `TimeDistributed` does not.
    return layout_of(inner) if inner is not None and hasattr(layer, "step") else CHANNELS_LAST


def _moved(entries: Sequence[Any], source: int, destination: int) -> list[Any]:
    """Leaves alone what has too few axes, for the layer to refuse in its own words."""
    moved = list(entries)
    if len(moved) > 2:
        moved.insert(destination % len(moved), moved.pop(source))
    return moved


def _transposed(x: Any, source: int, destination: int) -> Any:
    return ops.transpose(x, _moved(range(len(x.shape)), source, destination))
