"""Reads the migration pages. The recipes that they show are the ones that run."""

import dataclasses
import functools
import re
from pathlib import Path

_DOCS = Path(__file__).parents[2] / "docs"
_PAGES = ["migration", "migration/images", "migration/sequences", "migration/training"]
_ROW = re.compile(r"^\| `([\w.]+)(\(.*?\))?` \| (.*?) \|(.*)\|$", re.MULTILINE)
_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Row:
    symbol: str
    parameters: str
    replacement: str
    note: str

    @property
    def name(self):
        return self.symbol.rpartition(".")[2]


@functools.cache
def text():
    pages = ((_DOCS / f"{page}.md").read_text("utf-8") for page in _PAGES)
    return "".join(page.partition("\n## TensorFlow Addons")[0] for page in pages)


def rows():
    return [Row(*(cell.strip() for cell in cells)) for cells in _ROW.findall(text())]


@functools.cache
def recipes():
    """Returns what the page defines, by name: its code blocks, and each row that has parameters."""
    namespace = {"__name__": "migration"}
    for block in _BLOCK.findall(text()):
        exec(block, namespace)
    for row in rows():
        if row.parameters:
            expression = re.fullmatch(r"`([^`]+)`", row.replacement)
            assert expression, f"The row of {row.symbol} has parameters, and no expression."
            assert row.name not in namespace, f"The page defines {row.name} twice."
            exec(f"def {row.name}{row.parameters}: return {expression[1]}", namespace)
    return namespace
