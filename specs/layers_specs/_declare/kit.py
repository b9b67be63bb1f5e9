"""What a trigger may use of the framework under test, which a spec cannot import."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

SituationName = Literal[
    "a function that cannot run twice",
    "a layer that cannot run twice",
    "a variable that changes before the gradient",
    "a second run that differs",
    "a second run that is the same",
    "recomputation in forward mode",
    "a variable made on the first call",
    "a sum across a TPU's replicas",
    "a first training call in a loop",
]


@dataclasses.dataclass(frozen=True)
class Situations:
    """Stands for triggers that each framework has to write in its own terms, in the judge."""

    name: SituationName


class Kit(Protocol):
    """The tools of a function in `raises` or `accepts`, which asks for them as `kit`.

    A trigger is left out where the framework lacks a tool that it uses.

    Attributes:
        layers: The stock layers, as in `kit.layers.Dense(2)`.
        ops: The functions on tensors, as in `kit.ops.cumsum(x, 1)`.
        initializers: The stock initializers, as in `kit.initializers.Ones()`.
    """

    layers: Any
    ops: Any
    initializers: Any

    def tensor(self, values: Any, dtype: str = "float32") -> Any:
        """Returns `values` as a tensor. `dtype` may be one that NumPy lacks: `"bfloat16"`."""

    def ragged(self, rows: Sequence[Any]) -> Any:
        """Returns a batch of `rows`, which differ in length and in no other axis."""

    def variable(self, values: Any) -> Any:
        """Returns a trainable variable."""

    def symbolic(self, shape: Sequence[int | None]) -> Any:
        """Returns the input of a functional model. `shape` leaves out the batch."""

    def sequential(self, *layers: Any) -> Any:
        """Returns a model that applies `layers` in turn. It is not yet built."""

    def traced(self, function: Callable[..., Any], *shapes: Sequence[int | None]) -> Any:
        """Returns `function` traced for float32 inputs of `shapes`. `None` is an unknown size."""

    def gradient(self, function: Callable[[], Any], variable: Any) -> Any:
        """Returns the gradient of the sum of `function()` for `variable`."""

    def channels_first(self) -> AbstractContextManager[Any]:
        """Returns a context in which the framework's default layout is channels first."""

    def situations(self, name: SituationName) -> Sequence[Callable[..., Any]]:
        """Returns the framework's own triggers for a `Situations` in one of the library's specs."""
