"""Times the variants of one work in turn, and reads their memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks import resident
from benchmarks.backends.steps import training_step
from benchmarks.backends.works import WORKS

_LEAST_ROUNDS, _LEAST_SECONDS = 3, 3.0


def _steps(name: str) -> dict[str, Callable[[], Any]]:
    work = WORKS[name]()
    steps = {
        variant: training_step(function, work.inputs, work.variables, mean=work.mean)
        for variant, function in work.variants.items()
    }
    for step in steps.values():
        step()
    return steps


def seconds(name: str) -> dict[str, float]:
    """Returns each variant's median. They take turns, so a slow spell reaches them all."""
    steps, start, rounds = _steps(name), time.perf_counter(), 0
    times: dict[str, list[float]] = {variant: [] for variant in steps}
    while rounds < _LEAST_ROUNDS or time.perf_counter() - start < _LEAST_SECONDS:
        rounds += 1
        for variant, step in steps.items():
            before = time.perf_counter()
            step()
            times[variant].append(time.perf_counter() - before)
    return {variant: statistics.median(found) for variant, found in times.items()}


def peaks(name: str) -> dict[str, float]:
    """Returns each variant's rise in memory during a step, in MiB, its gradients included."""
    return {variant: resident.peak_mib(step) for variant, step in _steps(name).items()}
