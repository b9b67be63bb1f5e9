"""Reads a training step's peak memory, and the error of its gradients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import timing
from benchmarks.memory.workloads import MIB, Workload


@dataclasses.dataclass(frozen=True)
class Reading:
    """One variant in one mode.

    Attributes:
        peak: The rise in memory during a step, in MiB.
        activations: The same, less the gradients that the step returns.
        error: The norm of the gradients' difference from the first variant's, over their norm.
    """

    peak: float
    activations: float
    error: float


def flat_gradients(workload: Workload, step: Callable[[], list[Any]]) -> Any:
    """Returns one step's gradients as a vector, and puts seeds and statistics back."""
    state = [(v, v.numpy()) for v in workload.variables if not v.trainable]
    gradients = step()[1:]
    for variable, value in state:
        variable.assign(value)
    return np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in gradients])


def relative_error(found: Any, expected: Any) -> float:
    """Returns the norm of the difference over the norm of `expected`."""
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _read(
    device: str, make: Callable[[], Workload], names: Sequence[str] | None, jit_compile: bool
) -> dict[str, Reading]:
    keras.utils.set_random_seed(0)
    workload = make()
    start = [(v, v.numpy()) for v in workload.variables if not v.trainable]
    readings, expected = {}, None
    for name in names or workload.variants:
        for variable, value in start:
            variable.assign(value)
        step = workload.step(name, jit_compile=jit_compile)
        gradients = flat_gradients(workload, step)
        expected = gradients if expected is None else expected
        peak = timing.peak_mib(step, device)
        error = relative_error(gradients, expected)
        readings[name] = Reading(peak, peak - gradients.nbytes / MIB, error)
    return readings


def read(
    make: Callable[[], Workload], *, jit_compile: bool, names: Sequence[str] | None = None
) -> dict[str, Reading]:
    """Measures the named variants, by default all."""
    readings: dict[str, Reading] = timing.where_memory_shows(_read, make, names, jit_compile)
    return readings
