"""Lets a function of tensors be applied to `KerasTensor`s, as `keras.ops` can be."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import keras

from layers_lib._backends import Function, backend, specialized
from layers_lib._core.wrapping import method_replaced

Parameters = ParamSpec("Parameters")

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


@specialized("tensors")
def as_written(function: Function) -> Function:
    """Marks code with no control flow on tensors, which AutoGraph takes seconds to convert."""
    return function


def accepts_keras_tensors(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Makes `function` add a node to a functional model. Saved models store its name."""
    _FUNCTIONS[function.__name__] = function

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        values = (*args, *kwargs.values())
        if any(isinstance(value, keras.KerasTensor) for value in values):
            for value in values:
                if _is_state(value):
                    raise TypeError(
                        f"A functional model would hold the state given to `{function.__name__}` "
                        "as a constant: it would not be tracked, and would be saved frozen. Call "
                        f"the function inside a layer that owns it. Received: {value!r}"
                    )
            return FunctionCall(function.__name__)(*args, **kwargs)
        return function(*args, **kwargs)

    return as_written(wrapper)


def _is_state(value: Any) -> bool:
    is_ours = isinstance(value, keras.Variable | keras.random.SeedGenerator)
    return is_ours or backend.tensors.is_variable(value)


@keras.saving.register_keras_serializable(package="layers_lib")
class FunctionCall(keras.Operation):
    """A call of one of the library's functions. The model's graph holds the arguments."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.function = function

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _FUNCTIONS[self.function](*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # JAX would trace a tuple of axes or any other option, so it is handed only the tensors.
        values: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        symbolic = {str(key): x for key, x in values.items() if isinstance(x, keras.KerasTensor)}

        def call(tensors: dict[str, Any]) -> Any:
            filled = [tensors.get(str(key), x) for key, x in values.items()]
            return self.call(
                *filled[: len(args)], **dict(zip(kwargs, filled[len(args) :], strict=True))
            )

        try:
            with method_replaced(shapes := keras.Operation(self.name), "call", call):
                return shapes.compute_output_spec(symbolic)
        except ValueError as error:
            # Keras's wrapping blames this class for what is a bad argument.
            raise error.__context__ or error from None

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "name": self.name}
