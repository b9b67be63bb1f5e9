"""What the runs stored, and the words for it in a table."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.records import Row, heading, line, number

FILE = Path("docs/figures.json")


@dataclasses.dataclass(frozen=True)
class Results:
    """Each run's rows, all from one machine and one set of versions."""

    machine: dict[str, Any]
    versions: dict[str, str]
    runs: dict[str, list[Row]]

    def rows(self, run: str, **match: Any) -> list[Row]:
        return [row for row in self.runs[run] if match.items() <= row.items()]

    def row(self, run: str, **match: Any) -> Row:
        (found,) = self.rows(run, **match)
        return found

    def distinct(self, run: str, column: str) -> list[Any]:
        return list(dict.fromkeys(row[column] for row in self.runs[run]))

    def store(self) -> None:
        FILE.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n", "utf-8")


def stored() -> Results:
    return Results(**json.loads(FILE.read_text("utf-8")))


def times(ratio: float) -> str:
    return f"{number(ratio)}\N{MULTIPLICATION SIGN}"


def saved(ratio: float) -> str:
    """Words for the peer's memory over ours."""
    if number(ratio) == number(1):
        return "the same"
    return f"{times(ratio)} less" if ratio > 1 else f"{times(1 / ratio)} more"


def table(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    return "\n".join([heading(columns), *map(line, rows)])
