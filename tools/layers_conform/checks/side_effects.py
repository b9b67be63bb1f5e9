"""Checks that a call leaves what it was given as it was: arrays, variables, tensors and lists."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case, Values
from layers_conform.checks.refusals import REFUSALS
from layers_conform.running.instance import Instance, Tensors, to_numpy
from layers_conform.trial import Trial
from layers_specs import Array

# The forms other than tensors. Each takes an array in the dtype that a model would pass.
_FORMS: dict[str, Callable[[Array], Any]] = {
    "NumPy arrays": np.array,
    "float64 NumPy arrays": lambda x: x.astype(float if x.dtype.kind == "f" else x.dtype),
    "variables": tf.Variable,
    "Keras variables": lambda x: keras.Variable(x, dtype=x.dtype.name),
    "nested lists": np.ndarray.tolist,
}
# What a target that takes only tensors raises for them.
_NOT_TAKEN = (*REFUSALS, TypeError, AttributeError)


def side_effects(trial: Trial) -> None:
    refused: set[str] = set()
    count = trial.count(quick=2, library=2, other=12)
    trial.for_cases(count, lambda case: _in_each_form(trial, case, refused))
    trial.remark = f"It does not always take {' or '.join(sorted(refused))}." if refused else ""


def _in_each_form(trial: Trial, case: Case, refused: set[str]) -> None:
    options = {k: copy.copy(v) for k, v in case.names.items() if isinstance(v, list | dict)}
    own = case.replace(names={**case.names, **options})
    instance = Instance(trial.target, own)
    values = {key: to_numpy(tensor) for key, tensor in instance.tensors().items()}
    for words, form in _FORMS.items():
        if words == "nested lists" and case.spec.kind == "layer":
            continue  # Keras reads a list as several inputs.
        given = {key: form(value.copy()) for key, value in values.items()}
        arguments = case.arguments(given)
        with trial.circumstance(f"given {words}"):
            try:
                _call(instance, arguments, given)
            except _NOT_TAKEN:
                refused.add(words)
                instance = Instance(trial.target, own)  # It may be half built.
            _require_unchanged(trial, case, values, given, arguments)
    with trial.circumstance("given tensors"):
        given = {key: tf.constant(value.copy()) for key, value in values.items()}
        arguments = case.arguments(given)
        _call(instance, arguments, given)
        _require_unchanged(trial, case, values, given, arguments)
    for name, value in options.items():
        trial.require(repr(value) == repr(case.names[name]), f"It changes the caller's {name}.")


def _call(instance: Instance, arguments: dict[str, Any], given: Tensors) -> None:
    """Passes a mask by name, since attaching it would put a copy in place of the input."""
    case = instance.case
    if case.spec.kind in ("loss", "metric"):
        y_true, y_pred, *weight = arguments.values()
        instance.object(y_true, y_pred, sample_weight=next(iter(weight), None))
    elif isinstance(instance.object, keras.Layer):
        masks = [given[key] for key in case.keys("mask")]
        takes_mask = masks and "mask" in inspect.signature(instance.object.call).parameters
        mask = {"mask": given.get("mask", masks)} if takes_mask else {}
        instance.call(arguments, training=case.training, **mask)
    else:
        instance.call(arguments)


def _require_unchanged(
    trial: Trial, case: Case, values: Values, given: Tensors, arguments: dict[str, Any]
) -> None:
    for key, value in values.items():
        is_list = isinstance(given[key], list)
        same = (
            repr(given[key]) == repr(value.tolist())
            if is_list
            else np.array_equal(np.asarray(given[key]), value, equal_nan=True)
        )
        trial.require(same, f"It changes the caller's {key}.")
    for name, before in case.arguments(given).items():
        if case.spec.tensors[name].is_list and before:
            same = [*map(id, arguments[name])] == [*map(id, before)]
            trial.require(same, f"It changes the caller's list {name}.")
