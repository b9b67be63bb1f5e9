"""Checks that a call leaves what it was given as it was: arrays, variables, tensors and lists."""

import copy
from typing import Any

import numpy as np

from layers_conform.cases.case import Case, Values
from layers_conform.comparing.large_paths import for_a_large_case
from layers_conform.errors import Errors
from layers_conform.seam.subject import Tensors
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    refused: set[str] = set()
    count = trial.count(quick=2, library=2, other=3 if trial.framework.usually_compiles else 12)
    trial.for_cases(count, lambda case: _in_each_form(trial, case, refused))
    for_a_large_case(trial, lambda case: _in_each_form(trial, case, refused))
    if refused:
        trial.add_remark(f"It does not always take {' or '.join(sorted(refused))}.")


def _in_each_form(trial: Trial, case: Case, refused: set[str]) -> None:
    options = {k: copy.copy(v) for k, v in case.names.items() if isinstance(v, list | dict)}
    own = case.replace(names={**case.names, **options})
    subject = trial.subject(own)
    values = {key: subject.typed(key, value) for key, value in case.inputs.items()}
    # What a target that takes only tensors raises for the other forms.
    not_taken: Errors = (*trial.framework.refusals, TypeError, AttributeError)
    for words, form in trial.framework.forms.items():
        if words == "nested lists" and case.spec.kind == "layer":
            continue  # Keras reads a list as several inputs.
        given = {key: form(value.copy()) for key, value in values.items()}
        arguments = case.arguments(given)
        with trial.circumstance(f"given {words}"):
            try:
                subject.call_unchanged(arguments, given)
            except not_taken:
                refused.add(words)
                subject = trial.subject(own)  # It may be half built.
            _require_unchanged(trial, case, values, given, arguments)
    with trial.circumstance("given tensors"):
        given = {key: trial.framework.tensor(value.copy()) for key, value in values.items()}
        arguments = case.arguments(given)
        subject.call_unchanged(arguments, given)
        _require_unchanged(trial, case, values, given, arguments)
    for name, value in options.items():
        trial.require(repr(value) == repr(case.names[name]), f"It changes the caller's {name}.")


def _require_unchanged(
    trial: Trial, case: Case, values: Values, given: Tensors, arguments: dict[str, Any]
) -> None:
    for key, value in values.items():
        is_list = isinstance(given[key], list)
        same = (
            repr(given[key]) == repr(value.tolist())
            if is_list
            else np.array_equal(trial.framework.array(given[key]), value, equal_nan=True)
        )
        trial.require(same, f"It changes the caller's {key}.")
    for name, before in case.arguments(given).items():
        if case.spec.tensors[name].is_list and before:
            same = [*map(id, arguments[name])] == [*map(id, before)]
            trial.require(same, f"It changes the caller's list {name}.")
