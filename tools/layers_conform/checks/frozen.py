"""Checks that a frozen layer still passes gradients to the layers before it."""

import dataclasses
import functools
import inspect

from layers_conform.cases.reference import evaluate_checked
from layers_conform.checks.agreement import compare_gradients, random_cotangents
from layers_conform.checks.repetition import alike
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Observed
from layers_conform.running.noise import recover_noise
from layers_conform.trial import Trial
from layers_specs import Array


def frozen_gradients(trial: Trial, thawed: Instance, *, from_the_start: bool) -> None:
    """Freezes `thawed`, which is right as it is, and perhaps a new layer before it is built."""
    case = thawed.case
    if case.spec.kind != "layer" or not case.keys("float"):
        return
    expected = evaluate_checked(case)
    cotangents = random_cotangents(case, expected, thawed.policy)

    def observe(instance: Instance, *, training: bool) -> Observed:
        instance.restore_state()
        instance.case = case.replace(training=training)
        return modes.eager(instance)(case.inputs, cotangents)

    noise = recover_noise(thawed, modes.eager(thawed), expected.outputs)
    # In training, a frozen batch norm rightly acts as at inference.
    before = {mode: observe(thawed, training=mode) for mode in (case.training, False)}
    thawed.object.trainable = False
    frozen = {"frozen after it was built": thawed}
    if from_the_start:
        frozen["frozen before it was built"] = _frozen_from_the_start(trial, thawed)
    # The weights become state, for which no gradient is due.
    fixed = {key: dataclasses.replace(case.slots[key], role="state") for key in case.keys("weight")}
    for words, instance in frozen.items():
        seen = observe(instance, training=case.training)
        for training, earlier in before.items():
            if case.training and not alike(seen.outputs, earlier.outputs):
                continue
            # Finite differences are slow, so they only settle a doubt.
            if not alike(_for_inputs(seen, instance), _for_inputs(earlier, instance)):
                at = case.replace(slots={**case.slots, **fixed}, training=training)
                with trial.circumstance(words):
                    drawn = noise if training else None
                    compare_gradients(trial, at, thawed.policy, drawn, seen, cotangents)
            break


def _for_inputs(seen: Observed, instance: Instance) -> list[Array]:
    return [seen.gradients[key] for key in instance.case.keys("float")]


def _frozen_from_the_start(trial: Trial, like: Instance) -> Instance:
    """Freezes a new layer through its constructor, or right after one that cannot."""
    target = trial.target
    parameters = inspect.signature(target.implementation).parameters.values()
    if any(p.name == "trainable" or p.kind is p.VAR_KEYWORD for p in parameters):
        frozen = functools.partial(target.implementation, trainable=False)
        instance = Instance(dataclasses.replace(target, implementation=frozen), like.case)
    else:
        instance = Instance(target, like.case)
        instance.object.trainable = False
    return instance.build().load()
