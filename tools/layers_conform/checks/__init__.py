"""The table of checks. Each is generic: all it knows of a layer comes from the spec.

The file of a check's name holds `check(trial)`, in NumPy alone. A file of that name under
`frameworks/*/checks/` adds what only one framework has. Some checks have only the latter.
"""

import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layers_conform.frameworks import Choice
from layers_conform.reading.inputs import layout_clause, ragged_clause
from layers_conform.reading.spec import Spec
from layers_conform.results import Compared


@dataclasses.dataclass(frozen=True)
class Check:
    """One column of the report.

    Attributes:
        applies: Whether it has anything to say about a spec.
        compares: What it must have compared, or else it is skipped.
        quick: Whether the quick profile runs it.
        quick_part: Whether the quick profile runs its files' `quick_part` in its place.
        of_the_interface: Whether it is about names and errors, not about the maths.
        by_name_only: Whether it is in no profile.
        on_cpu: Whether it runs on the CPU, whatever the device of the run.
    """

    applies: Callable[[Spec], Any]
    compares: Compared = "facts"
    quick: bool = False
    quick_part: bool = False
    of_the_interface: bool = False
    by_name_only: bool = False
    on_cpu: bool = False


def parts_of(check: str, choice: Choice) -> list[str]:
    """The modules that make up `check` for one framework. With none, it has no meaning there."""
    has_own = Path(__file__).with_name(f"{check}.py").exists()
    return [f"{__name__}.{check}"] * has_own + choice.parts_of(check)


def functions_of(check: str, choice: Choice, *, in_part: bool = False) -> list[Callable[..., None]]:
    modules = map(importlib.import_module, parts_of(check, choice))
    name = "quick_part" if in_part else "check"
    return [getattr(module, name) for module in modules if hasattr(module, name)]


def _written(spec: Spec) -> bool:
    return not spec.is_stand_in


def _on_tensors(spec: Spec) -> bool:
    return spec.computes_on_tensors


def _takes_tensors(spec: Spec) -> bool:
    return spec.computes_on_tensors and bool(spec.tensors)


def _makes_ops(spec: Spec) -> bool:
    return spec.computes_on_tensors or bool(spec.declared.laws)


def _is_layer(spec: Spec) -> bool:
    return spec.computes_on_tensors and spec.kind == "layer"


def _keeps_examples_apart(spec: Spec) -> bool:
    is_score = spec.kind in ("loss", "metric") or (spec.returns and not spec.returns.dimensions)
    return bool(spec.tensors) and _on_tensors(spec) and not is_score and not spec.declared.random


def _has_a_mask(spec: Spec) -> bool:
    """`--reference` shows what a boolean input hides."""
    switches = [e for p in spec.tensors.values() for e in p.elements if e.dtype == "Bool"]
    is_shown = spec.plain_version and not spec.declared.random
    return _on_tensors(spec) and bool(spec.mask or (switches and is_shown))


def _decodes(spec: Spec) -> bool:
    documented = {"initial_state", "step"} <= spec.doc.methods.keys()
    return _is_layer(spec) and documented and bool(spec.declared.causal)


CHECKS = {
    "signature": Check(_written, quick=True, of_the_interface=True),
    "examples": Check(lambda spec: spec.doc.examples, quick=True, of_the_interface=True),
    "raises": Check(
        lambda s: s.doc.raises or s.declared.accepts, quick=True, of_the_interface=True
    ),
    "weights": Check(lambda spec: _written(spec) and _is_layer(spec), quick=True),
    "reference": Check(lambda s: s.has_reference and not s.self_referential, "values", quick=True),
    "laws": Check(lambda spec: spec.declared.laws, quick=True),
    "gradients": Check(lambda spec: spec.differentiable, "gradients", quick=True),
    "execution": Check(_on_tensors, "values", quick=True),
    "sizes": Check(_on_tensors, "values", quick=True),
    "strides": Check(_takes_tensors, "values", quick=True),
    "history": Check(_takes_tensors, "values", quick=True),
    "side_effects": Check(_takes_tensors, quick=True),
    "second_order": Check(lambda spec: spec.differentiable, "values"),
    "hard_inputs": Check(_takes_tensors, "values"),
    "large_inputs": Check(_keeps_examples_apart, "values"),
    "precision": Check(_takes_tensors, "values"),
    "accumulation": Check(lambda spec: _takes_tensors(spec) and not spec.declared.random, "values"),
    "shapes": Check(_takes_tensors),
    "masks": Check(_has_a_mask, "values"),
    "causality": Check(_keeps_examples_apart, "values"),
    "decoding": Check(_decodes, "values"),
    "layout": Check(layout_clause, "values"),
    "ragged": Check(ragged_clause, "values"),
    "randomness": Check(lambda spec: spec.is_random),
    "saving": Check(lambda spec: _on_tensors(spec) and spec.kind != "function", quick_part=True),
    "litert": Check(_is_layer, "values", on_cpu=True),
    "replicas": Check(_on_tensors, "values", on_cpu=True),
    "tpu": Check(_makes_ops, by_name_only=True, on_cpu=True),
    "gpu": Check(_makes_ops, by_name_only=True, on_cpu=True),
}
