"""Reads a step's peak memory from Linux. It imports no framework, so any can use it."""

import contextlib
import ctypes
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

# By default freed tensors stay with the process, and its size shows almost nothing.
_RETURN_FREED_MEMORY = {"TF_ENABLE_ONEDNN_OPTS": "0", "MALLOC_MMAP_THRESHOLD_": "8192"}
# Otherwise PyTorch spends most of a step on page faults. TensorFlow with oneDNN keeps its own pool.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_SETTLING_SECONDS = 0.2  # JAX frees the last step's memory on another thread.


@contextlib.contextmanager
def new_process(*, for_memory: bool) -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *arguments)`, which runs it in one new process."""
    settings = _RETURN_FREED_MEMORY if for_memory else _KEEP_FREED_MEMORY
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, settings):
            pool.submit(int).result()
        yield lambda *call: pool.submit(*call).result()


def peak_mib(step: Callable[[], Any], readings: int = 3) -> float:
    """Returns the median rise in resident memory during `step`, in a process `for_memory`."""
    return statistics.median(_rise(step) for _ in range(readings))


def _rise(step: Callable[[], Any]) -> float:
    time.sleep(_SETTLING_SECONDS)
    ctypes.CDLL(None).malloc_trim(0)  # Else the step hides in what the compiler has freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_mib("VmRSS")
    step()
    return _status_mib("VmHWM") - before


def _status_mib(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024
