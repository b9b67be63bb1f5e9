"""Keeps each compiler in a child process, with a time limit and no network."""

import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layers_conform.errors import CannotRun, Violation
from layers_conform.results import DEFAULT_TIMEOUT


@dataclasses.dataclass(frozen=True)
class Chip:
    """An accelerator to compile for.

    Attributes:
        module: One that only the extra installs.
        environment: What must be set before JAX is imported.
    """

    title: str
    device_type: str
    module: str
    environment: Mapping[str, str]


CHIPS = {
    "tpu": Chip(
        "TPU v5e",
        "TPU",
        "libtpu",
        {
            "TPU_ACCELERATOR_TYPE": "v5litepod-4",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "TPU_LOG_DIR": "disabled",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        },
    ),
    "gpu": Chip(
        "H100",
        "GPU",
        "jax_cuda13_plugin",
        # Autotuning needs a device. Without it, XLA may pick tiles for a Triton product that do
        # not compile (openxla/xla#36792), so products go to cuBLAS.
        {"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"},
    ),
}
# Without the first, libtpu asks a cloud metadata address what machine it is on.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "JAX_PLATFORMS": "cpu",
}
_TIME_LIMIT = DEFAULT_TIMEOUT / 2


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a compiler says of one program.

    Attributes:
        memory_bytes: The device memory for its arguments, results and scratch space.
        scratch_bytes: The part of that which holds neither arguments nor results.
        bytes_accessed: Read from or written to the device's memory, with a loop's body once.
        flops: Floating-point operations, counted likewise.
    """

    memory_bytes: int
    scratch_bytes: int
    bytes_accessed: int
    flops: int


class Compiler:
    """One chip's compiler. Its process starts on demand, and again after it has been lost.

    Attributes:
        is_isolated: Whether the process is in an empty network namespace of its own.
    """

    def __init__(self, kind: str) -> None:
        self.chip, self._kind = CHIPS[kind], kind
        if not all(map(importlib.util.find_spec, ("jax", self.chip.module))):
            raise CannotRun(
                f"The {self.chip.title} compiler is not installed. In a clone of layers_lib: "
                f"pip install '.[{kind}-check]'"
            )
        self.is_isolated = False
        self._process: Any = None
        atexit.register(self.stop)

    def compile(self, hlo: bytes, time_limit: float = _TIME_LIMIT) -> Cost:
        """Compiles a serialized HLO module. Raises `Violation` if that fails or takes too long."""
        if self._process is None:
            self._start(max(time_limit, _TIME_LIMIT))
        answer = self._exchange(hlo, time_limit)
        if isinstance(answer, str):
            raise Violation(f"The {self.chip.title} compiler refuses it. {answer[:800]}")
        return Cost(**answer)

    def _start(self, time_limit: float) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed by `stop`.
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("_child.py"), self._kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **_OFFLINE, **self.chip.environment},
        )
        try:
            self.is_isolated = self._exchange(None, time_limit)
        except Violation as failure:  # No fault of the target's.
            raise CannotRun(f"Could not start the compiler. {failure}") from None

    def _exchange(self, hlo: bytes | None, time_limit: float) -> Any:
        process = self._process
        timer = threading.Timer(time_limit, process.kill)
        timer.start()
        try:
            if hlo is not None:
                pickle.dump(hlo, process.stdin)
                process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            self._log.seek(0)
            last_words = "\n".join(self._log.read().decode(errors="replace").splitlines()[-5:])
            timer.join(0.1)  # It ends just after it has killed the process.
            crash = f"ended with code {code}.\n{last_words}"
            late = f"timed out: it did not finish in {time_limit:g} s, half of --timeout."
            outcome = crash if timer.is_alive() else late
            self.stop()
            raise Violation(f"The {self.chip.title} compiler {outcome}") from None
        except BaseException:
            self.stop()  # Or its late answer would be taken for the next program's.
            raise
        finally:
            timer.cancel()

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError), self._log, self._process as process:
                process.kill()
            self._process = None


@functools.cache
def compiler(kind: str) -> Compiler:
    """Returns this process's compiler for `"tpu"` or `"gpu"`, or raises `CannotRun`."""
    return Compiler(kind)
