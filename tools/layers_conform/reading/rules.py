"""Follows each rule of `cases` to what it changes. One that changes nothing tests nothing."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from layers_conform.errors import Clause, SpecError, suggest

if TYPE_CHECKING:
    from layers_conform.reading.spec import Spec

Rules = Mapping[str, Any]

_SUPPLIED = ("rng", "shape", "outputs", "cotangent")


def is_rule_function(rule: Any) -> bool:
    """Whether `rule` computes a value. Other callables, such as layers, are values."""
    return inspect.isfunction(rule) or isinstance(rule, functools.partial)


@functools.lru_cache(maxsize=4096)
def required_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters of a rule that have no default."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.default is p.empty)


def check_rules(spec: "Spec") -> None:
    """Refuses a rule that has no effect, and a name that nothing provides."""
    declared, doc = spec.declared, spec.doc
    if not spec.has_reference:
        _check_without_a_reference(spec)
        return
    overrides = _overrides(spec)
    for where, rules in [(doc.whole, declared.cases), *overrides]:
        _check_names_exist(spec, rules.values(), where)
    _check_names_exist(spec, _conditions(spec), doc.whole)
    # A helper in `cases` may serve only the rules of `hard` or `raises`.
    reached = _reached(spec, {}).union(*(_reached(spec, rules) for _, rules in overrides))
    _check_all_reached(spec, declared.cases, reached, doc.whole)
    for where, rules in overrides:
        _check_all_reached(spec, rules, _reached(spec, rules), where)
    given = {*declared.cases, *spec.dimensions}
    entries = {**doc.call_arguments, **doc.args}
    for name, parameter in {**spec.options, **spec.call_options}.items():
        if parameter is not None and parameter.default is parameter.empty and name not in given:
            raise SpecError(
                entries[name].clause,
                f"`{name}` has no default. Open its description with a shape pattern, or add "
                f"`cases={{{name!r}: choice(...)}}` to `@spec`.",
            )
    if declared.hard and not spec.tensors:
        problem = "`hard` has no effect, since no argument has a shape pattern. Remove it."
        raise SpecError(doc.whole, problem)


def check_replacements(spec: "Spec", rules: Rules, where: Clause) -> None:
    """Holds an adapter's `cases` to the same standard."""
    if rules and not spec.has_reference:
        problem = f"`cases` has no effect: {spec.name} has no reference, so no case is drawn."
        raise SpecError(where, f"{problem} Remove it.")
    check_no_bare_lists(spec, rules, where)
    _check_names_exist(spec, rules.values(), where, also=rules)
    others = [_reached(spec, {**each, **rules}) for _, each in _overrides(spec)]
    _check_all_reached(spec, rules, _reached(spec, rules).union(*others), where)


def check_no_bare_lists(spec: "Spec", rules: Rules, where: Clause) -> None:
    for name, rule in rules.items():
        if isinstance(rule, list | set | range) and name not in spec.tensors:
            raise SpecError(
                where,
                f"The rule for `{name}` is {rule!r}. To draw one of its values write "
                f"choice(*{rule!r}); to pass it whole write choice({rule!r}).",
            )


def _check_without_a_reference(spec: "Spec") -> None:
    for argument in ("cases", "hard", "ensures"):
        if getattr(spec.declared, argument):
            raise SpecError(
                spec.doc.whole,
                f"`{argument}` has no effect: {spec.name} has no reference, so no case is drawn. "
                "Remove it, and show its options under 'Examples:' or in `probes`.",
            )
    if any(p.kind is p.VAR_KEYWORD for p in spec.parameters.values()):
        return
    for entry, trigger in spec.triggers():
        if isinstance(trigger, Mapping):
            _check_all_reached(spec, trigger, set(spec.parameters), entry.clause)


def _overrides(spec: "Spec") -> list[tuple[Clause, Rules]]:
    """The rules of `hard` and of `raises`, each with its clause."""
    hard = [(spec.doc.quoted(words), each.cases) for words, each in spec.declared.hard.items()]
    return hard + [(e.clause, rules) for e, rules in spec.triggers() if isinstance(rules, Mapping)]


def _conditions(spec: "Spec") -> list[Any]:
    declared = spec.declared
    return [
        *declared.ensures.values(),
        declared.rounding_gain,
        declared.takes_mask,
        declared.causal,
        declared.whole_batch,
    ]


def _asked(rules: Iterable[Any]) -> set[str]:
    """The names that `rules` ask for. The rule for a list of tensors may be a list of rules."""
    names: set[str] = set()
    for rule in rules:
        if is_rule_function(rule):
            names |= {*required_names(rule)}
        elif isinstance(rule, list | tuple):
            names |= _asked(rule)
    return names


def _check_names_exist(
    spec: "Spec", rules: Iterable[Any], where: Clause, also: Iterable[str] = ()
) -> None:
    known = {*spec.parameters, *spec.doc.call_arguments, *spec.dimensions, *also}
    known |= {*spec.declared.cases, *(name for _, each in _overrides(spec) for name in each)}
    for name in sorted(_asked(rules) - known - {*_SUPPLIED}):
        raise SpecError(where, f"A rule asks for `{name}`. {suggest(name, sorted(known))}")


def _passed(spec: "Spec") -> set[str]:
    """The names whose values reach the target."""
    # A loss or a metric takes three tensors: the labels, the predictions and their weights.
    tensors = [*spec.tensors][: 3 if spec.kind in ("loss", "metric") else None]
    names = {*spec.options, *spec.call_options, *tensors}
    if spec.kind == "function" and spec.declared.random:
        names -= {"seed"}
    return names | {*(["mask"] if spec.mask else []), *(["training"] * (spec.kind == "layer"))}


def _reached(spec: "Spec", replacements: Rules) -> set[str]:
    """The names that the target or the reference depends on, when `replacements` are in force."""
    rules = {**spec.declared.cases, **replacements}
    patterns = {**spec.tensors, **({"mask": spec.mask} if spec.mask else {})}
    returned = {n for d in spec.returns.dimensions for n in d.names} if spec.returns else set()
    reached: set[str] = set()
    waiting = _passed(spec) | _asked(_conditions(spec)) | (returned - set(spec.dimensions))
    while waiting:
        reached.add(name := waiting.pop())
        needs = _asked([rules.get(name)])
        if name in patterns:
            needs -= {"rng", "shape"}
            if patterns[name].is_list or name not in rules or _follows_its_shape(rules[name]):
                needs |= {n for d in patterns[name].dimensions for n in d.names}
        waiting |= needs - reached
    # Every rule runs, so `None` also serves to stop one that a bad value would upset.
    stopped = [name for name, rule in replacements.items() if rule is None]
    return reached | {name for name in stopped if is_rule_function(spec.declared.cases.get(name))}


def _follows_its_shape(rule: Any) -> bool:
    if is_rule_function(rule):
        return "shape" in required_names(rule) or "rng" not in required_names(rule)
    return rule is not None and not isinstance(rule, np.ndarray | list)


def _check_all_reached(spec: "Spec", rules: Rules, reached: set[str], where: Clause) -> None:
    for name in rules:
        if name not in reached:
            raise SpecError(where, f"The rule `{name}` has no effect. {_fix(spec, name, reached)}")


def _fix(spec: "Spec", name: str, reached: set[str]) -> str:
    if name in spec.dimensions:
        return "No tensor takes its size from it. Let the tensor's rule ask for `shape`."
    if name == "mask" and spec.kind != "function":
        return "Describe it under 'Call arguments:', as in 'mask: `Bool[batch time]`.'"
    if name == "training":
        return "Only a layer is called with `training`. Remove the rule."
    if name == "seed" and name in spec.options:
        return "The judge seeds a random function itself. Remove the rule."
    if name in spec.doc.call_arguments and spec.kind == "function":
        return "Describe a function's arguments under 'Args:'."
    if name in spec.doc.call_arguments:
        return "Keras gives a loss or a metric no such argument. Make it the constructor's."
    if name in spec.parameters:
        return "Give each keyword that should vary an argument of its own."
    nearest = suggest(name, sorted(reached))
    return f"It is no argument or axis, and no rule in use asks for it. {nearest}"
