"""Runs conformance on a copy of the library, in a process forked after TensorFlow's import."""

import collections
import math
import multiprocessing.connection
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from layers_conform.checks import CHECKS, functions_of
from layers_conform.frameworks import Choice
from layers_conform.reading.catalogue import find_definitions
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session
from mutation.mutants import Mutant

LIBRARY = Path("layers_lib")
Task = tuple[str, str]


def preload() -> None:
    """Imports all but the library, and runs no op: TensorFlow's threads do not survive a fork."""
    find_definitions()
    for check in CHECKS:
        functions_of(check, Choice("tensorflow", is_keras=True))


def full_session(specs: tuple[str, ...], checks: tuple[str, ...] = ()) -> Session:
    return Session(Request(specs, checks, profile="full"), shrink=False)


def first_failure(mutant: Mutant, tasks: list[Task]) -> str | None:
    """Returns the first of `tasks` that fails on the mutant."""
    if not tasks:
        return None
    folder = Path(tempfile.mkdtemp())
    shutil.copytree(LIBRARY, folder / LIBRARY, ignore=shutil.ignore_patterns("examples"))
    (folder / mutant.path).write_text(mutant.source(), "utf-8")
    sys.path.insert(0, str(folder))
    try:
        import layers_lib
    except Exception:
        return "import"
    assert Path(layers_lib.__file__).is_relative_to(folder)
    session = full_session(tuple({spec for spec, _ in tasks}))
    return next((" ".join(task) for task in tasks if session.run(*task).status == "failed"), None)


def in_children(
    calls: Sequence[Sequence[Any]], jobs: int, limit: float = math.inf, lost: Any = None
) -> Iterator[tuple[int, Any]]:
    """Runs each `(function, *arguments)`, and yields its index and its value as it ends.

    The value is `lost` after a crash, or after `limit` seconds.
    """
    waiting = collections.deque(enumerate(calls))
    running: dict[_Forked, tuple[int, float]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            index, call = waiting.popleft()
            running[_Forked(*call)] = index, time.monotonic() + limit
        ready = multiprocessing.connection.wait([child.connection for child in running], 1)
        for child, (index, deadline) in list(running.items()):
            if child.connection in ready or time.monotonic() > deadline:
                del running[child]
                yield index, child.result(lost)


class _Forked:
    """One call in a quiet child process, whose temporary files go with it."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("fork")
        self._folder = tempfile.mkdtemp()
        self.connection, theirs = context.Pipe(duplex=False)

        def child() -> None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            tempfile.tempdir = self._folder
            try:
                theirs.send(function(*args))
            except Exception as error:
                theirs.send(RuntimeError(repr(error)))

        self._process = context.Process(target=child, daemon=True)
        self._process.start()
        theirs.close()

    def result(self, lost: Any) -> Any:
        """Returns the function's value, or `lost` if the child crashed or has not finished."""
        try:
            value = self.connection.recv() if self.connection.poll() else lost
        except EOFError:
            value = lost
        finally:
            self._process.kill()
            self._process.join()
            shutil.rmtree(self._folder, ignore_errors=True)
        if isinstance(value, RuntimeError):
            raise value
        return value
