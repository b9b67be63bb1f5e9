"""Times the variants of one work in turn, and reads their memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks import resident
from benchmarks.backends.steps import training_step
from benchmarks.backends.works import WORKS

_LEAST_ROUNDS, _LEAST_SECONDS = 3, 3.0
_LONG_SECONDS = 10.0  # A step that takes so long is measured once.


def _steps(name: str) -> dict[str, Callable[[], Any]]:
    work = WORKS[name]()
    return {
        variant: training_step(call, work.inputs, work.variables, mean=work.mean, shape=work.shape)
        for variant, call in work.variants.items()
    }


def _timed(step: Callable[[], Any]) -> float:
    before = time.perf_counter()
    step()
    return time.perf_counter() - before


def seconds(name: str) -> dict[str, tuple[float, float]]:
    """Returns each variant's median, and how much longer its first step took, with compiling.

    They take turns, so a slow spell reaches them all.
    """
    steps = _steps(name)
    firsts = {variant: _timed(step) for variant, step in steps.items()}
    rounds = [[*map(_timed, steps.values())]]
    while max(rounds[0]) < _LONG_SECONDS and (
        len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds)) < _LEAST_SECONDS
    ):
        rounds.append([*map(_timed, steps.values())])
    medians = zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True)
    return {variant: (median, firsts[variant] - median) for variant, median in medians}


def peaks(name: str) -> dict[str, float]:
    """Returns each variant's rise in memory during a step, in MiB, its gradients included."""
    steps = _steps(name)
    readings = {
        variant: 3 if _timed(step) < _LONG_SECONDS / 5 else 1 for variant, step in steps.items()
    }
    return {variant: resident.peak_mib(step, readings[variant]) for variant, step in steps.items()}
