"""Calls the functions in a spec's `raises` and `accepts`, and says which one is running."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from layers_conform.comparing.namespace import as_written
from layers_conform.errors import SpecError, Unsuitable, suggest
from layers_conform.reading.catalogue import find_definitions, is_spec, spec_of
from layers_conform.reading.rules import is_rule_function, required_names
from layers_conform.targets import own_target, resolve
from layers_conform.trial import Trial
from layers_specs import Kit
from layers_specs._declare.kit import Situations

Function = Callable[..., Any]
Key = TypeVar("Key")


def expanded(triggers: Iterable[tuple[Key, Any]], kit: Kit | None) -> Iterator[tuple[Key, Any]]:
    """Puts the framework's own triggers in the place of each `Situations`."""
    for key, trigger in triggers:
        if not isinstance(trigger, Situations):
            yield key, trigger
        elif kit:
            yield from ((key, each) for each in kit.situations(trigger.name))


def prepared(trial: Trial, kit: Kit | None, trigger: Function) -> Callable[[], Any]:
    """Returns `trigger` with what it asks for, and makes it the trial's case.

    Both this and the result raise `Unsuitable` if the trigger cannot run on this target.
    """
    trial.case = describe(trigger)
    _require_offered(trial, written_keywords(trigger))
    given = {name: _provide(trial, kit, name) for name in required_names(trigger)}

    def run() -> None:
        trial.cases += 1
        try:
            trigger(**given)
        except Unsuitable:
            trial.cases -= 1
            raise

    return run


def _provide(trial: Trial, kit: Kit | None, name: str) -> Any:
    if name in (trial.spec.name, "target"):
        return _target(trial)
    if name == "kit":
        if kit is None:
            raise Unsuitable("Only Keras targets have a kit.")
        return kit
    module = inspect.getmodule(inspect.unwrap(trial.spec.definition))
    neighbours = {key: value for key, value in vars(module).items() if is_spec(value)}
    specs = {**find_definitions(), **neighbours}
    if name not in specs:
        fix = suggest(name, ["kit", "target", *specs])
        raise SpecError(trial.clause, f"A trigger asks for `{name}`. {fix}")
    return resolve(own_target(spec_of(specs[name]))).implementation


def _target(trial: Trial) -> Function:
    target: Function = as_written(trial)
    if not trial.target.arguments:
        return target

    def adapted(*args: Any, **kwargs: Any) -> Any:
        _require_offered(trial, kwargs)  # The adapter would drop such a keyword silently.
        return target(*args, **kwargs)

    return adapted


def _require_offered(trial: Trial, keywords: Iterable[str]) -> None:
    for name in keywords:
        if trial.target.arguments.get(name, name) is None:
            raise Unsuitable(f"The target has no `{name}`.")


def written_keywords(value: Any) -> set[str]:
    """The keywords in a trigger's source, and in the functions and mappings bound to it.

    Only the source shows what a trigger passes to a layer that it has made, such as a `mask`.
    """
    found: set[str] = set()
    seen: set[int] = set()
    waiting = [value]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Mapping):
            found |= {*value}
        elif isinstance(value, functools.partial):
            waiting += [value.func, *value.args, *value.keywords.values()]
        elif inspect.isfunction(value) and (node := _syntax(value)):
            found |= {n.arg for n in ast.walk(node) if isinstance(n, ast.keyword) and n.arg}
            waiting += _closure(value).values()
    return found


def describe(trigger: Function) -> str:
    """A trigger's source or name, the values that are bound to it, and its file and line."""
    function = trigger
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return _shown(trigger) + (f"\nAt {code.co_filename}:{code.co_firstlineno}." if code else "")


def _shown(value: Any, outer: tuple[Any, ...] = ()) -> str:
    if not is_rule_function(value):
        return " ".join(repr(value).split())
    if value in outer:
        return "itself"
    if isinstance(value, functools.partial):
        text = _shown(value.func, outer)
        bound = [*(("", each) for each in value.args), *value.keywords.items()]
    else:
        node = _syntax(value)
        text = ast.unparse(node) if isinstance(node, ast.Lambda) else value.__name__
        bound = [*_closure(value).items()]
    values = [f"{name}={_shown(each, (*outer, value))}".removeprefix("=") for name, each in bound]
    return f"{text} [with {', '.join(values)}]" if values else text


def _closure(function: Function) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals


def _syntax(function: Function) -> ast.AST | None:
    """The definition of `function`, if its source can be read."""
    code = function.__code__
    found = _definitions("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, [])
    # Of several lambdas on one line, it is the innermost that holds all of its instructions.
    starts = [(line, start) for line, _, start, end in code.co_positions() if line and end]
    holding = [node for node in found if all(_holds(node, start) for start in starts)]
    return next(iter(holding[::-1] or found), None)


def _holds(node: Any, position: tuple[int, int | None]) -> bool:
    body = node.body if isinstance(node, ast.Lambda) else node
    return (body.lineno, body.col_offset) <= position < (body.end_lineno, body.end_col_offset)


@functools.cache
def _definitions(source: str) -> dict[int, list[ast.AST]]:
    """The functions that start on each line, the outermost first."""
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            found.setdefault(node.lineno, []).append(node)
    return found
