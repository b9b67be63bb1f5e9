"""The table of checks. Each is generic: all it knows of a layer comes from the spec."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from layers_conform.reading.inputs import layout_clause, ragged_clause
from layers_conform.reading.spec import Spec
from layers_conform.results import Subject


@dataclasses.dataclass(frozen=True)
class Check:
    """One column of the report.

    Attributes:
        location: Its function, as `module.name`. It is imported late, since it needs TensorFlow.
        applies: Whether it has anything to say about a spec.
        compares: What it must have compared, or else it is skipped.
        quick: Whether the quick profile runs it.
        quick_part: Where a cheap part of it is, which the quick profile runs in its place.
        by_name_only: Whether it is in no profile.
        on_cpu: Whether it runs on the CPU, whatever the device of the run.
    """

    location: str
    applies: Callable[[Spec], Any]
    compares: Subject = "facts"
    quick: bool = False
    quick_part: str = ""
    by_name_only: bool = False
    on_cpu: bool = False

    def load(self, *, in_part: bool = False) -> Callable[..., None]:
        module, _, name = (self.quick_part if in_part else self.location).partition(".")
        function: Callable[..., None] = getattr(
            importlib.import_module(f"{__name__}.{module}"), name
        )
        return function


def _written(spec: Spec) -> bool:
    return not spec.self_referential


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


def _decodes(spec: Spec) -> bool:
    documented = {"initial_state", "step"} <= spec.doc.methods.keys()
    return _is_layer(spec) and documented and bool(spec.declared.causal)


CHECKS = {
    "signature": Check("interface.signature", _written, quick=True),
    "examples": Check("interface.examples", lambda spec: spec.doc.examples, quick=True),
    "raises": Check("interface.raises", lambda s: s.doc.raises or s.declared.accepts, quick=True),
    "weights": Check("values.weights", lambda s: _written(s) and _is_layer(s), quick=True),
    "reference": Check(
        "values.reference", lambda s: _written(s) and s.has_reference, "values", quick=True
    ),
    "laws": Check("laws.laws", lambda spec: spec.declared.laws, quick=True),
    "gradients": Check(
        "gradients.first_order", lambda spec: spec.differentiable, "gradients", quick=True
    ),
    "execution": Check("values.execution", _on_tensors, "values", quick=True),
    "sizes": Check("sizes.sizes", _on_tensors, "values", quick=True),
    "history": Check("history.history", _takes_tensors, "values", quick=True),
    "side_effects": Check("side_effects.side_effects", _takes_tensors, quick=True),
    "second_order": Check("gradients.second_order", lambda spec: spec.differentiable, "values"),
    "hard_inputs": Check("values.hard_inputs", _takes_tensors, "values"),
    "large_inputs": Check("large.large_inputs", _keeps_examples_apart, "values"),
    "precision": Check("values.precision", _takes_tensors, "values"),
    "shapes": Check("shapes.shapes", _takes_tensors),
    "masks": Check("isolation.masks", lambda spec: _on_tensors(spec) and spec.mask, "values"),
    "causality": Check("isolation.causality", _keeps_examples_apart, "values"),
    "decoding": Check("decoding.decoding", _decodes, "values"),
    "layout": Check("layout.layout", layout_clause, "values"),
    "ragged": Check("ragged.ragged", ragged_clause, "values"),
    "randomness": Check("randomness.randomness", lambda spec: spec.is_random),
    "saving": Check(
        "saving.saving",
        lambda spec: _on_tensors(spec) and spec.kind != "function",
        quick_part="options.keeps_every_option",
    ),
    "litert": Check("saving.litert", _is_layer, "values", on_cpu=True),
    "replicas": Check("replicas.replicas", _on_tensors, "values", on_cpu=True),
    "tpu": Check("compiling.tpu", _makes_ops, by_name_only=True, on_cpu=True),
    "gpu": Check("compiling.gpu", _makes_ops, by_name_only=True, on_cpu=True),
}
