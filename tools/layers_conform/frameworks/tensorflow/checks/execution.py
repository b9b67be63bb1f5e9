"""Checks a step of `fit`, and the ops that a target keeps for a GPU."""

import contextlib

from layers_conform.cases.case import Case
from layers_conform.cases.hard import harder_values
from layers_conform.cases.precision import (
    FLOAT32,
)
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.agreement import agree, agree_if_defined, run_and_compare
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.errors import Unsuitable
from layers_conform.frameworks.tensorflow import modes
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    spec = trial.spec
    if trial.thorough and (spec.differentiable or spec.kind == "metric"):
        is_score = spec.kind in ("loss", "metric")
        with trial.circumstance("in fit"):
            trial.for_cases(
                2 if spec.mask else 1,
                lambda case: agree(trial, case, mode=modes.fit, gradients=not is_score),
                where=_suits_fit,
            )
    if trial.thorough:
        with trial.circumstance("as traced for a GPU"):
            _device_routes(trial)


def _device_routes(trial: Trial) -> None:
    """Judges the code that a target keeps for accelerators, if it has any."""

    def branches(case: Case) -> bool:
        with contextlib.suppress(Unsuitable):
            expected, cotangents = evaluate_checked(case), None
            if case.spec.differentiable:
                cotangents = random_cotangents(case, expected, FLOAT32)
            subject = trial.loaded(case)
            return modes.depends_on_the_device(subject, cotangents)
        return False

    def body(case: Case) -> None:
        if not branches(case):
            raise Unsuitable
        trial.case = case = FLOAT32.rounded(case)
        subject = trial.loaded(case)
        run = modes.as_for_a_gpu(subject)
        run_and_compare(trial, subject, run, evaluate_checked(case), gradients=True)
        for harder in harder_values(case):
            with contextlib.suppress(Unsuitable):
                agree_if_defined(trial, harder, FLOAT32, (subject, run))

    if any(map(branches, trial.search(3).varied(3, lambda _: True))):
        trial.for_cases(4, body)


def _suits_fit(case: Case) -> bool:
    if case.spec.kind in ("function", "layer"):
        return case.training or case.spec.kind == "function"
    return case.values["y_pred"].ndim > 1 and evaluate_checked(case).outputs[0].ndim == 0
