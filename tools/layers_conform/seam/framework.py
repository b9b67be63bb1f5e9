"""What the judge needs from a framework."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np

from layers_conform.cases.case import Axis, Values
from layers_conform.errors import CannotRun, Errors
from layers_conform.seam.subject import Call, Mode, Run, Subject, Tensors, Through
from layers_specs import Array, Kit

# Among a penalty's sources, the distance that the cotangents move along their shifts.
COTANGENT = "the incoming gradient"
# Returns a scalar, and anything else.
Scored = Callable[[Tensors], tuple[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Penalty:
    """`gradient . inner`, for the gradient of `outputs . (cotangents + distance * shifts)`."""

    cotangents: list[Array]
    shifts: list[Array]
    inner: Values


def eager(subject: Subject) -> Run:
    return Through(subject, subject.forward_and_backward)


class Framework(abc.ABC):
    """Tensors, gradients and ways of running.

    Attributes:
        name: Its folder, and its value of `--framework`.
        subject: The class that sets a target up for a case.
        compiled: The ways of compiling that are cheap enough for many cases, by their words.
        drops_assertions: Those of them in which bad data must give NaN.
        refusals: What it raises for an input of the wrong shape.
        cannot_compile: What it raises for a program that it cannot compile at any size.
        forms: What else than a tensor a caller may pass, each made from an array.
        usually_compiles: Whether `usual` compiles. Then each new shape is costly, op by op too.
        is_pure: Whether gradients are those of pure functions, so that state must be passed in.
        compilers: Those of `compiled` that take any function of tensors.
        probe_training: Its own subclass of `keras.laws.training.Training`, if it has one. Without
            one, the check `laws` needs `pullback` and `bytes_kept`.
    """

    name: ClassVar[str]
    native_subject: ClassVar[type[Subject]]
    compiled: ClassVar[Mapping[str, Mode]] = {}
    drops_assertions: ClassVar[tuple[str, ...]] = ()
    refusals: ClassVar[Errors] = (ValueError,)
    cannot_compile: ClassVar[Errors] = ()
    forms: ClassVar[Mapping[str, Callable[[Array], Any]]] = {}
    usually_compiles: ClassVar[bool] = False
    is_pure: ClassVar[bool] = False
    compilers: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}
    probe_training: ClassVar[Any] = None

    def __init__(self, subject: type[Subject] | None = None) -> None:
        self.subject = subject or self.native_subject

    @abc.abstractmethod
    def existing_device(self, name: str) -> Any:
        """Returns the device that `--device` names, or raises `UsageError`."""

    @abc.abstractmethod
    def checking(self, device: Any) -> AbstractContextManager[Any]:
        """The settings of every check, whatever the caller's are."""

    @abc.abstractmethod
    def tensor(self, array: Array) -> Any:
        """Returns a copy of `array` on the device."""

    @abc.abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    @abc.abstractmethod
    def forward_and_backward(
        self,
        subject: Subject,
        tensors: Tensors,
        cotangents: list[Any] | None,
        between: Callable[[], Any] | None = None,
    ) -> Tensors:
        """Returns `outputs`, `masks` and `gradients`. It calls `between` between the passes."""

    @abc.abstractmethod
    def penalty_gradients(self, subject: Subject, penalty: Penalty) -> Tensors:
        """Returns the gradient of `penalty` for each input, each weight and `COTANGENT`."""

    @abc.abstractmethod
    def convolves(self, subject: Subject) -> bool:
        """Whether a call runs a convolution or a Fourier transform."""

    @abc.abstractmethod
    def source(self, subject: Subject, call: Call) -> list[str]:
        """Returns lines of Python that repeat `call` without the judge."""

    def pullback(
        self, function: Scored, sources: Tensors, *, again: bool = False
    ) -> tuple[Any, Callable[[Tensors], Tensors]]:
        """Calls `function(sources)`. Returns its second result, and the backward pass of its first.

        That gives the gradients for `sources`, and for any weights that it is given. With `again`,
        they can be differentiated.
        """
        raise CannotRun("This framework cannot differentiate just any function.")

    def bytes_kept(self, function: Callable[[Any], Any], x: Any) -> int:
        """The size of what `function(x)` keeps for its backward pass."""
        raise CannotRun("This framework cannot tell what a backward pass keeps.")

    def usual(self, subject: Subject) -> Run:
        """The way in which most checks run a target."""
        return eager(subject)

    def in_float64(self, *, throughout: bool) -> AbstractContextManager[Any]:
        """Allows float64. With `throughout`, it also replaces float32 wherever it can."""
        return contextlib.nullcontext()

    def global_seed(self, seed: int) -> AbstractContextManager[Any]:
        """Fixes the noise that no subject holds the state of."""
        return contextlib.nullcontext()

    def on_any_batch(self, subject: Subject, batch: Axis) -> dict[str, Run]:
        """Ways of running that do not know the size of the batch."""
        return {}

    def successive(
        self, subject: Subject, run: Run, cotangents: list[Array], count: int
    ) -> Callable[[Values], list[tuple[list[Array], Values]]]:
        """Returns a function that gives the outputs and gradients of `count` calls in a row."""

        def calls(inputs: Values) -> list[tuple[list[Array], Values]]:
            results = (run(inputs, cotangents) for _ in range(count))
            return [(seen.outputs, seen.gradients) for seen in results]

        return calls

    def kit(self) -> Kit | None:
        return self.subject.kit

    def names(self) -> dict[str, Any]:
        """The modules that a spec's examples may use."""
        return {}
