"""Tells a refusal from an accident. Any other exception from a target fails its check."""

import re

import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.precision import Policy
from layers_conform.cases.reference import evaluate_checked
from layers_conform.checks.agreement import random_cotangents
from layers_conform.reading.docstrings import Entry
from layers_conform.running.instance import Run
from layers_conform.trial import Trial, own_words

# What Keras and TensorFlow raise for an input of the wrong shape.
REFUSALS = (ValueError, tf.errors.InvalidArgumentError)
CANNOT_COMPILE = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)


def is_of_type(error: Exception, name: str) -> bool:
    return name in (kind.__name__ for kind in type(error).__mro__)


def quoted_arguments(trial: Trial, entry: Entry) -> list[str]:
    """The arguments that a `Raises` entry puts in backticks, under the target's names."""
    spec, renamed = trial.spec, trial.target.arguments
    quoted = re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", entry.clause.text)))
    methods = " ".join(clause.text for clause in spec.doc.methods.values())
    of_methods = re.findall(r"\w+", " ".join(re.findall(r"`\w+\(([^`]*)\)`", methods)))
    known = {*spec.parameters, *spec.doc.call_arguments, *of_methods}
    return [renamed.get(name) or name for name in dict.fromkeys(quoted) if name in known]


def mentions(error: Exception, names: list[str]) -> bool:
    return any(re.search(rf"\b{name}\b", own_words(error), re.IGNORECASE) for name in names)


def is_documented(trial: Trial, error: Exception) -> bool:
    """Whether `error` has the type of a `Raises` entry, and names what that entry quotes."""
    return any(
        is_of_type(error, entry.name) and mentions(error, quoted_arguments(trial, entry))
        for entry in trial.spec.doc.raises
    )


def compiles(run: Run, case: Case, policy: Policy) -> bool:
    """Whether XLA takes an ordinary case. If it does not, `execution` reports that."""
    cotangents = None
    if case.spec.differentiable:
        cotangents = random_cotangents(case, evaluate_checked(case), policy)
    try:
        run(case.inputs, cotangents)
    except CANNOT_COMPILE:
        return False
    return True
