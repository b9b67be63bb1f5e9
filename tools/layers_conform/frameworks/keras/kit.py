"""The part of the triggers' kit that Keras gives on every backend."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from layers_conform.errors import Unsuitable
from layers_conform.frameworks.keras.construction import image_data_format
from layers_specs import Kit
from layers_specs._declare.kit import SituationName


class KerasKit(Kit):
    """A backend's subclass adds the rest. Without it, the triggers that need it are left out."""

    layers = keras.layers
    ops = keras.ops
    initializers = keras.initializers

    def tensor(self, values: Any, dtype: str = "float32") -> Any:
        return keras.ops.cast(keras.ops.convert_to_tensor(values), dtype)

    def variable(self, values: Any) -> Any:
        return keras.Variable(self.tensor(values))

    def symbolic(self, shape: Sequence[int | None]) -> Any:
        return keras.Input(shape)

    def sequential(self, *layers: Any) -> Any:
        return keras.Sequential(list(layers))

    def channels_first(self) -> Any:
        return image_data_format("channels_first")

    def ragged(self, rows: Sequence[Any]) -> Any:
        raise Unsuitable("This backend has no ragged tensors.")

    def traced(self, function: Callable[..., Any], *shapes: Sequence[int | None]) -> Any:
        raise Unsuitable("This backend cannot trace a function for unknown sizes.")

    def gradient(self, function: Callable[[], Any], variable: Any) -> Any:
        raise Unsuitable("This backend cannot take the gradient for a variable.")

    def situations(self, name: SituationName) -> Sequence[Callable[..., Any]]:
        return ()
