"""Mutants of one source file, made by mutmut's operators.

mutmut's own runner is not used: its trampolines would pass through AutoGraph, and it would
import TensorFlow once for each mutant.
"""

import collections
import dataclasses
import hashlib
from pathlib import Path

import libcst
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

# Changing a string's case says nothing that wrapping it in XX does not.
_LEFT_OUT = ("string.lower", "string.upper")


@dataclasses.dataclass(frozen=True)
class Mutant:
    """One change. `identity` survives edits elsewhere in the file, and a move to another.

    `statement` holds the lines of the statement that it is in, without any body.
    """

    identity: str
    path: Path
    line: int
    statement: range
    function: str
    before: str
    after: str
    module: libcst.Module
    original: libcst.CSTNode
    replacement: libcst.CSTNode

    def source(self) -> str:
        mutated = self.module.deep_replace(self.original, self.replacement)
        assert isinstance(mutated, libcst.Module)
        return mutated.code


class _Collector(libcst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, path: Path, module: libcst.Module) -> None:
        super().__init__()
        self.mutants: list[Mutant] = []
        self._path, self._module = path, module
        self._functions: list[str] = []
        self._statements: list[range] = []
        self._seen: collections.Counter[str] = collections.Counter()

    def on_visit(self, node: libcst.CSTNode) -> bool:
        if isinstance(node, libcst.FunctionDef):
            self._functions.append(node.name.value)
        if isinstance(node, libcst.BaseStatement):
            self._statements.append(self._lines_of(node))
        is_docstring = isinstance(node, libcst.Expr) and isinstance(node.value, libcst.SimpleString)
        # No spec fixes the wording of an error, and annotations and docstrings do not run.
        if is_docstring or isinstance(node, libcst.Annotation | libcst.Raise | libcst.Decorator):
            return False
        for kind, name, operator in mutation_operators:
            if self._functions and isinstance(node, kind) and name not in _LEFT_OUT:
                for replacement in operator(node):
                    self._add(node, replacement)
        return True

    def on_leave(self, original_node: libcst.CSTNode) -> None:
        if isinstance(original_node, libcst.FunctionDef):
            self._functions.pop()
        if isinstance(original_node, libcst.BaseStatement):
            self._statements.pop()

    def _lines_of(self, statement: libcst.BaseStatement) -> range:
        whole = self.get_metadata(PositionProvider, statement)
        if isinstance(body := getattr(statement, "body", None), libcst.IndentedBlock):
            return range(whole.start.line, self.get_metadata(PositionProvider, body).start.line)
        return range(whole.start.line, whole.end.line + 1)

    def _add(self, node: libcst.CSTNode, replacement: libcst.CSTNode) -> None:
        before, after = (
            " ".join(self._module.code_for_node(n).split()) for n in (node, replacement)
        )
        change = f"{'.'.join(self._functions)} {before} {after}"
        self._seen[change] += 1
        identity = hashlib.sha256(f"{change} {self._seen[change]}".encode()).hexdigest()[:10]
        line = self.get_metadata(PositionProvider, node).start.line
        self.mutants.append(
            Mutant(
                identity,
                self._path,
                line,
                self._statements[-1],
                self._functions[0],
                before,
                after,
                self._module,
                node,
                replacement,
            )
        )


def mutants_of(path: Path) -> list[Mutant]:
    """Returns every mutant of the function bodies in `path`."""
    wrapper = MetadataWrapper(libcst.parse_module(path.read_text("utf-8")))
    collector = _Collector(path, wrapper.module)
    wrapper.visit(collector)
    return collector.mutants
