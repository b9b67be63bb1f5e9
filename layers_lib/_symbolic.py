"""Lets a function of tensors be applied to `KerasTensor`s, as `keras.ops` can be."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import keras
import tensorflow as tf

Parameters = ParamSpec("Parameters")

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def accepts_keras_tensors(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Makes `function` add a node to a functional model. Saved models store its name."""
    _FUNCTIONS[function.__name__] = function

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        values = (*args, *kwargs.values())
        if any(isinstance(value, keras.KerasTensor) for value in values):
            for value in values:
                if isinstance(value, keras.Variable | tf.Variable | keras.random.SeedGenerator):
                    raise TypeError(
                        f"A functional model would hold the state given to `{function.__name__}` "
                        "as a constant: it would not be tracked, and would be saved frozen. Call "
                        f"the function inside a layer that owns it. Received: {value!r}"
                    )
            return FunctionCall(function.__name__)(*args, **kwargs)
        return function(*args, **kwargs)

    # There is no control flow on tensors to convert, and converting takes seconds.
    return tf.autograph.experimental.do_not_convert(wrapper)


@keras.saving.register_keras_serializable(package="layers_lib")
class FunctionCall(keras.Operation):
    """A call of one of the library's functions. The model's graph holds the arguments."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.function = function

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _FUNCTIONS[self.function](*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().compute_output_spec(*args, **kwargs)
        except ValueError as error:
            # Keras's wrapping blames this class for what is a bad argument.
            raise error.__context__ or error from None

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "name": self.name}
