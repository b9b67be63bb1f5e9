"""Checks outputs, masks and new state on ordinary inputs."""

from layers_conform.comparing.agreement import agree
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    count = trial.fewer_if_random(40 if trial.thorough else 20)
    trial.for_cases(count, lambda case: agree(trial, case))
