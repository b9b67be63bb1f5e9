"""Climbs through sizes, and stops before one that would cost too much.

A reference is written to be read, so its cost may grow as a square or a cube of the size.
"""

import contextlib
import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from layers_specs import Array

# A cost that grows faster than a cube is noise in the measurement.
_STEEPEST = 3


class Ladder:
    """Allows one size `seconds` of processor time, and `memory` bytes under `weighing`."""

    def __init__(self, seconds: float, memory: float) -> None:
        self._limits = np.array([seconds, memory])
        self._weighed = 0

    def climb(self, sizes: Sequence[int], step: Callable[[int], int]) -> int:
        """Calls `step` with the rising `sizes` while they look affordable, and returns the last.

        `step` returns the size that it took, which may be larger.
        """
        costs: dict[int, Array] = {}
        for size in sizes:
            if costs and (_predicted(costs, size) > self._limits).any():
                break
            start = time.process_time()
            with _without_collection():
                taken = max(step(size), size)
            costs[taken] = np.array([time.process_time() - start, self._weighed]) + 1e-9
        return max(costs)

    @contextlib.contextmanager
    def weighing(self) -> Iterator[None]:
        """Measures the memory that NumPy takes inside."""
        was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        try:
            yield
            self._weighed = tracemalloc.get_traced_memory()[1] - before
        finally:
            if not was_tracing:
                tracemalloc.stop()


def _predicted(costs: dict[int, Array], size: int) -> Array:
    *earlier, last = costs
    powers = np.array([0, 2])  # The first step's time is mostly that of starting up.
    if earlier:
        rise = np.log(costs[last] / costs[earlier[-1]]) / np.log(last / earlier[-1])
        powers = np.clip(rise, 1, _STEEPEST)
    return np.asarray(costs[last] * (size / last) ** powers)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """One collection of TensorFlow's objects takes longer than most steps."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
