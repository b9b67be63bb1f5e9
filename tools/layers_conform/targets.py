"""The implementation under test, and how its names map onto a spec's."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layers_conform.errors import Clause, SpecError, UsageError, suggest
from layers_conform.reading.catalogue import LIBRARY_SPECS, import_module, spec_of
from layers_conform.reading.inputs import layout_argument
from layers_conform.reading.rules import check_replacements
from layers_conform.reading.spec import Spec
from layers_specs import Layer


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A target whose argument names or weight order differ from the spec's.

    Attributes:
        implementation: The class or function.
        arguments: Maps the spec's names to the implementation's, or to `None` where it has no
            such argument. That argument then keeps the spec's default, unless `cases` has a rule.
        weights: The spec's weight names, in the implementation's order.
        cases: Rules that replace the spec's, to leave out what the implementation does not offer.
    """

    implementation: Callable[..., Any]
    _: dataclasses.KW_ONLY
    arguments: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    weights: Sequence[str] | None = None
    cases: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _where: Clause = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        caller = traceback.extract_stack(limit=3)[0]  # Above this method and `__init__`.
        object.__setattr__(self, "_where", Clause("", caller.filename, caller.lineno or 1))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the implementation with arguments named as in the spec."""
        renamed = {self.arguments.get(name, name): value for name, value in kwargs.items()}
        return self.implementation(*args, **{k: v for k, v in renamed.items() if k is not None})


def resolve(target: Any) -> Adapter:
    """Returns the adapter for `"module:name"`, `"file.py:name"` or the object itself."""
    if isinstance(target, str):
        location, _, attributes = target.rpartition(":")
        if not location or not attributes:
            raise UsageError(f"Write the target as module:name or file.py:name, not {target!r}.")
        target = import_module(location)
        for attribute in attributes.split("."):
            if not hasattr(target, attribute):
                public = [name for name in dir(target) if not name.startswith("_")]
                raise UsageError(f"{location} has no {attribute}. {suggest(attribute, public)}")
            target = getattr(target, attribute)
    if not callable(target):
        raise UsageError(f"The target must be a class or a function, not {target!r}.")
    return target if isinstance(target, Adapter) else Adapter(target)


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
    arguments = [*spec.parameters, *spec.doc.call_arguments]
    for name in target.arguments:
        if name not in arguments:
            problem = f"The adapter names {name!r}, which {spec.name} does not have."
            raise SpecError(target._where, f"{problem} {suggest(name, arguments)}")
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
    return dataclasses.replace(target, arguments={**target.arguments, name: None})


def rules_for(spec: Spec, target: Adapter) -> dict[str, Any]:
    """The rules that keep cases within what `target` offers."""
    absent = [name for name, mapped in target.arguments.items() if mapped is None]
    parameters = {**spec.call_options, **spec.parameters}
    defaults = {name: p.default for name in absent if (p := parameters.get(name))}
    return {**dict.fromkeys(absent), **defaults, **target.cases}


def construct(target: Adapter, options: Mapping[str, Any], dtype: str | None = None) -> Any:
    """Calls `target`, with a real layer in place of each instance of a layer spec."""
    real = {name: implemented(value, dtype) for name, value in options.items()}
    return target(**real, **({"dtype": dtype} if dtype and takes_dtype(target) else {}))


def implemented(value: Any, dtype: str | None = None) -> Any:
    """Replaces instances of layer specs in `value` with their own implementations."""
    if isinstance(value, list | tuple):
        return type(value)(implemented(each, dtype) for each in value)
    if not isinstance(value, Layer):
        return value
    definition: Any = type(value)
    spec = spec_of(definition)
    options = {name: getattr(value, name) for name in spec.options}
    return construct(resolve(own_target(spec)), options, dtype)


def takes_dtype(target: Adapter) -> bool:
    parameters = inspect.signature(target.implementation).parameters.values()
    return any(p.name == "dtype" or p.kind is p.VAR_KEYWORD for p in parameters)
