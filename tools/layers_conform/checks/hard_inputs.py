"""Checks values of extreme scale, degenerate shapes, and a spec's own hard cases."""

import contextlib

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.hard import harder_shapes, harder_values
from layers_conform.cases.precision import FLOAT32, MIXED_BFLOAT16, largest
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.agreement import agree_if_defined
from layers_conform.comparing.refusals import unless_declined
from layers_conform.errors import Errors, Unsuitable, Violation
from layers_conform.seam.framework import eager
from layers_conform.targets import rules_for
from layers_conform.trial import Trial
from layers_specs import Hard

# Where formulas that are written for stability change branch.
_WITH_SLOPES = ("with zeros", "with a large scale")
_PAST_16_BITS = 70_001


def check(trial: Trial) -> None:
    def body(case: Case) -> None:
        evaluate_checked(case)  # What is undefined even here must fail, not be passed over.
        for harder in harder_values(case):
            with contextlib.suppress(Unsuitable):
                _agrees_as_written(trial, harder)
        for harder in harder_shapes(case):
            with contextlib.suppress(Unsuitable), unless_declined(trial, f"a case {harder.note}"):
                _agrees_unless_empty(trial, harder)

    trial.for_cases(trial.fewer_if_random(4), body)
    for quotation, hard in trial.spec.declared.hard.items():
        if _needs_an_absent_argument(trial, hard):
            trial.add_remark(f"The target lacks an argument of the hard case {quotation!r}.")
            continue
        trial.clause = trial.spec.doc.quoted(quotation)
        trial.for_cases(
            trial.fewer_if_random(6),
            lambda case, hard=hard: _keeps_promise(trial, case, hard),  # type: ignore[misc]
            rules={**hard.cases, **trial.target.cases},
        )


def _needs_an_absent_argument(trial: Trial, hard: Hard) -> bool:
    usual = rules_for(trial.spec, trial.target)
    absent = [name for name in hard.cases if trial.target.name(name) is None]
    return any(not np.array_equal(hard.cases[name], usual[name]) for name in absent)


def _agrees_as_written(trial: Trial, case: Case) -> None:
    """A compiler's rewriting can hide an overflow, and can cause one."""
    slopes = case.note.startswith(_WITH_SLOPES)
    if trial.framework.usually_compiles and trial.cases:  # The first case is run op by op.
        with contextlib.suppress(Violation):
            return agree_if_defined(trial, case, FLOAT32, slopes=slopes)
    return agree_if_defined(trial, case, FLOAT32, slopes=slopes, mode=eager)


def _agrees_unless_empty(trial: Trial, case: Case) -> None:
    """Outside Keras, few expect an empty batch to work, so only a wrong result is a fault."""
    loud: Errors = (*trial.framework.refusals, IndexError, ZeroDivisionError)
    try:
        agree_if_defined(trial, case, FLOAT32)
    except loud:
        if trial.is_keras or all(value.size for value in case.inputs.values()):
            raise
        trial.add_remark("It raises on an empty batch.")


def _agrees_as_float32_can(trial: Trial, case: Case) -> None:
    """Others compute with integers in float32, and lose a rounding of each. In 16 bits too."""
    smaller = {key: value % _PAST_16_BITS for key, value in case.pick("discrete").items()}
    for policy in (FLOAT32, MIXED_BFLOAT16):
        trial.case = rounded = policy.rounded(case.with_values(smaller))
        expected, words = evaluate_checked(rounded), trial.words_for(policy)
        relative = 8 * (_PAST_16_BITS * FLOAT32.roundoff + policy.roundoff)
        with trial.circumstance(words), unless_declined(trial, f"large integers {words}"):
            outputs = trial.loaded(rounded, policy).run(rounded.inputs, None).outputs
            for found, wanted in zip(outputs, expected.outputs, strict=True):
                trial.close("The output", found, wanted, relative * max(largest(wanted), 1.0))


def _keeps_promise(trial: Trial, case: Case, hard: Hard) -> None:
    if trial.is_borrowed and max(map(largest, case.pick("discrete").values()), default=0) > 2**24:
        return _agrees_as_float32_can(trial, case)
    expected = evaluate_checked(case)
    agree_if_defined(trial, case, FLOAT32)
    if (hard.atol or hard.rtol) and not trial.is_borrowed:
        subject = trial.loaded(case)
        for words, mode in {"": eager, **trial.framework.compiled}.items():
            subject.restore_state()
            with trial.circumstance(words):
                outputs = mode(subject)(case.inputs, None).outputs
                for index, wanted in enumerate(expected.outputs):
                    tolerance, real = hard.atol + hard.rtol * abs(wanted), expected.real(index)
                    trial.close("The output", outputs[index], wanted, tolerance, where=real)
