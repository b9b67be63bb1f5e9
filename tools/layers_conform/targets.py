"""The implementation under test, and how its names map onto a spec's."""

import copy
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layers_conform.errors import Clause, SpecError, UsageError, suggest
from layers_conform.reading.catalogue import LIBRARY_SPECS, import_module
from layers_conform.reading.inputs import layout_argument
from layers_conform.reading.rules import check_replacements, required_names
from layers_conform.reading.spec import Spec
from layers_specs import Array

Layout = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A target whose names, weights or way of being called differ from the spec's.

    Attributes:
        implementation: The class or function.
        arguments: Maps the spec's names to the implementation's, or to `None` where it has no
            such argument. That argument then keeps the spec's default, unless `cases` has a rule.
        weights: The spec's weight names, in the implementation's order. Or it maps each to the
            implementation's name, or to that and a function that puts the spec's array in its
            layout: `{"kernel": ("weight", np.transpose)}`.
        cases: Rules that replace the spec's, to leave out what the implementation does not offer.
        sizes: Arguments that follow from the inputs. Each is the name of an axis, or a function
            that asks for such names: `{"normalized_shape": "depth"}`.
        call: Calls the layer or the function, as in `lambda layer, x: jax.vmap(layer)(x)`.
    """

    implementation: Callable[..., Any]
    _: dataclasses.KW_ONLY
    arguments: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    weights: Sequence[str] | Mapping[str, str | tuple[str, Layout]] | None = None
    cases: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sizes: Mapping[str, str | Callable[..., Any]] = dataclasses.field(default_factory=dict)
    call: Callable[..., Any] | None = None
    _where: Clause = dataclasses.field(init=False, repr=False, compare=False)
    # Where `--target` found it, and whether that name is the adapter's or the implementation's.
    location: str = dataclasses.field(default="", init=False, repr=False, compare=False)
    is_named: bool = dataclasses.field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        caller = traceback.extract_stack(limit=3)[0]  # Above this method and `__init__`.
        object.__setattr__(self, "_where", Clause("", caller.filename, caller.lineno or 1))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the implementation with arguments named as in the spec."""
        return self.implementation(*args, **self.renamed(kwargs))

    def name(self, argument: str) -> str | None:
        return self.arguments.get(argument, argument)

    def renamed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        named = {self.name(name): value for name, value in arguments.items()}
        return {name: value for name, value in named.items() if name is not None}

    def weight_name(self, name: str) -> str:
        assert isinstance(self.weights, Mapping)
        entry = self.weights[name]
        return entry if isinstance(entry, str) else entry[0]

    def layout_of(self, name: str) -> Layout | None:
        entry = self.weights.get(name) if isinstance(self.weights, Mapping) else None
        return None if entry is None or isinstance(entry, str) else entry[1]

    def changed(self, **changes: Any) -> "Adapter":
        """Like `dataclasses.replace`, and it keeps where the adapter came from."""
        other = copy.copy(self)
        for name, value in changes.items():
            object.__setattr__(other, name, value)
        return other


def resolve(target: Any) -> Adapter:
    """Returns the adapter for `"module:name"`, `"file.py:name"` or the object itself."""
    found_at = ""
    if isinstance(target, str):
        location, _, attributes = target.rpartition(":")
        if not location or not attributes:
            raise UsageError(f"Write the target as module:name or file.py:name, not {target!r}.")
        target = import_module(location)
        found_at = f"{target.__name__}:{attributes}"
        for attribute in attributes.split("."):
            if not hasattr(target, attribute):
                public = [name for name in dir(target) if not name.startswith("_")]
                raise UsageError(f"{location} has no {attribute}. {suggest(attribute, public)}")
            target = getattr(target, attribute)
    if not callable(target):
        raise UsageError(f"The target must be a class or a function, not {target!r}.")
    adapter = target if isinstance(target, Adapter) else Adapter(target)
    return adapter.changed(location=found_at, is_named=adapter is target) if found_at else adapter


def own_target(spec: Spec) -> str:
    """Where a spec's own implementation is."""
    if spec.declared.target:
        return spec.declared.target
    package, *modules = spec.definition.__module__.split(".")
    if package != LIBRARY_SPECS:
        raise UsageError(
            f"{spec.name} has no implementation to judge. Add target='module:{spec.name}' to its "
            f"`@spec`, or pass --spec={spec.name} --target=module:{spec.name}."
        )
    return f"layers_lib{'.research' if modules[:1] == ['research'] else ''}:{spec.name}"


def check_adapter(spec: Spec, target: Adapter) -> None:
    """Refuses a name that the spec lacks, and a rule that has no effect."""
    arguments = [*spec.parameters, *spec.doc.call_arguments, "training", "key"]
    for name in target.arguments:
        if name not in arguments:
            problem = f"The adapter names {name!r}, which {spec.name} does not have."
            raise SpecError(target._where, f"{problem} {suggest(name, arguments)}")
    known = [*spec.dimensions, *spec.parameters, *spec.declared.cases, *target.cases]
    for rule in target.sizes.values():
        for name in [rule] if isinstance(rule, str) else required_names(rule):
            if name not in known:
                problem = (
                    f"The adapter's `sizes` ask for {name!r}, which is no axis of {spec.name}."
                )
                raise SpecError(target._where, f"{problem} {suggest(name, known)}")
    check_replacements(spec, target.cases, target._where)


def without_an_absent_layout(spec: Spec, target: Adapter) -> Adapter:
    """Lets a layer that is only channels last leave out the argument that moves the channels."""
    name = layout_argument(spec)
    if name is None or name in target.arguments:
        return target
    for constructor in getattr(target.implementation, "__mro__", [target.implementation]):
        parameters = inspect.signature(constructor).parameters
        if name in parameters:
            return target
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            break
    return target.changed(arguments={**target.arguments, name: None})


def rules_for(spec: Spec, target: Adapter) -> dict[str, Any]:
    """The rules that keep cases within what `target` offers."""
    absent = [name for name, mapped in target.arguments.items() if mapped is None]
    parameters = {**spec.call_options, **spec.parameters}
    defaults = {name: p.default for name in absent if (p := parameters.get(name))}
    return {**dict.fromkeys(absent), **defaults, **target.cases}
