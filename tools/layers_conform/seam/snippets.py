"""Spells a failing case as Python that runs without the judge."""

import contextlib
import functools
import keyword
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case, Values
from layers_conform.cases.reference import declared_gradients, evaluate
from layers_conform.errors import Unsuitable
from layers_conform.seam.subject import Call, Subject
from layers_conform.targets import Adapter
from layers_specs import Array

_MOST_WRITTEN_OUT = 600
_MOST_DUE = 48
_TAKEN = ("layer", "np", "outputs", "rng", "run", "target", "tf", "jax", "jnp", "torch", "keras")


class Code(str):
    """Text that stands in a call as it is."""

    def __repr__(self) -> str:
        return str(self)


def snippet(subject: Subject) -> str:
    """Returns Python that repeats the subject's last run, and says what the reference gives."""
    call = subject.latest
    lines = subject.framework.source(subject, call)
    if any("rng." in line for line in lines):
        lines.insert(
            0, "rng = np.random.default_rng(0)  # Large arrays are drawn alike, not copied."
        )
    else:
        with contextlib.suppress(Unsuitable, ValueError, IndexError):
            lines += _due(subject.case.with_values(call.inputs), call)
    lines += ["import numpy as np"] * any(re.search(r"\bnp\.", line) for line in lines)
    imports = sorted({line for line in lines if line.startswith(("import ", "from "))})
    ordered = sorted(imports, key=lambda line: line.startswith("from "))
    return "\n".join([*ordered, "", *(line for line in lines if line not in imports)])


def identifiers(inputs: Values) -> dict[str, str]:
    """A variable's name for each key, such as `inputs_1` for `inputs[1]`."""
    names = {key: re.sub(r"\W+", "_", key).strip("_") for key in inputs}
    return {k: f"{n}_" if keyword.iskeyword(n) or n in _TAKEN else n for k, n in names.items()}


def literal(array: Array) -> str:
    """An expression for `array`, or for a large one, for an array of its shape and spread."""
    shape = tuple(array.shape)
    if not array.size:
        return f"np.zeros({shape})"
    if array.dtype.kind in "biu":
        if array.size <= _MOST_WRITTEN_OUT:
            return repr(array.tolist())
        return f"rng.integers({int(array.min())}, {int(array.max()) + 1}, {shape})"
    wide = array.astype(float)
    if array.size > _MOST_WRITTEN_OUT:
        return f"rng.normal({wide.mean():.6g}, {wide.std():.3g}, {shape})"
    fits = np.array_equal(wide.astype(np.float32), wide)
    shortest = np.array([float(str(x)) for x in wide.astype(np.float32).flat]).reshape(shape)
    return re.sub(r"\b(inf|nan)\b", r"np.\1", repr((shortest if fits else wide).tolist()))


def target(
    adapter: Adapter,
    constructor_arguments: Mapping[str, Any] | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    is_made: bool = False,
) -> tuple[list[str], str]:
    """The lines that import the target and make `layer`, and the expression that calls it."""
    value = adapter.implementation
    if isinstance(value, functools.partial) and not value.args and _imported(value.func)[0]:
        if constructor_arguments is None:
            kwargs = value.keywords | dict(kwargs)
        else:
            constructor_arguments = value.keywords | dict(constructor_arguments)
        value = value.func
    lines, name = _imported(value)
    if adapter.location and (adapter.call or not lines):
        module, _, attribute = adapter.location.rpartition(":")
        adapted = attribute if adapter.is_named else ""
        name = name if lines else f"{attribute}.implementation" if adapted else attribute
        lines.append(f"from {module} import {attribute.partition('.')[0]}")
    elif not lines:
        lines, adapted = [f"{name} = ...  # Your target."], "adapter"
    else:
        adapted = "adapter"
    if constructor_arguments is not None:
        made = name if is_made else f"{name}({_spelled((), constructor_arguments)})"
        lines, name = [*lines, f"layer = {made}"], "layer"
    if adapter.call:
        lines += ["adapter = ...  # Your adapter."] * (adapted == "adapter")
        return lines, f"{adapted}.call({_spelled([Code(name), *args], kwargs)})"
    return lines, f"{name}({_spelled(args, kwargs)})"


def _imported(value: Any) -> tuple[list[str], str]:
    """Imports `value` from the shortest path that has it, if it has a name of its own."""
    name, parts = (
        getattr(value, "__name__", ""),
        (getattr(value, "__module__", "") or "").split("."),
    )
    modules = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    for module in (*modules[:-1], f"{parts[0]}.layers", modules[-1]):
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
            return [f"from {module} import {name}"], name
    return [], "target"


def _spelled(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return f"np.array({literal(value)})"
        return repr(value.item() if isinstance(value, np.generic) else value)

    return ", ".join([*map(spell, args), *(f"{k}={spell(v)}" for k, v in kwargs.items())])


def _due(case: Case, call: Call) -> list[str]:
    spec = case.spec
    if spec.declared.random or (spec.is_random and case.training):
        return []
    whose = "In float64 it gives" if spec.self_referential else "The reference gives"
    outputs = evaluate(case).outputs
    lines = [f"# {whose} {_rounded(o)}" for o in outputs if o.size <= _MOST_DUE and o.dtype != "O"]
    if call.cotangents is None:
        return lines
    declared = declared_gradients(case, None, call.cotangents)
    for key, value in case.pick("float", "weight").items():
        if 0 < value.size <= _MOST_DUE:
            ways = np.eye(value.size).reshape(-1, *value.shape)
            slopes = (
                derivatives.total_slope(case, None, call.cotangents, {key: w}, 1e-6) for w in ways
            )
            due = declared[key] if key in declared else np.reshape([*slopes], value.shape)
            lines.append(f"# The gradient for {key} should be {_rounded(due)}")
    return lines


def _rounded(array: Array) -> Any:
    return np.reshape([float(f"{x:.6g}") for x in np.ravel(array)], np.shape(array)).tolist()
