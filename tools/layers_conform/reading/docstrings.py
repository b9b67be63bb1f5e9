"""Parses a Google-style docstring from source, keeping each clause's line."""

import ast
import dataclasses
import functools
import inspect
import re
import textwrap
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from layers_conform.errors import Clause, SpecError, suggest
from layers_conform.reading.examples import Example, parse_examples
from layers_conform.reading.patterns import Pattern, leading_pattern

DefinitionNode = ast.FunctionDef | ast.ClassDef

_BINDING = ("Args", "Call arguments", "Returns", "Raises", "Examples")
_PROSE = ("Attributes", "Methods", "Note", "Notes", "References", "Warning", "Weights")
_TITLE = re.compile(r"([A-Z]\w*(?: \w+)?):")


@dataclasses.dataclass(frozen=True)
class Entry:
    """An argument, an exception or the return value."""

    name: str
    clause: Clause
    pattern: Pattern | None = None


@dataclasses.dataclass(frozen=True)
class Docstring:
    """The clauses of one docstring."""

    whole: Clause
    formula: Clause
    args: dict[str, Entry]
    call_arguments: dict[str, Entry]
    returns: Entry | None
    raises: list[Entry]
    examples: list[Example]
    methods: dict[str, Clause] = dataclasses.field(default_factory=dict)

    def quoted(self, quotation: str) -> Clause:
        """Returns the clause that `quotation` comes from, across line breaks."""
        words = r"\s+".join(map(re.escape, quotation.split()))
        found = re.search(words, self.whole.text)
        if found is None:
            raise SpecError(
                self.whole, f"The docstring does not say {quotation!r}. Quote its exact words."
            )
        line = self.whole.line + self.whole.text.count("\n", 0, found.start())
        return Clause(quotation, self.whole.file, line)


@functools.lru_cache(maxsize=16)
def _syntax_tree(source: str) -> ast.Module:
    return ast.parse(source)


def find_definition(definition: Any) -> tuple[Path, DefinitionNode]:
    """Returns the file and the syntax node of a function or class."""
    definition = inspect.unwrap(definition)
    path = Path(inspect.getfile(definition))
    with tokenize.open(path) as file:  # Reads any encoding and line ending as Python does.
        tree = _syntax_tree(file.read())
    nodes = [n for n in ast.walk(tree) if isinstance(n, DefinitionNode)]
    named = [node for node in nodes if node.name == definition.__name__]
    if not named:
        raise SpecError(Clause("", str(path), 1), f"Define {definition.__name__} in this file.")
    return path, min(named, key=lambda node: (node.col_offset, -node.lineno))


def cleaned(docstring: str) -> str:
    """Drops the indentation and the trailing spaces, which mean nothing."""
    return inspect.cleandoc("\n".join(line.rstrip() for line in docstring.split("\n")))


def read_docstring(definition: Any) -> Docstring:
    """Parses the docstring of a spec. Whatever cannot be parsed is a `SpecError`."""
    path, node = find_definition(definition)
    raw = ast.get_docstring(node, clean=False)
    if not raw or not raw.strip():
        raise SpecError(Clause("", str(path), node.lineno), f"Give {node.name} a docstring.")
    blank_lines = raw[: len(raw) - len(raw.lstrip())].count("\n")
    whole = Clause(cleaned(raw), str(path), node.body[0].lineno + blank_lines)
    sections = dict(_sections(whole))

    def entries(title: str) -> list[Entry]:
        return list(_entries(title, sections[title])) if title in sections else []

    examples = parse_examples(whole)
    if "Examples" in sections and not examples:
        raise SpecError(sections["Examples"], "Open each statement of 'Examples:' with '>>> '.")
    return Docstring(
        whole=whole,
        formula=_formula(whole),
        args={entry.name: entry for entry in entries("Args")},
        call_arguments={entry.name: entry for entry in entries("Call arguments")},
        returns=_entry("", sections["Returns"]) if "Returns" in sections else None,
        raises=entries("Raises"),
        examples=examples,
        methods=dict(_methods(sections["Methods"])) if "Methods" in sections else {},
    )


def _formula(whole: Clause) -> Clause:
    """The first line that is wholly code, or else the summary."""
    lines = whole.text.splitlines()
    index = next((i for i, line in enumerate(lines) if re.fullmatch(r"`[^`]+`", line)), 0)
    return Clause(lines[index], whole.file, whole.line + index)


def _sections(whole: Clause) -> Iterator[tuple[str, Clause]]:
    """Yields each section's body. griffe reads a misspelt title as prose; that is refused."""
    lines = whole.text.splitlines()
    seen = set()
    for index, line in enumerate(lines):
        where = Clause(line, whole.file, whole.line + index)
        if line.strip().removesuffix(":") in _BINDING and not _TITLE.fullmatch(line):
            raise SpecError(where, f"Write '{line.strip(': ')}:', level with the summary.")
        if not (title := _TITLE.fullmatch(line)) or (index and lines[index - 1]):
            if title and title[1] in _BINDING:
                raise SpecError(where, f"Put a blank line before '{line}'.")
            continue
        if title[1] not in _BINDING + _PROSE:
            raise SpecError(
                where, f"Unknown section '{line}' {suggest(title[1], _BINDING + _PROSE)}"
            )
        if title[1] in seen:
            raise SpecError(where, f"'{line}' appears twice. Merge the two.")
        seen.add(title[1])
        end = next((i for i in range(index + 1, len(lines)) if lines[i][:1].strip()), len(lines))
        body = lines[index + 1 : end]
        if not body or not body[0].strip():
            raise SpecError(where, f"Indent the contents of '{line}' directly under it.")
        yield title[1], Clause(textwrap.dedent("\n".join(body)), whole.file, where.line + 1)


def _entries(title: str, body: Clause) -> Iterator[Entry]:
    lines = body.text.splitlines()
    starts = [index for index, line in enumerate(lines) if line[:1].strip()]
    seen = set()
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        text = "\n".join(lines[start:end])
        clause = Clause(" ".join(text.split()), body.file, body.line + start)
        # One entry at a time: griffe keeps no line numbers, and drops what it cannot parse.
        section = griffe.Docstring(f"Summary.\n\nArgs:\n{textwrap.indent(text, '    ')}")
        parsed = griffe.parse_google(section, warnings=False)[-1]
        items = parsed.value if isinstance(parsed, griffe.DocstringSectionParameters) else []
        if not re.match(r"[*\w.]+( \(.*\))?:", text) or not items or not items[0].description:
            raise SpecError(
                clause,
                f"Write each entry of '{title}:' as 'name: description', and indent the lines "
                "that continue it.",
            )
        name = items[0].name
        if title == "Raises":
            yield Entry(name.rpartition(".")[2], clause)
            continue
        if name in seen:
            raise SpecError(clause, f"`{name}` is described twice. Keep one entry.")
        seen.add(name)
        yield _entry(name, clause, items[0].description)


def _methods(body: Clause) -> Iterator[tuple[str, Clause]]:
    """Yields the entries that open with a name. The section is prose, so it may hold others."""
    for entry in re.finditer(r"^`?(\w+)[:(].*(?:\n .*)*", body.text, re.MULTILINE):
        line = body.line + body.text.count("\n", 0, entry.start())
        yield entry[1], Clause(" ".join(entry[0].split()), body.file, line)


def _entry(name: str, clause: Clause, description: str | None = None) -> Entry:
    clause = dataclasses.replace(clause, text=" ".join(clause.text.split()))
    try:
        return Entry(name, clause, leading_pattern(description or clause.text))
    except ValueError as error:
        raise SpecError(clause, str(error)) from None
