"""Finds specs: the library's own, or a user's in a file or a package."""

import fnmatch
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import layers_specs
from layers_conform.errors import Clause, SpecError, UsageError, suggest
from layers_conform.frameworks import how_to_install
from layers_conform.reading.spec import Spec, read_spec

LIBRARY_SPECS = "layers_specs"


def load_specs(spec_path: str | None = None, patterns: Sequence[str] = ()) -> dict[str, Spec]:
    """Reads the specs that match `patterns`, by default all, under `spec_path` or the library."""
    definitions = find_definitions(spec_path)
    names = select("spec", patterns or ["*"], definitions)
    return {name: spec_of(definitions[name]) for name in names}


def find_definitions(spec_path: str | None = None) -> dict[str, Any]:
    """Returns what `@spec` marks, by name and as yet unread."""
    found: dict[str, Any] = {}
    for module in _modules(spec_path or LIBRARY_SPECS):
        for value in vars(module).values():
            if is_spec(value) and value.__module__ == module.__name__:
                first = found.setdefault(value.__name__, value)
                if first is not value:
                    problem = f"{first.__module__} has a {value.__name__} too. Rename one."
                    raise SpecError(spec_of(value).doc.whole, problem)
    if not found:
        raise UsageError(f"No spec in {spec_path}. Mark each with `@layers_specs.spec(...)`.")
    return found


def is_spec(value: Any) -> bool:
    return callable(value) and "__declaration__" in getattr(value, "__dict__", {})


@functools.cache
def spec_of(definition: Any) -> Spec:
    return read_spec(definition)


def select(what: str, patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Returns the `names` that match any glob of `patterns`. Each must match something."""
    names = list(names)
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"No {what} matches {pattern!r}. {suggest(pattern, names)}")
    return [name for name in names if any(fnmatch.fnmatchcase(name, p) for p in patterns)]


def import_module(location: str) -> ModuleType:
    """Imports a dotted name, or the file or folder at a path. A failure is a `UsageError`."""
    path = Path(location).expanduser()
    is_path = path.suffix == ".py" or len(path.parts) > 1 or location.endswith((".", "/"))
    if is_path and not path.exists():
        raise UsageError(f"There is no file or folder {location}.")
    try:
        return _import_path(path.resolve()) if is_path else importlib.import_module(location)
    except SyntaxError as error:
        where = Clause("", error.filename or location, error.lineno or 1)
        raise SpecError(where, f"{error.msg}. It must be Python, saved as UTF-8.") from None
    except UsageError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name == "<module>"]
        prefix = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
        raise UsageError(
            f"{prefix}Cannot import {location}: {type(error).__name__}: {error}{_fix_for(error)}"
        ) from None


def _fix_for(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (fix := how_to_install(error.name or "")):
        return f". {fix}"
    if not (isinstance(error, TypeError) and str(error).startswith("spec()")):
        return ""
    keywords = ", ".join(inspect.signature(layers_specs.spec).parameters)
    return f". Write `@spec(...)`, with brackets and only these keywords: {keywords}."


def _import_path(path: Path) -> ModuleType:
    """Imports by the dotted name that `path` has in its package, so relative imports work."""
    path = path.parent if path.name == "__init__.py" else path
    root, names = path.parent, [path.name.removesuffix(".py")]
    while (root / "__init__.py").exists():
        root, names = root.parent, [root.name, *names]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    module = importlib.import_module(".".join(names))
    origins = [getattr(module, "__file__", None), *getattr(module, "__path__", [])]
    if path not in (Path(origin).resolve() for origin in origins if origin):
        raise UsageError(f"Python already has a module named {module.__name__}. Rename {path}.")
    return module


def _modules(location: str) -> Iterator[ModuleType]:
    module = import_module(location)
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", []), f"{module.__name__}."):
        if not found.name.endswith(".__main__"):
            yield from _modules(found.name)
