"""Writes the reference page from the specs. It imports neither the library nor TensorFlow."""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

import griffe

from layers_conform.reading.catalogue import load_specs
from layers_conform.reading.spec import Spec
from layers_conform.targets import own_target
from manual.docstrings import as_markdown

_INTRODUCTION = """# Reference

Each entry is a spec, which `layers-conform` holds the code to. [Specs](specs.md) explains shapes
such as `Float[batch *positions depth]`. Layers also take Keras's `name`, `dtype` and `trainable`.
"""


def page() -> str:
    """Raises `LookupError` for an export that has no documentation."""
    specs = {own_target(spec): spec for spec in load_specs().values()}
    for module in ("layers_lib", "layers_lib.research"):
        for name, exported in _exports(module).items():
            if f"{module}:{name}" not in specs and not exported.is_module:
                raise LookupError(f"{module}.{name} is exported, and has no spec to document it.")
    parts = [_INTRODUCTION]
    for family, members in itertools.groupby(sorted(specs.values(), key=_family), _family):
        parts += [f"## {family.capitalize()}", *map(_entry, members)]
    return "\n\n".join([*parts, *_tools("layers_specs"), *_tools("layers_conform")])


def _exports(module: str) -> dict[str, Any]:
    loaded: Any = griffe.load(module, search_paths=[".", "specs", "tools"])
    return {str(name): loaded[str(name)] for name in loaded.exports}


def _family(spec: Spec) -> str:
    return str(spec.definition.__module__.split(".")[1])


def _entry(spec: Spec) -> str:
    bare = [p.replace(annotation=p.empty) for p in spec.parameters.values()]
    name = own_target(spec).replace("layers_lib", "ll").replace(":", ".")
    signature = textwrap.fill(f"{name}{inspect.Signature(bare)}", 72, subsequent_indent="    ")
    parts = [
        f"### {spec.name}",
        f"```python\n{signature}\n```",
        as_markdown(spec.definition.__doc__),
    ]
    if spec.computes_on_tensors:
        code = f"```python\n{_reference_code(spec)}\n```"
        parts += ['??? quote "The reference, in NumPy"', textwrap.indent(code, "    ")]
    return "\n\n".join(parts)


def _reference_code(spec: Spec) -> str:
    source = inspect.getsource(spec.definition)
    (tree,) = ast.parse(source).body
    assert isinstance(tree, ast.FunctionDef | ast.ClassDef)
    docstring, lines = tree.body[0], source.splitlines()
    return "\n".join(lines[tree.lineno - 1 : docstring.lineno - 1] + lines[docstring.end_lineno :])


def _tools(package: str) -> Iterator[str]:
    yield f"## {package}"
    for name, exported in _exports(package).items():
        if not exported.has_docstring:
            raise LookupError(f"{package}.{name} is exported, and has no docstring.")
        yield f"### {name}\n\n{as_markdown(exported.docstring.value)}"
