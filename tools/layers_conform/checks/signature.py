"""Checks the names, order and defaults of the arguments."""

import inspect

from layers_conform.reading.inputs import layout_argument
from layers_conform.seam.subject import parameters_of
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    spec = trial.spec
    optional = None if trial.own else layout_argument(spec)
    renamed = {k: v for k, v in trial.target.arguments.items() if (k, v) != (optional, None)}
    found = parameters_of(trial.framework.subject.takes_options(trial.target.implementation))
    named = {n: p for n, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    by_position = [name for name, p in named.items() if p.kind is not p.KEYWORD_ONLY]
    trial.case = (
        f"{spec.name}({', '.join(str(p.replace(annotation=p.empty)) for p in found.values())})"
    )
    covered: set[str] = set()
    is_positional = trial.is_keras or spec.kind == "function"  # Other modules start with sizes.
    for position, (name, parameter) in enumerate(spec.parameters.items()):
        theirs = renamed.get(name, name)
        if (
            theirs is None
            or (name == "seed" and theirs not in named and not trial.is_keras)
            or name not in spec.doc.args
            or (name == optional and theirs not in named)
        ):
            continue
        trial.clause = spec.doc.args[name].clause
        trial.require(theirs in named, f"There is no argument `{theirs}`.")
        covered.add(theirs)
        if parameter.kind is not parameter.KEYWORD_ONLY and not renamed and is_positional:
            trial.require(
                by_position[position : position + 1] == [name],
                f"`{name}` must be positional argument {position + 1}.",
            )
        default, due = (_default(p) for p in (named[theirs], parameter))
        trial.require(default == due, f"`{theirs}` has {default}, but the spec gives it {due}.")
    trial.clause = spec.doc.formula
    covered |= {*trial.target.sizes, *trial.framework.subject.supplied}
    required = [n for n, p in named.items() if n not in covered and p.default is p.empty]
    trial.require(not required, f"Arguments that the spec lacks need defaults: {required}.")
    if trial.own and trial.is_keras and spec.kind == "layer":
        _call_signature(trial)


def _call_signature(trial: Trial) -> None:
    """Other checks pass the first input by position, and users may pass it by name."""
    call = getattr(trial.target.implementation, "call", None)
    found = [*inspect.signature(call).parameters.values()][1:] if call else []
    name = next(iter(trial.spec.tensors), None)
    if name and found and found[0].kind is not found[0].VAR_POSITIONAL:
        trial.clause = trial.spec.doc.call_arguments[name].clause
        due = trial.target.arguments.get(name) or name
        trial.require(found[0].name == due, f"`call` must name its first argument `{due}`.")


def _default(parameter: inspect.Parameter) -> str:
    value = parameter.default
    if value is parameter.empty:
        return "no default"
    return f"the default {float(value) if type(value) is int else value!r}".removesuffix(".0")
