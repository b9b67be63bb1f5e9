"""Checks that a frozen layer still passes gradients to the layers before it."""

import dataclasses
import functools
import inspect

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.noise import recover_noise
from layers_conform.comparing.repetition import alike
from layers_conform.comparing.slopes import compare_gradients, random_cotangents
from layers_conform.frameworks.keras.subject import KerasSubject
from layers_conform.seam.subject import Observed
from layers_conform.trial import Trial
from layers_specs import Array

_CASES_FROZEN_EARLY = 4


def check(trial: Trial) -> None:
    if trial.spec.kind != "layer":
        return
    last_early = trial.cases + _CASES_FROZEN_EARLY

    def body(case: Case) -> None:
        trial.case = case = FLOAT32.rounded(case)
        _frozen_gradients(trial, trial.loaded(case), from_the_start=trial.cases < last_early)

    trial.for_cases(8 if trial.thorough else 4, body, where=lambda case: case.keys("float"))


def _frozen_gradients(trial: Trial, thawed: KerasSubject, *, from_the_start: bool) -> None:
    """Freezes `thawed`, which is right as it is, and perhaps a new layer before it is built."""
    case = thawed.case
    expected = evaluate_checked(case)
    cotangents = random_cotangents(case, expected, thawed.policy)

    def observe(subject: KerasSubject, *, training: bool) -> Observed:
        subject.restore_state()
        subject.case = case.replace(training=training)
        return subject.run(case.inputs, cotangents)

    noise = recover_noise(thawed, thawed.run, expected.outputs)
    # In training, a frozen batch norm rightly acts as at inference.
    before = {mode: observe(thawed, training=mode) for mode in (case.training, False)}
    thawed.object.trainable = False
    frozen = {"frozen after it was built": thawed}
    if from_the_start:
        frozen["frozen before it was built"] = _frozen_from_the_start(trial, thawed)
    # The weights become state, for which no gradient is due.
    fixed = {key: dataclasses.replace(case.slots[key], role="state") for key in case.keys("weight")}
    for words, subject in frozen.items():
        seen = observe(subject, training=case.training)
        for training, earlier in before.items():
            if case.training and not alike(seen.outputs, earlier.outputs):
                continue
            trial.note_compared()
            # Finite differences are slow, so they only settle a doubt.
            if not alike(_for_inputs(seen, subject), _for_inputs(earlier, subject)):
                at = case.replace(slots={**case.slots, **fixed}, training=training)
                with trial.circumstance(words):
                    drawn = noise if training else None
                    compare_gradients(trial, at, thawed.policy, drawn, seen, cotangents)
            break


def _for_inputs(seen: Observed, subject: KerasSubject) -> list[Array]:
    return [seen.gradients[key] for key in subject.case.keys("float")]


def _frozen_from_the_start(trial: Trial, like: KerasSubject) -> KerasSubject:
    """Freezes a new layer through its constructor, or right after one that cannot."""
    target = trial.target
    parameters = inspect.signature(target.implementation).parameters.values()
    if any(p.name == "trainable" or p.kind is p.VAR_KEYWORD for p in parameters):
        frozen = functools.partial(target.implementation, trainable=False)
        subject = KerasSubject(trial.framework, target.changed(implementation=frozen), like.case)
    else:
        subject = trial.subject(like.case)
        subject.object.trainable = False
    return subject.build().load()
