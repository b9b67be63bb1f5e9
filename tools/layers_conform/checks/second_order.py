"""Checks gradients of gradients."""

from layers_conform.cases.case import Case
from layers_conform.comparing.curvature import Curvature
from layers_conform.comparing.refusals import unless_declined
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    def body(case: Case) -> None:
        curvature = Curvature(trial, case)
        with unless_declined(trial, "second derivatives"):
            found = trial.framework.penalty_gradients(curvature.subject, curvature.penalty)
        curvature.compare_all(found)

    trial.for_cases(6, body)
