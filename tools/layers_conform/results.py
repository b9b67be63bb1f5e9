"""What one check found for one spec."""

import dataclasses
from typing import Literal

from layers_conform.errors import Clause

Status = Literal["passed", "failed", "skipped"]


@dataclasses.dataclass(frozen=True)
class Result:
    """A verdict and its evidence.

    Attributes:
        message: Why it failed or was skipped.
        case: The case that failed, or else the one that came closest to its tolerance.
        cases: How many cases gave evidence.
        command: A command that repeats this check alone.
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

    def evidence(self) -> list[tuple[str, str]]:
        """Labelled lines of text, the same in every report."""
        clause = self.clause and f"{self.clause.file}:{self.clause.line}\n{self.clause.text}"
        measured = self.error is not None and self.tolerance is not None
        rows = {
            "problem" if self.status == "failed" else "reason": self.message,
            "clause": clause,
            "case": self.case,
            "error": measured and f"{self.error:.3g}, tolerance {self.tolerance:.3g}",
            "repeat": self.command,
        }
        return [(label, text) for label, text in rows.items() if text]


def exit_code(results: list[Result]) -> int:
    """0 on conformance, 1 on failure, and 2 for a run that showed nothing."""
    statuses = {result.status for result in results}
    return 1 if "failed" in statuses else 0 if "passed" in statuses else 2
