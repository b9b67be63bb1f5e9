"""The ways in which a run, or one check, ends other than by passing."""

import dataclasses
import difflib
from collections.abc import Iterable

Errors = tuple[type[Exception], ...]


@dataclasses.dataclass(frozen=True)
class Clause:
    """A piece of a docstring, and where it stands."""

    text: str
    file: str
    line: int


class UsageError(Exception):
    """The tool was asked for something that makes no sense."""


class SpecError(UsageError):
    """A spec is malformed."""

    def __init__(self, where: Clause, problem: str) -> None:
        super().__init__(f"{where.file}:{where.line}: {problem}")


class Violation(Exception):
    """The implementation breaks its spec."""

    def __init__(
        self, message: str, *, error: float | None = None, tolerance: float | None = None
    ) -> None:
        super().__init__(message)
        self.error = error
        self.tolerance = tolerance


class CannotRun(Exception):
    """A check applies, but something that it needs is missing."""


class Unsuitable(Exception):
    """A derived case lies outside what the reference defines, so it shows nothing."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest of `known`, or else lists them."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_folded, n=3, cutoff=0.6)
    if nearest:
        return f"Did you mean {' or '.join(by_folded[match] for match in nearest)}?"
    return f"Choose from: {', '.join(by_folded.values())}."
