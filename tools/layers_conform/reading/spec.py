"""A spec as the judge sees it: a definition, its declaration and its docstring, in agreement."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from layers_conform.errors import Clause, SpecError, suggest
from layers_conform.reading.docstrings import Docstring, Entry, read_docstring
from layers_conform.reading.patterns import Dimension, Pattern
from layers_conform.reading.rules import check_no_bare_lists, check_rules
from layers_specs import Hard, Layer, Loss, Metric
from layers_specs._declare.decorator import Code, Declaration, Trigger
from layers_specs._declare.kinds import parameter_names
from layers_specs._declare.kit import Situations

Kind = Literal["function", "layer", "loss", "metric"]

_LAWS = (
    *("same_values", "same_gradients", "state_updated_once", "recomputes"),
    *("masks", "losses", "closures", "sparse_gradients", "weight_updates", "any_arguments"),
    *("second_order", "unbuilt", "inherited_training", "mixed_precision", "replicas"),
    *("logits", "bare_logits", "python_state", "nesting", "stands_in", "keeps_no_activations"),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """One spec.

    Attributes:
        is_stand_in: Whether the judge made it up, for a target that has none.
        plain_version: The adapter of `--reference`, which is then its reference.
        in_float32: The same spec, with that reference run in float32.
        may_widen: Whether 16-bit inputs may give float32 outputs, and float64 ones too.
    """

    name: str
    definition: Any
    declared: Declaration
    doc: Docstring
    is_stand_in: bool = False
    plain_version: Any = None
    in_float32: "Spec | None" = None
    may_widen: bool = False
    reference_roundoff: float = sys.float_info.epsilon

    @functools.cached_property
    def kind(self) -> Kind:
        bases: dict[Kind, type] = {"layer": Layer, "loss": Loss, "metric": Metric}
        for kind, base in bases.items():
            if inspect.isclass(self.definition) and issubclass(self.definition, base):
                return kind
        return "function"

    @property
    def self_referential(self) -> bool:
        """Whether its reference is the target itself."""
        return self.is_stand_in and self.plain_version is None

    @property
    def is_library(self) -> bool:
        return bool(self.definition.__module__.startswith("layers_specs."))

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.definition).parameters

    @functools.cached_property
    def tensors(self) -> dict[str, Pattern]:
        """The tensor arguments of a call, apart from a Keras mask."""
        entries = self.doc.args if self.kind == "function" else self.doc.call_arguments
        found = {name: entry.pattern for name, entry in entries.items() if entry.pattern}
        if self.kind != "function":
            found.pop("mask", None)
        return found

    @functools.cached_property
    def options(self) -> dict[str, inspect.Parameter]:
        """The arguments that are not tensors."""
        return {
            name: parameter
            for name, parameter in self.parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and not (self.kind == "function" and name in self.tensors)
        }

    @functools.cached_property
    def call_options(self) -> dict[str, inspect.Parameter | None]:
        """A layer's call arguments that are not tensors, with the reference's parameter, if any."""
        if self.kind != "layer" or not self.has_reference:
            return {}
        taken = inspect.signature(self.definition.call).parameters
        others = {*self.tensors, *self.options, "mask", "training"}
        return {name: taken.get(name) for name in self.doc.call_arguments if name not in others}

    @functools.cached_property
    def dimensions(self) -> dict[str, Dimension]:
        """Each name in the inputs' patterns, with an entry in which it stands."""
        patterns = [p for p in (*self.tensors.values(), self.mask) if p]
        return {name: d for p in patterns for d in p.dimensions for name in d.names}

    @property
    def mask(self) -> Pattern | None:
        entry = self.doc.call_arguments.get("mask")
        return entry.pattern if entry else None

    @property
    def returns(self) -> Pattern | None:
        return self.doc.returns.pattern if self.doc.returns else None

    @property
    def has_noise(self) -> bool:
        return hasattr(self.definition, "draw_noise")

    @property
    def is_random(self) -> bool:
        # A stand-in cannot predict a random target, so its cases keep to inference.
        unpredictable = self.is_stand_in and "training" in self.declared.cases
        return self.has_noise or self.declared.random or unpredictable

    @property
    def has_reference(self) -> bool:
        """Whether NumPy can compute what it returns."""
        if self.declared.utility:
            return False
        if self.kind == "function":
            return not self.declared.laws
        return hasattr(self.definition, "call")

    @property
    def computes_on_tensors(self) -> bool:
        return self.has_reference and bool(self.tensors or self.returns)

    @property
    def differentiable(self) -> bool:
        dtypes = {e.dtype for pattern in self.tensors.values() for e in pattern.elements}
        return (
            self.computes_on_tensors
            and self.kind != "metric"
            and self.declared.gradient != "none"
            and not self.declared.random
            and ("Float" in dtypes or self.kind == "layer")
            and (not self.returns or any(e.dtype == "Float" for e in self.returns.elements))
        )

    def is_optional(self, tensor: str) -> bool:
        owner = self.definition if self.kind == "function" else self.definition.call
        parameter = inspect.signature(owner).parameters.get(tensor)
        return tensor == "sample_weight" or (parameter is not None and parameter.default is None)

    def laws(self) -> Iterator[tuple[str, str]]:
        """Yields each law after the words of the docstring that promise it."""
        for quotation, laws in self.declared.laws.items():
            for law in [laws] if isinstance(laws, str) else laws:
                yield quotation, law

    def triggers(self) -> Iterator[tuple[Entry, Trigger]]:
        """Yields each trigger with the `Raises` entry that it quotes."""
        for quotation, triggers in self.declared.raises.items():
            words = " ".join(quotation.split())
            entries = [entry for entry in self.doc.raises if words in entry.clause.text]
            if len(entries) != 1:
                raise SpecError(
                    self.doc.whole,
                    f"The key {quotation!r} of `raises` must quote exactly one 'Raises:' entry, "
                    f"but {len(entries)} contain it.",
                )
            for trigger in _listed(triggers):
                yield entries[0], trigger

    def accepted(self) -> Iterator[tuple[Clause, Code]]:
        """Yields the code in `accepts` with the clause that it quotes."""
        for quotation, codes in self.declared.accepts.items():
            for code in _listed(codes):
                yield self.doc.quoted(quotation), code


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def read_spec(definition: Any) -> Spec:
    """Reads a definition marked with `@spec`, or raises a `SpecError` that says what to fix."""
    spec = Spec(
        definition.__name__, definition, definition.__declaration__, read_docstring(definition)
    )
    _check_types(spec)
    _check_arguments(spec)
    _check_clauses_are_bound(spec)
    check_rules(spec)
    return spec


def _check_types(spec: Spec) -> None:
    declared, where = spec.declared, spec.doc.whole
    entries: dict[str, tuple[Any, str]] = {
        "cases": (object, "{'rate': choice(0.1, 0.5)}"),
        "raises": (Mapping | Callable | Situations | str, "{'its words': {'rate': -1.0}}"),
        "accepts": (Callable | Situations | str, "{'its words': lambda Dropout: Dropout(0.0)}"),
        "hard": (Hard, "{'its words': Hard({'rate': 0.999})}"),
        "ensures": (Callable, "{'its words': lambda outputs: outputs >= 0}"),
        "laws": (Sequence, "{'its words': 'same_values'}"),
        "exceptions": (str, "{'litert': 'The reason.'}"),
    }
    for argument, (kind, example) in entries.items():
        given = getattr(declared, argument)
        values = [*given.values()] if isinstance(given, Mapping) else []
        if argument in ("raises", "accepts"):
            values = [each for value in values for each in _listed(value)]
        if not isinstance(given, Mapping) or not all(isinstance(v, kind) for v in values):
            raise SpecError(where, f"Write `{argument}` as {example}, not {given!r}.")
    if isinstance(declared.target, str) and ":" not in declared.target:
        raise SpecError(where, f"Write `target` as 'module:name', not {declared.target!r}.")
    check_no_bare_lists(spec, declared.cases, where)
    for name in [declared.bounded] if isinstance(declared.bounded, str) else declared.bounded:
        if name not in spec.tensors or isinstance(declared.bounded, str):
            raise SpecError(where, f"`bounded` must list some of {[*spec.tensors]}, not {name!r}.")


def _check_arguments(spec: Spec) -> None:
    doc = spec.doc
    is_class = inspect.isclass(spec.definition) and not spec.declared.utility
    if is_class and spec.kind == "function":
        raise SpecError(
            doc.whole, "Subclass `Layer`, `Loss` or `Metric`, or declare `utility=True`."
        )
    for name, entry in doc.args.items():
        if name.lstrip("*") not in spec.parameters:
            fix = suggest(name, spec.parameters) if spec.parameters else "Add it."
            if is_class and name in vars(spec.definition):
                fix = f"Give the field a type, as in `{name}: float = 1.0`."
            raise SpecError(entry.clause, f"`{name}` is not an argument of {spec.name}. {fix}")
    for name in spec.parameters:
        if name not in (documented.lstrip("*") for documented in doc.args):
            raise SpecError(doc.whole, f"Describe `{name}` under 'Args:'.")
    if spec.kind == "function" or spec.declared.utility:
        return
    if not spec.has_reference and not spec.declared.laws:
        raise SpecError(doc.whole, f"Give {spec.name} a `call` method: it is the reference.")
    if not spec.tensors:
        raise SpecError(
            doc.whole,
            "Describe the inputs under 'Call arguments:', as in 'inputs: `Float[batch depth]`.'",
        )
    supplied = {"self", "weights", "mask", "training", "noise", *doc.call_arguments}
    for name in parameter_names(spec.definition.call) if spec.has_reference else ():
        if name not in supplied:
            raise SpecError(doc.whole, f"Describe `{name}` under 'Call arguments:'.")
    if spec.has_noise != hasattr(spec.definition, "recover_noise"):
        raise SpecError(doc.whole, "Define both `draw_noise` and `recover_noise`, or neither.")


def _check_clauses_are_bound(spec: Spec) -> None:
    doc, declared = spec.doc, spec.declared
    if spec.has_reference and spec.tensors and not spec.returns:
        raise SpecError(
            doc.returns.clause if doc.returns else doc.whole,
            "Open 'Returns:' with a shape pattern, such as `Float[batch depth]`.",
        )
    triggered = [entry for entry, _ in spec.triggers()]
    for entry in doc.raises:
        if entry not in triggered:
            raise SpecError(
                entry.clause,
                "Nothing triggers this entry. Add `raises={'its words': {'argument': bad_value}}` "
                "to `@spec`.",
            )
    for quotation in (*declared.accepts, *declared.hard, *declared.ensures, *declared.laws):
        doc.quoted(quotation)
    for quotation, law in spec.laws():
        if law not in _LAWS:
            raise SpecError(doc.quoted(quotation), f"Unknown law {law!r}. {suggest(law, _LAWS)}")
    if declared.laws and not declared.probes:
        raise SpecError(doc.whole, "`laws` need `probes`, as in `lambda block: {'fn': block()}`.")
    if not callable(declared.gradient) and declared.gradient not in ("numeric", "none"):
        raise SpecError(doc.whole, "`gradient` must be 'numeric', 'none' or a function.")
    for check, reason in declared.exceptions.items():
        if not isinstance(reason, str) or not reason.strip():
            raise SpecError(doc.whole, f"Give the reason for the exception from {check!r}.")
