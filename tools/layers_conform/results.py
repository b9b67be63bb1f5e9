"""What one check found for one spec."""

import dataclasses
import os
from typing import Any, Literal

from layers_conform.errors import Clause

Status = Literal["passed", "failed", "skipped"]
# What a check can compare. Values and gradients are numbers, and a fact is anything at all.
Compared = Literal["facts", "values", "gradients"]
DEFAULT_DEVICE = "CPU:0"
DEFAULT_TIMEOUT = 600.0


@dataclasses.dataclass(frozen=True)
class Result:
    """A verdict and its evidence.

    Attributes:
        message: Why it failed or was skipped, or how far a check that passed went.
        case: The case that failed, or else the one that came closest to its tolerance.
        cases: How many cases gave evidence.
        command: A command that repeats this check alone.
        snippet: Python that repeats the case that failed, in the target's framework alone.
        compiled: For each program that a device's compiler took, its policy, case and cost.
    """

    spec: str
    check: str
    status: Status
    message: str = ""
    clause: Clause | None = None
    case: str = ""
    error: float | None = None
    tolerance: float | None = None
    cases: int = 0
    seconds: float = 0.0
    command: str = ""
    compiled: list[dict[str, Any]] = dataclasses.field(default_factory=list, hash=False)
    snippet: str = ""

    def evidence(self) -> list[tuple[str, str]]:
        """Labelled lines of text, the same in every report."""
        clause = self.clause and f"{self.clause.file}:{self.clause.line}\n{self.clause.text}"
        clause = clause and clause.removeprefix(os.getcwd() + os.sep)
        measured = self.error is not None and self.tolerance is not None
        rows = {
            {"failed": "problem", "skipped": "reason", "passed": "note"}[self.status]: self.message,
            "clause": clause,
            "case": self.case,
            "error": measured and f"{self.error:.3g}, tolerance {self.tolerance:.3g}",
            "compiled": "\n".join(
                f"{cost_in_words(each)}, for {' '.join(each['case'].splitlines()[:2])[:100]}"
                for each in self.compiled
            ),
            "repeat": self.command,
            "paste": self.snippet,
        }
        return [(label, text) for label, text in rows.items() if text]


def cost_in_words(figures: dict[str, Any]) -> str:
    return "{policy}: {memory_bytes:,} bytes of memory, {flops:,} FLOPs".format(**figures)


def exit_code(results: list[Result]) -> int:
    """0 on conformance, 1 on failure, and 2 for a run that showed nothing."""
    statuses = {result.status for result in results}
    return 1 if "failed" in statuses else 0 if "passed" in statuses else 2
