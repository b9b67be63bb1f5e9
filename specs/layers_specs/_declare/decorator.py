"""The `@spec` decorator: everything about a spec that its docstring cannot say."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from hypothesis import strategies as st

from layers_specs._declare.kit import Situations

Definition = TypeVar("Definition", bound=Callable[..., Any])
Rules = Mapping[str, Any]
Code = Callable[..., Any] | Situations | str
Trigger = Rules | Code


def choice(*values: Any) -> st.SearchStrategy[Any]:
    """Draws one of `values`. Put the simplest first: failures shrink towards it."""
    return st.sampled_from(values)


@dataclasses.dataclass(frozen=True)
class Hard:
    """Difficult float32 inputs, and the accuracy that the docstring promises on them.

    Attributes:
        cases: Rules that replace those of the spec's `cases`.
        atol: With `rtol`, holds every element to `atol + rtol * abs(reference)`. If both are
            0, the tolerance follows from the case's conditioning as usual.
        rtol: See `atol`.
    """

    cases: Rules
    _: dataclasses.KW_ONLY
    atol: float = 0.0
    rtol: float = 0.0


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The arguments of one `@spec`."""

    cases: Rules
    raises: Mapping[str, Trigger | Sequence[Trigger]]
    accepts: Mapping[str, Code | Sequence[Code]]
    hard: Mapping[str, Hard]
    bounded: Sequence[str]
    ensures: Mapping[str, Callable[..., Any]]
    gradient: str | Callable[..., Any]
    random: bool
    wide_output: bool
    rounding_gain: float | Callable[..., float]
    takes_mask: bool | Callable[..., bool]
    causal: bool | Callable[..., bool]
    whole_batch: bool | Callable[..., bool]
    laws: Mapping[str, str | Sequence[str]]
    probes: Callable[..., Mapping[str, Any]] | None
    utility: bool
    exceptions: Mapping[str, str]
    target: str | None


def spec(
    *,
    cases: Rules | None = None,
    raises: Mapping[str, Trigger | Sequence[Trigger]] | None = None,
    accepts: Mapping[str, Code | Sequence[Code]] | None = None,
    hard: Mapping[str, Hard] | None = None,
    bounded: Sequence[str] = (),
    ensures: Mapping[str, Callable[..., Any]] | None = None,
    gradient: Literal["numeric", "none"] | Callable[..., Any] = "numeric",
    random: bool = False,
    wide_output: bool = False,
    rounding_gain: float | Callable[..., float] = 1.0,
    takes_mask: bool | Callable[..., bool] = True,
    causal: bool | Callable[..., bool] = False,
    whole_batch: bool | Callable[..., bool] = False,
    laws: Mapping[str, str | Sequence[str]] | None = None,
    probes: Callable[..., Mapping[str, Any]] | None = None,
    utility: bool = False,
    exceptions: Mapping[str, str] | None = None,
    target: str | None = None,
) -> Callable[[Definition], Definition]:
    """Marks a function, or a subclass of `Layer`, `Loss` or `Metric`, as a spec.

    Every function given here asks for what it needs by parameter name: any argument,
    dimension or other name in `cases`. The keys of `raises`, `accepts`, `hard`, `ensures` and
    `laws` quote the docstring, which ties each to its clause.

    Args:
        cases: A rule for each name that should vary: a Hypothesis strategy, a constant, or a
            function that returns either. A name is an argument, a dimension of a shape pattern,
            or a helper that other rules ask for. A tensor's function may also ask for `rng` and
            `shape`, and returns its values. Without a rule, an argument keeps its default, a
            dimension is small, and a `Float` tensor is standard normal. An instance of a `Layer`
            spec stands for that layer.
        raises: For each `Raises` entry, one or more triggers: rules that replace those of
            `cases`, or a function to run. That function asks instead for any spec by its name,
            and gets its implementation; for `target`, the implementation being judged; or for
            `kit`, a `Kit`. A string of code also works, and runs as an example does.
        accepts: Functions like those of `raises` that come close to a refusal, and must run
            without an error.
        hard: Difficult inputs beyond the generic ones.
        bounded: The `Float` tensors that are defined only on what their rules give, as
            probabilities are. The generic hard inputs scale and shift all the others.
        ensures: Conditions that hold for every result. Each may also ask for `outputs`.
        gradient: `"numeric"` if it is the reference's derivative, or `"none"`. A function spec
            with a custom gradient gives a function that may also ask for `cotangent` and returns
            `{argument: gradient}`; a layer defines the method `gradient`.
        random: Whether a function spec samples. Its reference draws from
            `np.random.default_rng(seed)`, and outputs are compared in distribution. A random
            layer defines `draw_noise` and `recover_noise` instead.
        wide_output: Whether `Float` outputs are at least float32, whatever the inputs are.
        rounding_gain: How many times larger than the outputs the terms are that cancel on the way,
            where no change of the inputs shows it. It widens the tolerance in float32 and float64.
        takes_mask: The cases in which the documented `mask` is allowed.
        causal: The cases in which no output depends on later inputs along axis 1.
        whole_batch: The cases in which a layer on replicas acts as it would on their joined
            batches. In the others, each replica's outputs are those of its own batch.
        laws: For a higher-order spec, the law or laws behind each quoted clause. The basic ones
            are `"same_values"`, `"same_gradients"`, `"state_updated_once"` and `"recomputes"`.
            Each of the others names a situation in which those hold too: `"masks"`, `"losses"`,
            `"logits"`, `"closures"`, `"sparse_gradients"`, `"weight_updates"`, `"any_arguments"`,
            `"second_order"`, `"unbuilt"`, `"inherited_training"`, `"mixed_precision"`,
            `"replicas"`, `"nesting"`, `"bare_logits"` and `"python_state"`. `"stands_in"` says that
            a wrapper of one layer has its name, attributes and weight files, and
            `"keeps_no_activations"` that it saves memory.
        probes: For `laws`, maps a factory of probe blocks to the spec's arguments, as in
            `lambda block: {"layer": block()}`. A probe block keeps its input's shape.
        utility: Whether it has no maths of its own, so that only its signature, examples and
            `Raises` are checked.
        exceptions: For each check that cannot hold, the reason. Reports show it as skipped.
        target: The implementation, as `"module:name"`. `--target` overrides it.
    """
    declaration = Declaration(
        cases=cases or {},
        raises=raises or {},
        accepts=accepts or {},
        hard=hard or {},
        bounded=bounded,
        ensures=ensures or {},
        gradient=gradient,
        random=random,
        wide_output=wide_output,
        rounding_gain=rounding_gain,
        takes_mask=takes_mask,
        causal=causal,
        whole_batch=whole_batch,
        laws=laws or {},
        probes=probes,
        utility=utility,
        exceptions=exceptions or {},
        target=target,
    )

    def declare(definition: Any) -> Any:
        declared: Any = definition if inspect.isclass(definition) else _taking_lists(definition)
        declared.__declaration__ = declaration
        return declared

    return declare


def _taking_lists(reference: Callable[..., Any]) -> Callable[..., Any]:
    """Lets examples pass nested lists of numbers to a reference that is written for arrays."""

    def convert(value: Any) -> Any:
        if isinstance(value, list) and value and not isinstance(value[0], np.ndarray):
            array = np.asarray(value)
            return array if array.dtype.kind in "biuf" else value
        return value

    @functools.wraps(reference)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return reference(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})

    return wrapper
