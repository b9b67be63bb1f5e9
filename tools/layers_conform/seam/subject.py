"""The target, set up for one case."""

import abc
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from layers_conform.cases.case import Case, Values
from layers_conform.cases.precision import FLOAT32, Policy
from layers_conform.errors import Violation
from layers_conform.reading.spec import Spec
from layers_conform.targets import Adapter
from layers_specs import Array, Kit

if TYPE_CHECKING:
    from layers_conform.seam.framework import Framework

Tensors = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Observed:
    """What one run gave. A gradient that the framework does not find is zero here."""

    outputs: list[Array]
    masks: list[Array | None]
    state: Values
    gradients: Values


@dataclasses.dataclass(frozen=True)
class Call:
    """What one run was given, and the words of its way of running."""

    inputs: Values
    cotangents: list[Array] | None = None
    way: str = ""


# Runs a subject on some inputs, with cotangents if gradients are wanted.
Run = Callable[[Values, list[Array] | None], Observed]
Mode = Callable[["Subject"], Run]


class Variable(Protocol):
    """A weight or a piece of state. A `keras.Variable` is one as it stands."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool

    def numpy(self) -> Array: ...

    def assign(self, value: Array) -> Any: ...


class Subject(abc.ABC):
    """A layer, loss or metric that is constructed and given the case's weights, or a function.

    Attributes:
        is_keras: Whether Keras's habits bind it, such as output masks and float32 weights.
        noise_source: What to draw from, for noise that repeats.
        kit: What a spec's triggers may ask for, if this kind has it.
        supplied: The arguments that it fills in itself, for a target that asks for them.
        object: The layer, loss or metric; `None` for a function.
        variables: The layer's weights, under the case's keys.
        latest: The last run, which a failure shows.
    """

    is_keras: ClassVar[bool]
    noise_source: ClassVar[str]
    kit: ClassVar[Kit | None] = None
    supplied: ClassVar[tuple[str, ...]] = ()
    assumption = ""  # What the judge guessed about it, which a failure then mentions.

    def __init__(
        self,
        framework: "Framework",
        target: Adapter,
        case: Case,
        policy: Policy = FLOAT32,
        *,
        seeded: bool = True,
    ) -> None:
        self.framework, self.target, self.case, self.policy = framework, target, case, policy
        self.options = case.options
        self.variables: dict[str, Any] = {}
        self.latest = Call(case.inputs)
        self._places: dict[str, Array] = {}
        with self.scope():
            self.object = self._construct(seeded)

    @abc.abstractmethod
    def _construct(self, seeded: bool) -> Any:
        """Makes the object. Unless `seeded`, only the option `seed` decides its noise."""

    @abc.abstractmethod
    def weights(self) -> list[Variable]:
        """All that the built object holds, in its own order."""

    @abc.abstractmethod
    def apply(self, tensors: Tensors, *, training: bool | None) -> tuple[list[Any], Any]:
        """Returns the outputs and their masks. With `training=None` a layer inherits it."""

    @abc.abstractmethod
    def call_unchanged(self, arguments: dict[str, Any], tensors: Tensors) -> None:
        """Calls the target with the very objects that it is given."""

    @abc.abstractmethod
    def decoder(self) -> Any:
        """The object at inference, for its `initial_state` and `step`."""

    @abc.abstractmethod
    def step(self, tensors: Tensors, state: Any, *, mask_by_name: bool) -> tuple[Any, Any, Any]:
        """Decodes some steps, and returns the outputs, their mask and the next state."""

    @abc.abstractmethod
    def trainable(self) -> Tensors:
        """The tensors behind the trainable weights, under the case's keys."""

    @abc.abstractmethod
    def remember_state(self) -> None: ...

    @abc.abstractmethod
    def restore_state(self) -> None:
        """Goes back to the remembered weights and seeds, so that a run repeats its noise."""

    @abc.abstractmethod
    def reseed(self) -> None:
        """Starts a random function's noise again."""

    @abc.abstractmethod
    def source(self, names: Mapping[str, str]) -> tuple[list[str], str]:
        """Returns Python that sets the target up, and a call of it on the tensors `names`."""

    @classmethod
    def fitted(cls, spec: Spec, target: Adapter) -> Adapter:
        """Returns `target` as this kind judges it by `spec`, or raises `UsageError`."""
        return target

    @classmethod
    def takes_options(cls, implementation: Any) -> Any:
        """The callable whose parameters are the spec's `Args`."""
        return implementation

    @classmethod
    def names(cls) -> dict[str, Any]:
        """The modules that a spec's examples may use, beside the framework's."""
        return {}

    @classmethod  # noqa: B027
    def seed_globally(cls, seed: int) -> None:
        """Seeds what code outside any subject draws from."""

    @classmethod
    def checking(cls, device: Any) -> AbstractContextManager[Any]:
        """The settings that this kind of target needs beside the framework's."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Whatever makes or uses tensors happens inside."""
        if self.policy.compute_dtype != "float64":
            yield
            return
        with self.framework.in_float64(throughout=self.policy.throughout):
            yield

    def create_weights(self) -> None:  # noqa: B027  Most kinds have them from the start.
        pass

    def build(self) -> Self:
        """Creates a layer's weights, and matches them with those that the spec declares."""
        if self.case.spec.kind == "layer":
            with self.scope():
                self.create_weights()
            self.adopt(self.object)
        return self

    def adopt(self, layer: Any) -> None:
        """Puts `layer`, which is built, in the place of the object."""
        self.object = layer
        case = self.case
        keys = {case.slots[key].argument: key for key in case.keys("weight", "state")}
        for name, key in keys.items():
            if layout := self.target.layout_of(name):
                shape = case.values[key].shape
                self._places[key] = _places(name, layout, shape)
        pairs = self._pair(list(keys), self.weights())
        declared = [(n, self.arranged(keys[n], case.values[keys[n]]).shape) for n in pairs[0]]
        found = [(weight.name, tuple(weight.shape)) for weight in pairs[1]]
        if [shape for _, shape in declared] != [shape for _, shape in found]:
            raise Violation(f"The spec declares the weights {declared}, but found {found}.")
        self.variables = {keys[name]: weight for name, weight in zip(*pairs, strict=True)}
        self.remember_state()

    def _pair(self, names: list[str], weights: list[Variable]) -> tuple[list[str], list[Variable]]:
        """Puts the spec's weights and the target's in the same order."""
        given = self.target.weights
        if given is None:
            return names, weights
        if missing := [name for name in names if name not in given]:
            raise Violation(f"The adapter's `weights` leave out {missing}.")
        if not isinstance(given, Mapping):
            return sorted(names, key=given.index), weights
        by_name = {weight.name: weight for weight in weights}
        by_name |= {getattr(w, "path", "").partition("/")[2]: w for w in weights}
        wanted = [self.target.weight_name(name) for name in names]
        if absent := [name for name in wanted if name not in by_name]:
            raise Violation(f"It has no weights {absent}, only {[w.name for w in weights]}.")
        chosen = [by_name[name] for name in wanted]
        return names, chosen + [w for w in weights if w.trainable and id(w) not in map(id, chosen)]

    def arranged(self, key: str, value: Array) -> Array:
        """Puts one of the case's arrays in the target's layout."""
        return value.ravel()[self._places[key]] if key in self._places else value

    def as_in_the_spec(self, key: str, value: Array) -> Array:
        if key not in self._places or value.shape != self._places[key].shape:
            return value
        order = np.argsort(self._places[key], axis=None)
        return value.ravel()[order].reshape(self.case.values[key].shape)

    def load(self) -> Self:
        """Assigns the case's weights."""
        with self.scope():
            for key, variable in self.variables.items():
                variable.assign(self.arranged(key, self.case.values[key]).astype(variable.dtype))
        self.remember_state()
        return self

    def state(self) -> Values:
        return {key: self.as_in_the_spec(key, v.numpy()) for key, v in self.variables.items()}

    def typed(self, key: str, value: Array) -> Array:
        """Gives an input the dtype in which a model under this policy would pass it."""
        is_float = self.case.slots[key].role == "float"
        return value.astype(self.policy.numpy_dtype) if is_float else value

    def tensors(self, values: Mapping[str, Array] | None = None) -> Tensors:
        given = self.case.inputs if values is None else values
        return {key: self.framework.tensor(self.typed(key, value)) for key, value in given.items()}

    def sources(self, tensors: Tensors) -> Tensors:
        """All that gets a gradient."""
        return {key: tensors[key] for key in self.case.keys("float")} | self.trainable()

    def sizes(self) -> dict[str, Any]:
        """The arguments that the adapter works out from the case's sizes."""
        return {
            argument: self.case.names[rule] if isinstance(rule, str) else self.case.ask(rule)
            for argument, rule in self.target.sizes.items()
        }

    def callee(self) -> Callable[..., Any]:
        """The function whose parameters take the tensors."""
        if self.target.call:
            return functools.partial(self.target.call, None)
        is_function = self.object is None
        return self.takes_options(self.target.implementation) if is_function else self.forward()

    def forward(self) -> Callable[..., Any]:
        method: Callable[..., Any] = self.object
        return method

    def call_arguments(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Splits a call's arguments into positional ones and keywords with the target's names."""
        spec, target = self.case.spec, self.target
        given = {name: value for name, value in arguments.items() if value is not None}
        leading = next(iter(spec.tensors), None)
        is_first = self.object is not None or leading == next(iter(spec.parameters), None)
        positional = [given.pop(leading)] if leading in given and is_first else []
        if spec.is_stand_in and given:  # A target and its reference may name them differently.
            taken = parameters_of(self.callee())
            names = list(given)
            last = max((i for i, n in enumerate(names) if target.name(n) not in taken), default=-1)
            positional += [given.pop(name) for name in names[: last + 1]]
        if self.object is None:
            return positional, target.renamed(given | self.options) | self.sizes()
        renamed = {target.name(name) or name: value for name, value in given.items()}
        return positional, renamed | self.call_options()

    def call_options(self) -> dict[str, Any]:
        """The call's arguments that are not tensors, under the target's names."""
        return self.target.renamed(self.case.call_options)

    def invoke(self, held: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `held`, the object or a copy of it, in the adapter's way."""
        function = self.target.implementation if held is None else held
        if self.target.call:
            return self.target.call(function, *args, **kwargs)
        return function(*args, **kwargs)

    def flat(self, outputs: Any) -> list[Any]:
        returns = self.case.spec.returns
        may_be_several = not returns or returns.is_list or self.case.spec.is_stand_in
        several = isinstance(outputs, list | tuple) and may_be_several
        return list(outputs) if several else [outputs]

    def forward_and_backward(self, tensors: Tensors, cotangents: list[Any] | None) -> Tensors:
        return self.framework.forward_and_backward(self, tensors, cotangents)

    def observed(self, result: Tensors) -> Observed:
        array = self.framework.array
        return Observed(
            outputs=[array(output) for output in result["outputs"]],
            masks=[None if mask is None else array(mask) for mask in result["masks"]],
            state=self.state(),
            gradients={k: self.as_in_the_spec(k, array(v)) for k, v in result["gradients"].items()},
        )

    @functools.cached_property
    def run(self) -> Run:
        """Runs it in the framework's usual way."""
        return self.framework.usual(self)


class Through:
    """A run of `step`, which is the subject's `forward_and_backward` in some wrapping."""

    def __init__(
        self, subject: Subject, step: Callable[[Tensors, Any], Tensors], way: str = ""
    ) -> None:
        self.subject, self.step, self.way = subject, step, way

    def __call__(self, values: Values, cotangents: list[Array] | None) -> Observed:
        subject = self.subject
        subject.latest = Call(values, cotangents, self.way)
        with subject.scope():
            given = None if cotangents is None else [*map(subject.framework.tensor, cotangents)]
            return subject.observed(self.step(subject.tensors(values), given))


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Empty for a function written in C, which has no signature."""
    kind: Any = function.func if isinstance(function, functools.partial) else function
    if inspect.isclass(kind) and inspect.isfunction(type(kind).__call__):  # Its metaclass's.
        given: Any = function if kind is not function else functools.partial(kind)
        function = functools.partial(kind.__init__, None, *given.args, **given.keywords)
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _places(name: str, layout: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """For each entry of the target's weight, the index of the spec's entry."""
    indices = np.arange(np.prod(shape, dtype=int))
    places = np.asarray(layout(indices.reshape(shape)))
    if not np.array_equal(np.sort(places, axis=None), indices):
        raise Violation(f"The adapter's layout for {name} must only move entries about.")
    return places.astype(int)
