"""Checks inputs and incoming gradients that are not contiguous in memory."""

from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import Expected, evaluate_checked, evaluate_derived
from layers_conform.comparing.agreement import run_and_compare
from layers_conform.comparing.large_paths import for_a_large_case
from layers_conform.comparing.refusals import unless_declined
from layers_conform.comparing.repetition import require_same_run, same_run
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.frameworks.torch.tensors import LAYOUTS, expanded
from layers_conform.seam.subject import Observed, Run, Subject, Tensors, Through
from layers_conform.trial import Trial
from layers_specs import Array


def check(trial: Trial) -> None:
    trial.for_cases(4, lambda case: _in_each_layout(trial, case))
    for_a_large_case(trial, lambda case: _in_each_layout(trial, case))


def _in_each_layout(trial: Trial, case: Case) -> None:
    trial.case = case = FLOAT32.rounded(case)
    expected, subject = evaluate_checked(case), trial.loaded(case)
    for words, layout in LAYOUTS.items():
        # A caller can make its inputs contiguous, but has no say in an incoming gradient.
        with trial.if_suitable(), unless_declined(trial, "strided inputs"):
            _compare(trial, subject, expected, f"with inputs {words}", layout, _as_it_is)
        if case.spec.differentiable:
            _compare(trial, subject, expected, f"with a gradient {words}", _as_it_is, layout)
    with trial.if_suitable(), unless_declined(trial, "strided inputs"):
        _expanded_inputs(trial, case)
    if case.spec.differentiable and all(
        expected.real(i).all() for i in range(len(expected.outputs))
    ):
        _gradient_of_a_sum(trial, subject, expected)


def _as_it_is(tensor: Any) -> Any:
    return tensor


def _arranged(subject: Subject, words: str, of_inputs: Any, of_gradients: Any) -> Run:
    def step(tensors: Tensors, cotangents: Any) -> Tensors:
        given = cotangents and [of_gradients(each.float()) for each in cotangents]
        return subject.forward_and_backward({k: of_inputs(x) for k, x in tensors.items()}, given)

    return Through(subject, step, words)


def _compare(trial: Trial, subject: Subject, expected: Expected, words: str, *layouts: Any) -> None:
    case, strided = subject.case, _arranged(subject, words, *layouts)
    cotangents = random_cotangents(case, expected, FLOAT32) if case.spec.differentiable else None
    with trial.circumstance(words):
        # The reference is slow, so it only settles a doubt.
        if same_run(*_with_the_same_noise(subject, strided, cotangents)):
            trial.note_compared("values")
        else:
            run_and_compare(trial, subject, strided, expected, gradients=True)


def _with_the_same_noise(
    subject: Subject, strided: Run, cotangents: list[Array] | None
) -> tuple[Observed, Observed]:
    """A contiguous run and a strided one."""

    def observe(run: Run) -> Observed:
        subject.restore_state()
        return run(subject.case.inputs, cotangents)

    return observe(subject.run), observe(strided)


def _expanded_inputs(trial: Trial, case: Case) -> None:
    rows = {k: np.broadcast_to(v[:1], v.shape).copy() for k, v in case.inputs.items() if v.ndim > 1}
    trial.case = case = case.with_values(rows, "with equal rows")
    expected = evaluate_derived(case)
    _compare(trial, trial.loaded(case), expected, "with inputs expanded", expanded, _as_it_is)


def _gradient_of_a_sum(trial: Trial, subject: Subject, expected: Expected) -> None:
    trial.case, trial.latest = subject.case, subject
    ones = [np.ones(output.shape) for output in expected.outputs]
    words = "with the gradient of `outputs.sum()`, which is one number expanded"
    with trial.circumstance(words):
        strided = _arranged(subject, words, _as_it_is, expanded)
        due, found = _with_the_same_noise(subject, strided, ones)
        require_same_run(trial, found, due)
