"""Checks that noise is off by default, and that all of a seed counts where that is promised."""

import functools

import keras
import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.agreement import compare_outputs
from layers_conform.comparing.noise import is_noisy
from layers_conform.comparing.repetition import same_run
from layers_conform.seam.framework import eager
from layers_conform.seam.subject import Observed
from layers_conform.trial import Trial

_CALLS = 32


def check(trial: Trial) -> None:
    spec = trial.spec
    if spec.kind == "layer":
        trial.for_cases(2, lambda case: _quiet_by_default(trial, case), rules={"training": False})
    if _promises_wide_seeds(trial) and trial.target.name("seed"):
        training = {"training": True} if spec.kind == "layer" else {}
        for words in trial.framework.drops_assertions or [""]:
            body = functools.partial(_wide_seeds, trial, words)
            trial.for_cases(1, body, rules=training, where=is_noisy)


def _promises_wide_seeds(trial: Trial) -> bool:
    entry = trial.spec.doc.args.get("seed")
    return entry is not None and (trial.is_library or "64 bits" in entry.clause.text)


def _wide_seeds(trial: Trial, words: str, case: Case) -> None:
    """Gives each seed's state to one instance, so that it compiles once."""
    subject = trial.loaded(case)
    # Where Keras's generator cannot hold the seed, a function gets it as a number, uncompiled.
    as_a_number = subject.object is None and subject.options["seed"].state.dtype.endswith("32")
    run = trial.framework.compiled.get(words, eager)(subject)

    def calls(seed: int) -> list[Observed]:
        if as_a_number:
            seeded = (trial.seeded(case, seed + call) for call in range(_CALLS))
            return [eager(each)(case.inputs, cotangents) for each in seeded]
        if subject.object is None:
            subject.options["seed"].state.assign(keras.random.SeedGenerator(seed).state)
        else:
            states = trial.seeded(case, seed).object.variables
            for variable, state in zip(subject.object.variables, states, strict=True):
                variable.assign(state)
        return [run(case.inputs, cotangents) for _ in range(_CALLS)]

    cotangents = None
    if case.spec.has_noise:  # The noise may be the backward pass's alone.
        cotangents = [np.ones(output.shape) for output in evaluate_checked(case).outputs]
    with trial.circumstance("" if as_a_number else words):
        narrow = calls(5)
        for seed in (5 + 2**32, 5 - 2**63):
            is_cut = all(map(same_run, narrow, calls(seed)))
            trial.require(not is_cut, f"The seeds 5 and {seed} draw the same noise.")


def _quiet_by_default(trial: Trial, case: Case) -> None:
    subject = trial.loaded(case)
    outputs, _ = subject.apply(subject.tensors(), training=None)
    with trial.circumstance("called without `training`"):
        found = [trial.framework.array(output) for output in outputs]
        compare_outputs(trial, case, FLOAT32, None, found, evaluate_checked(case))
