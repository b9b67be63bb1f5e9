"""Runs conformance on a copy of the library, in a process forked after TensorFlow's import."""

import dataclasses
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from layers_conform.checks import CHECKS, functions_of
from layers_conform.frameworks import Choice
from layers_conform.reading.catalogue import find_definitions
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session
from mutation.mutants import Mutant

LIBRARY = Path("layers_lib")
Task = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class Baseline:
    """How one check goes on the unchanged library, and the names of the functions it calls."""

    task: Task
    seconds: float
    functions: frozenset[str]


def preload() -> None:
    """Imports all but the library, and runs no op: TensorFlow's threads do not survive a fork."""
    find_definitions()
    for check in CHECKS:
        functions_of(check, Choice("tensorflow", is_keras=True))


def _session(specs: tuple[str, ...], checks: tuple[str, ...] = ()) -> Session:
    return Session(Request(specs, checks, profile="full"), shrink=False)


def _note_calls_in(called: set[CodeType]) -> None:
    def note(frame: FrameType, event: str, argument: Any) -> None:
        called.add(frame.f_code)

    sys.settrace(note)
    threading.settrace(note)


def baseline(specs: tuple[str, ...], checks: tuple[str, ...]) -> list[Baseline]:
    """Runs every check on the unchanged library, where each must pass."""
    at_import: set[CodeType] = set()
    _note_calls_in(at_import)
    session, found = _session(specs, checks), []
    session.prepare()
    for task in session.plan():
        called, start = set(at_import), time.process_time()
        _note_calls_in(called)
        result = session.run(*task)
        _note_calls_in(set())
        if result.status == "failed":
            raise RuntimeError(f"{task} fails without any mutation: {result.message}")
        # AutoGraph runs a function as `tf__name`, from a file of its own.
        ours = [c for c in called if LIBRARY.name in c.co_filename or c.co_name.startswith("tf__")]
        names = frozenset(code.co_name.removeprefix("tf__") for code in ours)
        found.append(Baseline(task, time.process_time() - start, names))
    return found


def first_failure(mutant: Mutant, tasks: list[Task]) -> str | None:
    """Returns the first of `tasks` that fails on the mutant."""
    folder = Path(tempfile.mkdtemp())
    shutil.copytree(LIBRARY, folder / LIBRARY, ignore=shutil.ignore_patterns("examples"))
    (folder / mutant.path).write_text(mutant.source(), "utf-8")
    sys.path.insert(0, str(folder))
    try:
        import layers_lib
    except Exception:
        return "import"
    assert Path(layers_lib.__file__).is_relative_to(folder)
    session = _session(tuple({spec for spec, _ in tasks}))
    return next((" ".join(task) for task in tasks if session.run(*task).status == "failed"), None)


class Forked:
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

    def result(self, *, wait: bool = False, lost: Any = None) -> Any:
        """Returns the function's value, or `lost` if the child crashed or has not finished."""
        try:
            value = self.connection.recv() if wait or self.connection.poll() else lost
        except EOFError:
            value = lost
        finally:
            self._process.kill()
            self._process.join()
            shutil.rmtree(self._folder, ignore_errors=True)
        if isinstance(value, RuntimeError):
            raise value
        return value
