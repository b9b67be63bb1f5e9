"""Checks of what a user reads first: the signature, the examples and `Raises`."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.checks.refusals import is_of_type, mentions, quoted_arguments
from layers_conform.comparing import triggers
from layers_conform.errors import Unsuitable, Violation
from layers_conform.frameworks.tensorflow.kit import TensorFlowKit
from layers_conform.reading.catalogue import find_definitions, is_spec, spec_of
from layers_conform.reading.docstrings import Entry
from layers_conform.reading.examples import Example, shows
from layers_conform.reading.inputs import layout_argument
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Mode
from layers_conform.targets import own_target, resolve
from layers_conform.trial import Trial, own_words
from layers_specs import Kit

_BAD_DATA = "InvalidArgumentError"
_POOL_OF_A_TRIGGER = 10  # Each runs one case, whose rules are mostly given.


def signature(trial: Trial) -> None:
    spec = trial.spec
    optional = None if trial.own else layout_argument(spec)
    renamed = {k: v for k, v in trial.target.arguments.items() if (k, v) != (optional, None)}
    found = inspect.signature(trial.target.implementation).parameters
    named = {n: p for n, p in found.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    by_position = [name for name, p in named.items() if p.kind is not p.KEYWORD_ONLY]
    trial.case = (
        f"{spec.name}({', '.join(str(p.replace(annotation=p.empty)) for p in found.values())})"
    )
    covered = set()
    for position, (name, parameter) in enumerate(spec.parameters.items()):
        theirs = renamed.get(name, name)
        if (
            theirs is None
            or name not in spec.doc.args
            or (name == optional and theirs not in named)
        ):
            continue
        trial.clause = spec.doc.args[name].clause
        trial.require(theirs in named, f"There is no argument `{theirs}`.")
        covered.add(theirs)
        if parameter.kind is not parameter.KEYWORD_ONLY and not renamed:
            trial.require(
                by_position[position : position + 1] == [name],
                f"`{name}` must be positional argument {position + 1}.",
            )
        default, due = (_default(p) for p in (named[theirs], parameter))
        trial.require(default == due, f"`{theirs}` has {default}, but the spec gives it {due}.")
    trial.clause = spec.doc.formula
    required = [n for n, p in named.items() if n not in covered and p.default is p.empty]
    trial.require(not required, f"Arguments that the spec lacks need defaults: {required}.")
    if trial.own and spec.kind == "layer":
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


class _Namespace(dict[str, Any]):
    """The names that examples use. A spec's name gives its reference or its implementation."""

    def __init__(self, trial: Trial, implemented: bool) -> None:
        super().__init__(np=np, tf=tf, keras=keras)
        module = inspect.getmodule(inspect.unwrap(trial.spec.definition))
        neighbours = {name: value for name, value in vars(module).items() if is_spec(value)}
        self._specs = {**find_definitions(), **neighbours}
        self._implemented = implemented
        target = trial.target if trial.target.arguments else trial.target.implementation
        self[trial.spec.name] = target if implemented else trial.spec.definition

    def run(self, source: str) -> Any:
        """Runs a statement, and returns its value if it is an expression."""
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id not in self and node.id in self._specs:
                spec = spec_of(self._specs[node.id])
                real = self._implemented and resolve(own_target(spec)).implementation
                self[node.id] = real or spec.definition
        if len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr):
            return eval(source, self)
        exec(source, self)
        return None


def examples(trial: Trial) -> None:
    for implemented, words in ((False, "on the reference"), (True, "on the implementation")):
        namespace = _Namespace(trial, implemented)
        keras.utils.set_random_seed(trial.seed)
        for example in trial.spec.doc.examples:
            trial.clause = example.clause
            trial.cases += implemented
            with trial.circumstance(words):
                _run_example(trial, namespace, example)


def _run_example(trial: Trial, namespace: _Namespace, example: Example) -> None:
    if example.exception:
        _require_raises(trial, example.exception, lambda: namespace.run(example.source))
        return
    value = _plain(namespace.run(example.source))
    if example.shown:
        trial.require(shows(example.expected, value), f"It gives {value}, not {example.shown}.")
    else:
        trial.require(value is None, f"It gives {value}, but the example shows nothing.")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | tf.TensorShape):
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic | keras.Variable) or tf.is_tensor(value):
        array = np.asarray(value)
        return (array.astype(float) if array.dtype.name == "bfloat16" else array).tolist()
    return value


def raises(trial: Trial) -> None:
    trial.smallest_pool = _POOL_OF_A_TRIGGER
    kit = TensorFlowKit()
    absent = {name for name, mapped in trial.target.arguments.items() if mapped is None}
    for entry, trigger in triggers.expanded(trial.spec.triggers(), kit):
        trial.clause = entry.clause
        if not isinstance(trigger, Mapping):
            with trial.if_suitable():
                _require_refusal(trial, entry, _action(trial, kit, trigger, absent))
        elif not absent & set(trigger):
            _trigger(trial, entry, trigger)
    for clause, code in triggers.expanded(trial.spec.accepted(), kit):
        trial.clause = clause
        with trial.if_suitable():
            _require_no_refusal(trial, _action(trial, kit, code, absent))


def _action(trial: Trial, kit: Kit, code: Any, absent: set[str]) -> Callable[[], Any]:
    """What runs a function or a string of code. `Unsuitable` leaves it out."""
    if not isinstance(code, str):
        return triggers.prepared(trial, kit, code)
    if absent & set(re.findall(r"(\w+)=", code)):
        raise Unsuitable
    trial.case = code
    trial.cases += 1
    return lambda: _Namespace(trial, True).run(code)


def _require_no_refusal(trial: Trial, action: Callable[[], Any]) -> None:
    problem = ""
    try:
        action()
    except Unsuitable:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {own_words(error)[:300]}"
    trial.require(not problem, f"It refuses what the spec accepts. {problem}")


def _trigger(trial: Trial, entry: Entry, rules: Mapping[str, Any]) -> None:
    spec = trial.spec
    if not spec.has_reference:
        trial.case = f"{spec.name}(**{rules})"
        trial.cases += 1
        _require_refusal(trial, entry, lambda: trial.target(**rules))
        return
    unmasked = {"mask": None} if spec.mask else {}
    try:
        drawn = trial.search(1, {**unmasked, **rules}, weights=False).varied(1, lambda _: True)
    except (ValueError, TypeError, ArithmeticError, LookupError):
        # The bad option upsets the rules that depend on it: put it into a finished case.
        options = {name: rule for name, rule in rules.items() if name in spec.options}
        others = {name: rule for name, rule in rules.items() if name not in options}
        valid = trial.search(1, {**unmasked, **others}, weights=False).varied(1, lambda _: True)
        drawn = [case.replace(names={**case.names, **options}) for case in valid]
    trial.case = case = drawn[0]
    trial.cases += 1
    _require_refusal(trial, entry, lambda: _run(trial, case, modes.eager))
    if entry.name == _BAD_DATA:
        with trial.circumstance("in a graph"):
            _require_refusal(trial, entry, lambda: _run(trial, case, modes.graph))
        with trial.circumstance("under XLA"):
            _require_nan(trial, entry, case)


def _run(trial: Trial, case: Case, mode: Mode) -> Any:
    return mode(Instance(trial.target, case))(case.inputs, None).outputs


def _require_nan(trial: Trial, entry: Entry, case: Case) -> None:
    """XLA drops assertions, so there bad data must give NaN."""
    try:
        outputs = _run(trial, case, modes.xla)
    except tf.errors.InvalidArgumentError as error:  # Also what XLA raises if it cannot compile.
        if "execution" not in trial.spec.declared.exceptions:
            trial.require("unsupported operations" not in error.message, "It does not compile.")
            _require_the_reason(trial, entry, error)
        return
    trial.require(
        any(np.isnan(output.astype(float)).any() for output in outputs),
        "Bad data gives a plausible number. XLA drops assertions, so return NaN.",
    )


def _require_refusal(trial: Trial, entry: Entry, action: Callable[[], Any]) -> None:
    """Also requires the right reason: an accident deep in TensorFlow can be a `ValueError` too."""
    _require_the_reason(trial, entry, _require_raises(trial, entry.name, action))


def _require_the_reason(trial: Trial, entry: Entry, error: Exception) -> None:
    names = quoted_arguments(trial, entry)
    trial.require(
        not names or mentions(error, names),
        f"The message names none of {names}: {own_words(error)[:300]}",
    )


def _require_raises(trial: Trial, name: str, action: Callable[[], Any]) -> Exception:
    try:
        action()
    except Unsuitable:
        raise
    except Exception as error:
        trial.require(
            is_of_type(error, name),
            f"It raises {type(error).__name__}, not {name}: {own_words(error)[:300]}",
        )
        return error
    raise Violation(f"It raises no {name}.")
