"""Finds out which framework a target is written in, and refuses one that is asked of another."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.errors import UsageError
from layers_conform.frameworks import KNOWN, Choice
from layers_conform.seam.framework import Framework
from layers_conform.targets import Adapter

_BY_PACKAGE = {p: name for name, known in KNOWN.items() for p in known.packages} | {
    "keras": "keras",
    "layers_lib": "keras",
    "numpy": "numpy",
}
_DEEPEST = 4


def frameworks_in(value: Any, depth: int = _DEEPEST) -> set[str]:
    """The frameworks that `value` comes from or, for a function, that its code names.

    Keras and NumPy count as such here.
    """
    if isinstance(value, functools.partial):
        return frameworks_in(value.func, depth)
    if inspect.ismodule(value):
        homes = [value.__name__]
    elif inspect.isroutine(value):
        owner = getattr(value, "__self__", None)  # Of `apply`, an `autograd.Function`.
        homes = [value.__module__, *(k.__module__ for k in getattr(owner, "__mro__", ()))]
    else:
        homes = [kind.__module__ for kind in getattr(value, "__mro__", type(value).__mro__)]
    found = {_BY_PACKAGE[p] for home in homes if (p := str(home).partition(".")[0]) in _BY_PACKAGE}
    if found or not depth or not inspect.isfunction(value):
        return found
    return found.union(*(frameworks_in(each, depth - 1) for each in _named_by(value)))


def _named_by(function: Any) -> Iterator[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                yield function.__globals__.get(step.argval)
            elif step.opname == "IMPORT_NAME":
                yield ModuleType(step.argval)  # Only its name is read.
    yield from inspect.getclosurevars(function).nonlocals.values()


def _imported_beside(value: Any) -> set[str]:
    """All that there is to go by, for a function that uses only the methods of tensors."""
    imported = getattr(value, "__globals__", {}).values()
    return set().union(*(frameworks_in(each, depth=0) for each in imported)) - {"numpy"}


def is_a_layer(target: Adapter) -> bool:
    """Whether a target that has no spec is constructed before it is called, or is a module."""
    value = getattr(target.implementation, "func", target.implementation)
    kinds = value.__mro__ if inspect.isclass(value) else type(value).__mro__
    names = {(kind.__module__.partition(".")[0], kind.__name__) for kind in kinds}
    name = getattr(value, "__name__", type(value).__name__)
    if ("keras", "Layer") in names and not inspect.isclass(value):
        raise UsageError(f"The target must be the class {name}, not an instance of it.")
    if names & {("keras", "Layer"), *((package, "Module") for package in _BY_PACKAGE)}:
        return True
    if inspect.isclass(value) and ("torch", "Function") not in names:
        raise UsageError(f"{name} is not a layer or a function, so it needs a --spec.")
    return False


def choose(asked: str | None, target: Adapter, reference: Adapter | None = None) -> Choice:
    """`asked` is `--framework`. A function that names no framework is taken for TensorFlow's."""
    value = target.implementation
    found = frameworks_in(value) - {"numpy"}
    is_certain = bool(found) and not inspect.isroutine(getattr(value, "func", value))
    if not found and reference:
        found = frameworks_in(reference.implementation) - {"numpy"}
    found = found or _imported_beside(value)
    name = getattr(value, "__name__", type(value).__name__)
    if "keras" in found:
        backend = sys.modules["keras"].backend.backend()
        if backend not in KNOWN or asked not in (None, backend):
            fix = f"Set KERAS_BACKEND={asked or 'tensorflow'}."
            raise UsageError(f"{name} is written for Keras, which runs on {backend} here. {fix}")
        return Choice(backend, is_keras=True)
    if asked and is_certain and asked not in found:
        raise _in_another(name, found.pop(), asked)
    if not asked and len(found) > 1 and "tensorflow" not in found:
        raise UsageError(f"{name} uses {' and '.join(sorted(found))}. Choose with --framework.")
    chosen = asked or ("tensorflow" if len(found) != 1 else found.pop())
    return Choice(chosen, is_keras=chosen == "tensorflow")


def _in_another(name: str, found: str, chosen: str) -> UsageError:
    return UsageError(
        f"{name} is written in {KNOWN[found].title}, not in {KNOWN[chosen].title}. "
        f"Pass --framework={found}. A target and its reference must share one framework."
    )


def require_written_in(framework: Framework, target: Adapter, case: Case) -> None:
    """Tries a call, if it names another framework. Other faults are for the checks to report."""
    value = target.implementation
    name = getattr(value, "__name__", type(value).__name__)
    named = frameworks_in(value) - {"numpy"} or _imported_beside(value)
    suspects = sorted(named & KNOWN.keys() - {framework.name})
    if not suspects or "keras" in named:
        return
    made = _what_it_makes(framework, target, case)
    if made is None:
        others = (Choice(other, other == "tensorflow").load() for other in suspects)
        made = next((f for other in others if (f := _what_it_makes(other, target, case))), set())
    if made and framework.name not in made and not ("keras" in made and framework.subject.is_keras):
        raise _in_another(name, next(iter(made & KNOWN.keys()), "tensorflow"), framework.name)


def _what_it_makes(framework: Framework, target: Adapter, case: Case) -> set[str] | None:
    """The frameworks of its module or its output, or `None` if it fails."""
    try:
        with framework.checking(framework.existing_device("CPU")), np.errstate(all="ignore"):
            subject = framework.subject(framework, target, case)
            made = subject.object
            if made is None:
                made = subject.forward_and_backward(subject.tensors(), None)["outputs"][0]
    except UsageError:
        raise
    except (Exception, SystemExit):
        return None
    return frameworks_in(made) - {"numpy"}
