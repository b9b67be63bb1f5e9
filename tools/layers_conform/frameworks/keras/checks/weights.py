"""Checks the names, initial values, regularizers and constraints of weights."""

import itertools
import math
from typing import Any

import keras
import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.distributions import gap_from_uniform
from layers_conform.cases.precision import largest
from layers_conform.trial import Trial
from layers_specs import Array, Weight

_INITIALIZATIONS = 8


def check(trial: Trial) -> None:
    ranks: dict[str, list[Array]] = {}

    def body(case: Case) -> None:
        subject = trial.subject(case).build()
        declared = trial.spec.definition(**case.options).weights(case.input_shape)
        variables = {case.slots[key].argument: v for key, v in subject.variables.items()}
        for weight in declared:
            _compare_weight(trial, weight, variables)
            if hasattr(_initializer(weight), "seed") and math.prod(weight.shape):
                what = f"{weight.name.rpartition('/')[2]} ({weight.initializer})"
                ranks.setdefault(what, []).append(_ranks(weight, variables[weight.name].numpy()))
        random = [
            w.name for w in declared if hasattr(_initializer(w), "seed") and math.prod(w.shape)
        ]
        for pair in itertools.combinations(random, 2):
            repeats = _same_draws(*(variables[name].numpy().ravel() for name in pair))
            trial.require(not repeats, f"{list(pair)} start with equal values, up to their scale.")

    trial.for_cases(16 if trial.thorough else 8, body)
    for what, each in ranks.items():  # One weight is too small a sample, so cases are pooled.
        gap = gap_from_uniform(np.concatenate(each))
        trial.within(f"The initial {what} has another distribution.", gap.size, gap.bound)


def _same_draws(first: Array, second: Array) -> bool:
    """One seed gives weights of any shape and scale the same leading draws."""
    count = min(first.size, second.size)
    if count < 4:
        return np.array_equal(first, second)
    first, second = (x[:count] / largest(x[:count]) for x in (first, second))
    return np.allclose(first, second, rtol=0, atol=1e-5)


def _ranks(weight: Weight, values: Array) -> Array:
    """Where each of `values` falls, from 0 to 1, among draws of the declared initializer."""
    values, shape = values.ravel(), weight.shape[weight.stacked :]
    draws = [
        keras.ops.convert_to_numpy(_initializer(weight)(shape))
        for _ in range(_INITIALIZATIONS * values.size // math.prod(shape))
    ]
    known = np.sort(np.ravel(draws))
    jitter = np.random.default_rng(0).random(values.size)
    return np.asarray((np.searchsorted(known, values) + jitter) / (known.size + 1))


def _initializer(weight: Weight) -> Any:
    declared = weight.initializer
    if callable(declared):
        return None
    named = isinstance(declared, str)
    return keras.initializers.get(declared) if named else keras.initializers.Constant(declared)


def _compare_weight(trial: Trial, weight: Weight, variables: dict[str, keras.Variable]) -> None:
    name, variable = weight.name, variables[weight.name]
    value = variable.numpy()
    if trial.own:
        trial.require(
            variable.name == name.rpartition("/")[2], f"The weight {name} is named {variable.name}."
        )
    trial.require(
        variable.trainable == weight.trainable, f"{name} has trainable={variable.trainable}."
    )
    for role, module in (("regularizer", keras.regularizers), ("constraint", keras.constraints)):
        found, due = (module.serialize(module.get(getattr(w, role))) for w in (variable, weight))
        trial.require(found == due, f"The {role} of {name} is {found}, not {due}.")
    initializer = _initializer(weight)
    if hasattr(initializer, "seed"):
        trial.require(value.size < 2 or value.std() > 0, f"The initial {name} is not random.")
    else:
        if callable(weight.initializer):
            wanted = weight.initializer({k: v.numpy().astype(float) for k, v in variables.items()})
        else:
            wanted = keras.ops.convert_to_numpy(initializer(weight.shape))
        trial.close(f"The initial {name}", value, wanted, 1e-6 * largest(wanted))
