"""Times the variants of one work in turn, and reads their memory."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks import resident
from benchmarks.backends.steps import Step, training_step
from benchmarks.backends.works import NOT_TIMED, WORKS

_LEAST_ROUNDS, _LEAST_SECONDS = 3, 3.0
_LONG_SECONDS = 2.0  # The memory of a step that takes so long is read once.


def _steps(name: str) -> dict[str, Step]:
    work = WORKS[name]()
    return {
        variant: training_step(call, work.inputs, work.variables, mean=work.mean, shape=work.shape)
        for variant, call in work.variants.items()
    }


def _timed(step: Callable[[], Any]) -> float:
    before = time.perf_counter()
    step()
    return time.perf_counter() - before


def seconds(name: str) -> dict[str, tuple[float | None, float | None]]:
    """Returns each variant's median, and the time to trace and compile it.

    They take turns, so a slow spell reaches them all. The order is shuffled, since a step that
    follows a large one finds the caches cold and its memory given back to the system.
    """
    steps = _steps(name)
    compiling = [_timed(step.compile) if step.compile else None for step in steps.values()]
    if name in NOT_TIMED:
        return {variant: (None, each) for variant, each in zip(steps, compiling, strict=True)}
    for step in steps.values():
        step.run()
    rounds: list[list[float]] = []
    shuffler = random.Random(0)
    while len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds)) < _LEAST_SECONDS:
        times = {name: _timed(steps[name].run) for name in shuffler.sample([*steps], len(steps))}
        rounds.append([times[name] for name in steps])
    medians = map(statistics.median, zip(*rounds, strict=True))
    return dict(zip(steps, zip(medians, compiling, strict=True), strict=True))


def peaks(name: str) -> dict[str, float]:
    """Returns each variant's rise in memory during a step, in MiB, its gradients included."""
    steps = {variant: step.run for variant, step in _steps(name).items()}
    readings = {
        variant: 3 if _timed(step) < _LONG_SECONDS else 1 for variant, step in steps.items()
    }
    return {variant: resident.peak_mib(step, readings[variant]) for variant, step in steps.items()}
