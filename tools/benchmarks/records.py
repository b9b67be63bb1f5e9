"""A benchmark's results as rows: printed as they come, and kept for `make figures`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from absl import flags

Row = Mapping[str, Any]

_JSON = flags.DEFINE_string("json", None, "Also writes the rows to this file.")


def number(value: float) -> str:
    """Two or three digits, or as many as stand before the point. A tiny value gets one."""
    if 0 < abs(value) < 0.01:
        return f"{value:.0e}".replace("e-0", "e-")
    return f"{value:,.{sum(abs(value) < limit for limit in (1.5, 9.95))}f}" if value else "0"


def line(cells: Iterable[Any]) -> str:
    def shown(cell: Any) -> str:
        return number(cell) if isinstance(cell, float) else "" if cell is None else str(cell)

    return f"| {' | '.join(map(shown, cells))} |"


def heading(columns: Iterable[str]) -> str:
    names = list(columns)
    return f"{line(names)}\n|{'---|' * len(names)}"


def report(rows: Iterable[Row]) -> None:
    """Prints Markdown. A row with other columns than the last begins a new table."""
    kept: list[Row] = []
    for row in rows:
        if not kept or kept[-1].keys() != row.keys():
            print(f"\n{heading(row)}")
        print(line(row.values()), flush=True)
        kept.append(row)
    if _JSON.value:
        Path(_JSON.value).write_text(json.dumps(kept), "utf-8")
