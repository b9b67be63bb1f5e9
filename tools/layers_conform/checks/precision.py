"""Checks values, gradients and dtypes in float64 and in 16 bits."""

import contextlib
import functools

from layers_conform.cases.case import Case
from layers_conform.cases.hard import harder_values
from layers_conform.cases.precision import (
    FLOAT32,
    FLOAT64,
    MIXED_BFLOAT16,
    MIXED_FLOAT16,
    NARROWED_FLOAT64,
    Policy,
    largest,
)
from layers_conform.cases.reference import evaluate_checked, evaluate_derived
from layers_conform.comparing.agreement import agree_if_defined, run_and_compare
from layers_conform.comparing.refusals import (
    unless_declined,
)
from layers_conform.errors import Unsuitable, Violation
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    spec = trial.spec
    is_exact = spec.reference_roundoff < FLOAT32.roundoff
    # Keras's policy promises float64 throughout. Elsewhere, kernels mostly compute in float32.
    is_promised = trial.is_keras and not (trial.has_a_plain_version and spec.kind == "function")
    if (
        is_promised
        and spec.self_referential
        and not is_exact
        and trial.framework.name == "tensorflow"
    ):
        raise Violation("In float64 it fails, or loses digits as if it computed in float32.")
    widest = FLOAT64 if is_promised and is_exact else NARROWED_FLOAT64
    for policy in (widest, MIXED_FLOAT16, MIXED_BFLOAT16):
        with trial.circumstance(trial.words_for(policy)):
            trial.for_cases(trial.fewer_if_random(6), functools.partial(_agrees, trial, policy))


def _agrees(trial: Trial, policy: Policy, case: Case) -> None:
    evaluate_checked(case)
    trial.case = rounded = policy.rounded(case)
    expected = evaluate_derived(rounded)
    if max(map(largest, expected.outputs)) > policy.largest / 64:
        raise Unsuitable
    with unless_declined(trial, policy.compute_dtype):
        subject = trial.loaded(rounded, policy)
        for key, variable in subject.variables.items() if trial.is_keras else ():
            dtype = variable.dtype
            trial.require(dtype == policy.wide_dtype, f"{key} is stored as {dtype}.")
        run_and_compare(trial, subject, subject.run, expected, gradients=True)
    # Over one element, `x * a - mean * a` cancels in a way that no perturbation shows.
    if not trial.is_keras and 1 in next(iter(case.inputs.values())).shape[1:]:
        return
    for harder in harder_values(case):
        if "a large scale" in harder.note:  # Its squares overflow float16.
            with contextlib.suppress(Unsuitable):
                agree_if_defined(trial, harder, policy, (subject, subject.run))
