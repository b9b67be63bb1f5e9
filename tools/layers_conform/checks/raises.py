"""Checks that each trigger is refused for its reason, and that what `accepts` lists is not."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.comparing import triggers
from layers_conform.comparing.namespace import Namespace
from layers_conform.comparing.refusals import BAD_DATA, mentions, quoted_arguments, require_raises
from layers_conform.errors import Unsuitable
from layers_conform.reading.docstrings import Entry
from layers_conform.seam.framework import eager
from layers_conform.seam.subject import Mode
from layers_conform.trial import Trial, own_words
from layers_specs import Kit

_POOL_OF_A_TRIGGER = 10  # Each runs one case, whose rules are mostly given.


def check(trial: Trial) -> None:
    trial.smallest_pool = _POOL_OF_A_TRIGGER
    kit = trial.framework.kit()
    absent = {name for name, mapped in trial.target.arguments.items() if mapped is None}
    for entry, trigger in triggers.expanded(trial.spec.triggers(), kit):
        trial.clause = entry.clause
        if not isinstance(trigger, Mapping):
            with trial.if_suitable():
                _require_refusal(trial, entry, _action(trial, kit, trigger, absent))
        elif not absent & set(trigger):
            with trial.if_suitable():
                _trigger(trial, entry, trigger)
    for clause, code in triggers.expanded(trial.spec.accepted(), kit):
        trial.clause = clause
        with trial.if_suitable():
            _require_no_refusal(trial, _action(trial, kit, code, absent))


def _action(trial: Trial, kit: Kit | None, code: Any, absent: set[str]) -> Callable[[], Any]:
    """What runs a function or a string of code. `Unsuitable` leaves it out."""
    if not isinstance(code, str):
        return triggers.prepared(trial, kit, code)
    if absent & set(re.findall(r"(\w+)=", code)):
        raise Unsuitable
    trial.case = code
    trial.cases += 1
    return lambda: Namespace(trial, True).run(code)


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
    _require_refusal(trial, entry, lambda: _run(trial, case, eager))
    for words, mode in trial.framework.compiled.items() if entry.name == BAD_DATA else ():
        with trial.circumstance(words):
            if words in trial.framework.drops_assertions:
                _require_nan(trial, entry, case, mode)
            else:
                _require_refusal(trial, entry, functools.partial(_run, trial, case, mode))


def _run(trial: Trial, case: Case, mode: Mode) -> Any:
    return mode(trial.subject(case))(case.inputs, None).outputs


def _require_nan(trial: Trial, entry: Entry, case: Case, mode: Mode) -> None:
    """XLA drops assertions, so there bad data must give NaN."""
    try:
        outputs = _run(trial, case, mode)
    except trial.framework.cannot_compile as error:  # In TensorFlow, also that of an assertion.
        if "execution" not in trial.spec.declared.exceptions:
            trial.require("unsupported operations" not in str(error), "It does not compile.")
            _require_the_reason(trial, entry, error)
        return
    trial.require(
        any(np.isnan(output.astype(float)).any() for output in outputs),
        "Bad data gives a plausible number. XLA drops assertions, so return NaN.",
    )


def _require_refusal(trial: Trial, entry: Entry, action: Callable[[], Any]) -> None:
    """Also requires the right reason: an accident in a framework can be a `ValueError` too."""
    _require_the_reason(trial, entry, require_raises(trial, entry.name, action))


def _require_the_reason(trial: Trial, entry: Entry, error: Exception) -> None:
    names = quoted_arguments(trial, entry)
    trial.require(
        not names or mentions(error, names),
        f"The message names none of {names}: {own_words(error)[:300]}",
    )
