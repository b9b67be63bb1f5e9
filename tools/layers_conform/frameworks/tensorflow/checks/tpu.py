"""Checks that the forward and the backward pass compile for a TPU."""

from layers_conform.frameworks.tensorflow import compiling
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    compiling.compiles(trial, "tpu")
