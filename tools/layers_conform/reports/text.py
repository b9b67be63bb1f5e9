"""What every report shares: inert text, and the matrix of specs by checks."""

import collections
import contextlib
import dataclasses
import importlib.metadata
import platform
import unicodedata
from collections.abc import Sequence

from layers_conform.results import DEFAULT_DEVICE, Result

_PACKAGES = ("layers-lib", "tensorflow", "keras", "numpy", "hypothesis")
_OPTIONAL_PACKAGES = ("torch", "jax", "flax", "equinox")


@dataclasses.dataclass(frozen=True)
class Report:
    """A finished run. `checks` gives the order of the columns."""

    results: list[Result]
    checks: list[str]
    seed: int
    profile: str
    seconds: float
    device: str = DEFAULT_DEVICE
    left_out: Sequence[str] = ()

    @property
    def matrix(self) -> dict[str, dict[str, Result]]:
        rows: dict[str, dict[str, Result]] = {}
        for result in self.results:
            rows.setdefault(result.spec, {})[result.check] = result
        return rows

    @property
    def notes(self) -> list[str]:
        checks = ", ".join(self.left_out)
        return [f"Left out, since they check what only TensorFlow has: {checks}."] * bool(checks)

    @property
    def tally(self) -> str:
        counts = collections.Counter(result.status for result in self.results)
        return f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "unknown"
    for package in _OPTIONAL_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def inert(text: str) -> str:
    """Spells out the characters that would steer a terminal, reorder text or break XML."""
    return "".join(
        ascii(character)[1:-1]
        if character != "\n" and unicodedata.category(character) in ("Cc", "Cf", "Cs", "Cn")
        else character
        for character in text
    )
