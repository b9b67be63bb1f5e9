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
    """One change. `identity` survives edits elsewhere in the file, and a move to another."""

    identity: str
    path: Path
    line: int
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
        self._seen: collections.Counter[str] = collections.Counter()

    def on_visit(self, node: libcst.CSTNode) -> bool:
        if isinstance(node, libcst.FunctionDef):
            self._functions.append(node.name.value)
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
