"""`layers-conform sync`: copies each spec's docstring into its implementation's source."""

import ast
import io
import textwrap
import tokenize
from collections.abc import Iterable
from pathlib import Path

from layers_conform.reading.docstrings import DefinitionNode, cleaned, find_definition
from layers_conform.reading.spec import Spec
from layers_conform.targets import own_target, resolve


def sync(specs: Iterable[Spec], *, write: bool) -> list[str]:
    """Returns a line for each implementation whose docstring differed from its spec's."""
    stale = []
    for spec in specs:
        path, node = find_definition(resolve(own_target(spec)).implementation)
        if cleaned(ast.get_docstring(node, clean=False) or "") != spec.doc.whole.text:
            stale.append(f"{path}:{node.lineno}: {spec.name}")
            if write:
                _replace_docstring(path, node, spec.doc.whole.text)
    return stale


def docstring_literal(text: str, indent: str) -> str:
    """Source for a docstring that reads back as `text`."""
    escaped = text.replace("\\", "\\\\").replace('"""', r"\"\"\"")
    ending = "\n" if "\n" in text or text.endswith('"') else ""
    return textwrap.indent(f'"""{escaped}{ending}"""', indent)


def _replace_docstring(path: Path, node: DefinitionNode, text: str) -> None:
    """Keeps the rest of the file as it is, encoding and line endings included."""
    data = path.read_bytes()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    lines = io.StringIO(data.decode(encoding), newline="").readlines()
    newline = "\r\n" if lines[0].endswith("\r\n") else "\n"
    first = node.body[0]
    start = min([first.lineno, *(d.lineno for d in getattr(first, "decorator_list", []))]) - 1
    before = lines[start].encode()[: first.col_offset].decode()
    indent = before if not before.strip() else " " * (node.col_offset + 4)
    literal = docstring_literal(text, indent).replace("\n", newline)
    opening = before.rstrip() + newline if before.strip() else ""  # As in `def f(): ...`.
    if ast.get_docstring(node) is None:
        end, rest = start + 1, newline + indent + lines[start][len(before) :]
    else:
        end = first.end_lineno or first.lineno
        rest = lines[end - 1].encode()[first.end_col_offset :].decode()
    lines[start:end] = [opening + literal + rest]
    path.write_bytes("".join(lines).encode(encoding, errors="backslashreplace"))
