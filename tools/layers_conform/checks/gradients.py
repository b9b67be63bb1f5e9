"""Checks the gradients for inputs and weights."""

from layers_conform.comparing.agreement import agree
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    trial.for_cases(16 if trial.thorough else 8, lambda case: agree(trial, case, gradients=True))
