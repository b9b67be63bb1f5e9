"""Checks values and gradients in each way of compiling."""

import functools

from layers_conform.comparing.agreement import agree
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    for words, mode in trial.framework.compiled.items():
        with trial.circumstance(words):
            body = functools.partial(agree, trial, mode=mode, gradients=True)
            trial.for_cases(trial.fewer_if_random(3 if trial.thorough else 1), body)
