"""Reads a training step's peak memory, on Linux, and the error of its gradients."""

import ctypes
import dataclasses
import multiprocessing
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from benchmarks.memory.workloads import MIB, Workload

# By default freed tensors stay with the process, and its size shows almost nothing.
_RETURN_FREED_MEMORY = {"TF_ENABLE_ONEDNN_OPTS": "0", "MALLOC_MMAP_THRESHOLD_": "8192"}
_READINGS = 3


@dataclasses.dataclass(frozen=True)
class Reading:
    """One variant in one mode.

    Attributes:
        peak: The rise in resident memory during a step, in MiB.
        activations: The same, less the gradients that the step returns.
        error: The norm of the gradients' difference from the first variant's, over their norm.
    """

    peak: float
    activations: float
    error: float


def _status_mib(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def _peak_mib(step: Callable[[], Any]) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # Else the step hides in what the compiler has freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_mib("VmRSS")
    step()
    return _status_mib("VmHWM") - before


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
    make: Callable[[], Workload], names: Sequence[str] | None, jit_compile: bool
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
        peak = float(np.median([_peak_mib(step) for _ in range(_READINGS)]))
        error = relative_error(gradients, expected)
        readings[name] = Reading(peak, peak - gradients.nbytes / MIB, error)
    return readings


def read(
    make: Callable[[], Workload], *, jit_compile: bool, names: Sequence[str] | None = None
) -> dict[str, Reading]:
    """Measures the named variants, by default all, in a new process."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, _RETURN_FREED_MEMORY), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_read, make, names, jit_compile).result()
