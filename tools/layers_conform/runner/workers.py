"""Runs checks in child processes.

That keeps a framework's noise out of the report, uses more than one core, and lets the run go on
when a target crashes or hangs its process.
"""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layers_conform.errors import UsageError
from layers_conform.results import Result
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session

Task = tuple[str, str]

# Reading the specs and importing the targets may take this long, however short the timeout is.
_SECONDS_TO_START = 120.0
_SECONDS_TO_END = 0.3


def _serve(request: Request, connection: Any, log: Path) -> None:
    """The child: sends the plan, then a result for each task."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its children.
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(log.with_suffix("")))
    # Or the first process takes all of a GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if request.framework:
        os.environ["KERAS_BACKEND"] = request.framework
    try:
        session = Session(request)
        session.prepare()
    except UsageError as error:
        connection.send(str(error))
        return
    connection.send((session.plan(), session.left_out()))
    with contextlib.suppress(EOFError):
        while True:
            connection.send(session.run(*connection.recv()))


class _Worker:
    def __init__(self, request: Request, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(request, theirs, log), daemon=True)
        self.process.start()
        theirs.close()
        self.log = log
        self.task: Task | None = None
        self.has_started = False
        self.since = time.monotonic()

    def give(self, task: Task) -> None:
        self.task, self.since = task, time.monotonic()
        self.connection.send(task)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def last_words(self) -> str:
        self.process.join()
        lines = (
            self.log.read_text(errors="replace").strip().splitlines() if self.log.exists() else []
        )
        return "\n".join([f"The process ended with code {self.process.exitcode}.", *lines[-5:]])


class Workers:
    """A pool for one request. `plan` is known once the first result has been yielded."""

    def __init__(self, request: Request, jobs: int) -> None:
        self.plan: list[Task] = []
        self.left_out: list[str] = []
        self._request, self._jobs = request, jobs
        self._workers: list[_Worker] = []
        self._waiting: collections.deque[Task] = collections.deque()

    def results(self) -> Iterator[Result]:
        """Yields results as they come. Raises `UsageError` if the request makes no sense."""
        with tempfile.TemporaryDirectory() as folder:
            self._logs = (Path(folder, f"{index}.log") for index in range(sys.maxsize))
            try:
                for _ in range(self._jobs):
                    self._start()
                while not self.plan or self._waiting or any(w.task for w in self._workers):
                    ready = multiprocessing.connection.wait(
                        [w.connection for w in self._workers], 1
                    )
                    for worker in list(self._workers):
                        yield from self._attend(worker, worker.connection in ready)
            finally:
                for worker in self._workers:
                    worker.connection.close()  # An idle one then ends, and frees its locks.
                for worker in self._workers:
                    worker.process.join(_SECONDS_TO_END)
                    worker.stop()

    def _start(self) -> None:
        self._workers.append(_Worker(self._request, next(self._logs)))

    def _attend(self, worker: _Worker, has_spoken: bool) -> Iterator[Result]:
        if not has_spoken:
            yield from self._watch_the_clock(worker)
            return
        try:
            message = worker.connection.recv()
        except (EOFError, ConnectionError):
            if worker.task is None:
                raise UsageError(f"Could not start checking. {worker.last_words()}") from None
            yield self._lose(worker, worker.last_words())
            return
        if isinstance(message, str):
            raise UsageError(message)
        worker.has_started = True
        if isinstance(message, tuple) and not self.plan:
            self.plan, self.left_out = message
            self._waiting.extend(self.plan)
        worker.task = None
        if self._waiting:
            worker.give(self._waiting.popleft())
        if isinstance(message, Result):
            yield message

    def _watch_the_clock(self, worker: _Worker) -> Iterator[Result]:
        timeout, waited = self._request.timeout, time.monotonic() - worker.since
        fix = f"--timeout={timeout:g} s. If it is slow rather than stuck, raise --timeout."
        if worker.task and waited > timeout:
            yield self._lose(worker, f"Timed out: the check did not finish within {fix}")
        elif not worker.has_started and waited > max(timeout, _SECONDS_TO_START):
            raise UsageError(f"Timed out: the specs and the target did not load within {fix}")

    def _lose(self, worker: _Worker, message: str) -> Result:
        assert worker.task is not None
        worker.stop()
        self._workers.remove(worker)
        if self._waiting:
            self._start()
        seconds, command = time.monotonic() - worker.since, self._request.command(*worker.task)
        return Result(*worker.task, "failed", message, seconds=seconds, command=command)
