"""Checks that a call depends on its own arguments and the declared state, and on no other call."""

import copy
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from layers_conform.cases.axes import free_axes
from layers_conform.cases.case import Case
from layers_conform.cases.drawing import MASK_KIND, another_batch, size_of
from layers_conform.cases.growing import derived, has_the_same_weights
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked, evaluate_derived
from layers_conform.comparing.agreement import run_and_compare
from layers_conform.comparing.refusals import is_deliberate, is_documented
from layers_conform.comparing.repetition import require_same_run
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.errors import Unsuitable
from layers_conform.seam.framework import eager
from layers_conform.seam.subject import Observed, Subject, Through
from layers_conform.trial import Trial
from layers_specs import Array, choice


def check(trial: Trial) -> None:
    rules = {MASK_KIND: choice("holes", "padding")} if trial.spec.mask else {}
    count = trial.count(quick=2, library=2, other=2 if trial.framework.usually_compiles else 10)
    trial.for_cases(count, lambda case: _forgets_other_calls(trial, case), rules=rules)


def _forgets_other_calls(trial: Trial, case: Case) -> None:
    """One instance takes a series of calls, and each must give what a new instance gives."""
    expected, cotangents = evaluate_checked(case), None
    if case.spec.differentiable:
        cotangents = random_cotangents(case, expected, FLOAT32)
    variants, pinned = {}, trial.target.cases
    for variant in (*_without_something(case, pinned), *_with_something_else(case, pinned)):
        with trial.if_suitable():
            variants[variant] = _on_a_new_instance(trial, variant)
    trial.case = case
    subject = trial.subject(case).build()
    first, calls = _call(subject, case, cotangents), ["an ordinary call"]
    for variant, alone in variants.items():
        trial.case = variant
        with trial.circumstance(f"after {', '.join(calls)}, compared with a new instance"):
            require_same_run(trial, _call(subject, variant), alone)
        calls.append(f"one {variant.note}")
    trial.case = case
    with trial.circumstance(f"after {', '.join(calls)}, compared with the first"):
        require_same_run(trial, _call(subject, case, cotangents), first)
    if cotangents:
        with trial.circumstance("called a second time before its backward pass"):
            _is_shared_safely(trial, subject, cotangents, first)
    if not (case.spec.declared.random or case.spec.self_referential):
        # What a whole class or module remembers, a new instance would remember too.
        trial.case = other = another_batch(case)
        _prepare(subject, other)
        with trial.circumstance("after calls on other values"):
            run_and_compare(trial, subject, eager(subject), evaluate_derived(other))


def _on_a_new_instance(trial: Trial, variant: Case) -> Observed:
    """A variant may break a rule between arguments, which references seldom check."""
    evaluate_derived(variant)
    trial.case = variant
    try:
        return _call(trial.subject(variant).build(), variant)
    except Exception as error:
        if isinstance(error, ValueError) or is_documented(trial, error) or is_deliberate(error):
            raise Unsuitable(f"It refuses a call {variant.note}.") from error
        raise


def _without_something(case: Case, pinned: Container[str]) -> Iterator[Case]:
    spec = case.spec
    given = dict.fromkeys(case.slots[key].argument for key in case.inputs)
    for name in given:
        is_optional = name not in case.rules if name == "mask" else spec.is_optional(name)
        if is_optional and name not in pinned:
            slots = {key: slot for key, slot in case.slots.items() if slot.argument != name}
            values = {key: case.values[key] for key in slots}
            without = case.replace(slots=slots, values=values, note=f"without `{name}`")
            if name not in case.rules or _is_defined(without):
                yield without
    for name in case.call_options:
        parameter = spec.call_options[name]
        if parameter and parameter.default is not parameter.empty and name not in pinned:
            rules = {key: rule for key, rule in case.rules.items() if key != name}
            yield case.replace(rules=rules, note=f"without `{name}`")


def _is_defined(case: Case) -> bool:
    """A reference need not cope with the lack of a tensor that its rule always gives."""
    try:
        evaluate_derived(case)
    except (Unsuitable, TypeError, AttributeError):
        return False
    return True


def _with_something_else(case: Case, pinned: Container[str]) -> Iterator[Case]:
    yield another_batch(case).replace(note="with other values")
    if case.keys("weight"):
        yield case.mapped(lambda weight: weight / 2, "weight").replace(note="with other weights")
    if case.spec.kind == "layer" and "training" not in case.rules:
        yield case.replace(training=not case.training, note=f"with training={not case.training}")
    if free := {axis for axis in free_axes(case) if axis[0] not in pinned}:
        larger = derived(case, {axis: 2 * size_of(case, axis) for axis in free}, "on other sizes")
        if has_the_same_weights(case, larger):
            yield larger


def _prepare(subject: Subject, case: Case) -> None:
    """Gives `instance` the case's weights, and the same seeds every time."""
    subject.case = case
    subject.restore_state()
    subject.load()
    if case.spec.declared.random:
        subject.reseed()


def _call(subject: Subject, case: Case, cotangents: list[Array] | None = None) -> Observed:
    _prepare(subject, case)
    # A copy, or a target that reuses its buffer would change the earlier result to match.
    return copy.deepcopy(eager(subject)(case.inputs, cotangents))


def _is_shared_safely(
    trial: Trial, subject: Subject, cotangents: list[Array], first: Observed
) -> None:
    """A layer that a model uses twice must not keep one call's values for the other's gradient."""
    case = subject.case
    if any(not np.array_equal(value, case.values[key]) for key, value in first.state.items()):
        return
    _prepare(subject, case)
    others = subject.tensors(another_batch(case).inputs)

    def step(tensors: Any, incoming: Any) -> Any:
        def between() -> None:
            subject.apply(others, training=case.training)

        return trial.framework.forward_and_backward(subject, tensors, incoming, between)

    require_same_run(trial, Through(subject, step)(case.inputs, cotangents), first)
