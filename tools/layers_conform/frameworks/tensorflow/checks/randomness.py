"""Checks a random layer that has no spec on unknown sizes, and in `fit`."""

import functools
from typing import Any

from layers_conform.cases.axes import free_axes
from layers_conform.cases.case import Case
from layers_conform.frameworks.tensorflow import modes
from layers_conform.seam.subject import Run
from layers_conform.trial import Trial
from layers_conform.unspecified.noise import is_fresh, ones_like, require_finite


def check(trial: Trial) -> None:
    if not trial.spec.is_stand_in:
        return
    for_cases = functools.partial(trial.for_cases, rules={"training": True})
    with trial.circumstance("traced for unknown sizes"):
        for_cases(1, functools.partial(is_fresh, trial, mode=_on_unknown_sizes))
    with trial.circumstance("in fit"):
        for_cases(1, functools.partial(_fits, trial))


def _on_unknown_sizes(subject: Any) -> Run:
    return modes.traced_once(subject, subject.symbolic_inputs(free_axes(subject.case)))


def _fits(trial: Trial, case: Case) -> None:
    subject = trial.loaded(case)
    require_finite(trial, modes.fit(subject)(case.inputs, ones_like(case, subject.run)))
