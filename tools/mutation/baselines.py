"""Runs the checks on the unchanged library, to learn what each reaches and how long it takes."""

import dataclasses
import hashlib
import pickle
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

from mutation.judging import LIBRARY, Task, full_session
from mutation.mutants import Mutant

_STORE = Path("build/mutation")
_SOURCES = (LIBRARY, Path("specs"), Path("tools/layers_conform"))


@dataclasses.dataclass
class Reach:
    """The library's lines that ran, the functions that hold them, and those that AutoGraph ran.

    AutoGraph runs a function as `tf__name` from a file of its own, so its lines are not known.
    """

    lines: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    functions: set[str] = dataclasses.field(default_factory=set)
    converted: set[str] = dataclasses.field(default_factory=set)

    def record(self) -> None:
        """Notes all that runs from now on, in place of the last one that did."""
        root = str(LIBRARY.resolve())

        def note_line(frame: FrameType, event: str, argument: Any) -> Any:
            self.lines.add((frame.f_code.co_filename[len(root) + 1 :], frame.f_lineno))
            return note_line

        def note_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            if code.co_filename.startswith(root):
                self.functions.add(code.co_name)
                return note_line
            if code.co_name.startswith("tf__"):
                self.converted.add(code.co_name.removeprefix("tf__"))
            return None

        sys.settrace(note_call)
        threading.settrace(note_call)

    def runs(self, mutant: Mutant) -> bool:
        file = str(mutant.path.relative_to(LIBRARY))
        return any((file, line) in self.lines for line in mutant.statement)

    def calls(self, mutant: Mutant) -> bool:
        return mutant.function in self.functions or mutant.function in self.converted


@dataclasses.dataclass(frozen=True)
class Baseline:
    """How one check goes on the unchanged library."""

    task: Task
    seconds: float
    reach: Reach


def of_spec(spec: str, checks: tuple[str, ...]) -> list[Baseline]:
    """Runs each check, which must pass. The results are kept until a source file changes."""
    digest = hashlib.sha256(repr(checks).encode())
    for path in sorted(path for folder in _SOURCES for path in folder.rglob("*.py")):
        digest.update(path.read_bytes())
    stored = _STORE / f"{spec}-{digest.hexdigest()[:16]}.pickle"
    if not stored.exists():
        _STORE.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(pickle.dumps(_measured(spec, checks)))
    return list(pickle.loads(stored.read_bytes()))


def _measured(spec: str, checks: tuple[str, ...]) -> list[Baseline]:
    (at_import := Reach()).record()
    session, found = full_session((spec,), checks), []
    session.prepare()
    for task in session.plan():
        reach = Reach(set(at_import.lines), set(at_import.functions))
        reach.record()
        start = time.process_time()
        result = session.run(*task)
        if result.status == "failed":
            raise RuntimeError(f"{task} fails without any mutation: {result.message}")
        found.append(Baseline(task, time.process_time() - start, reach))
    return found


def reaching(mutant: Mutant, baselines: list[Baseline]) -> list[Task]:
    """Returns the checks that may see the mutant, likeliest and cheapest first.

    One that only calls its function may still meet it, in what another check left in a cache.
    """
    if not any(b.reach.runs(mutant) or mutant.function in b.reach.converted for b in baselines):
        return []
    near = [b for b in baselines if b.reach.calls(mutant) or b.task[1] == "signature"]
    return [b.task for b in sorted(near, key=lambda b: (not b.reach.runs(mutant), b.seconds))]
