"""Checks that the real compiler of an accelerator takes the forward and the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32, MIXED_BFLOAT16, Policy
from layers_conform.frameworks.keras.construction import global_policy
from layers_conform.frameworks.keras.laws import probes
from layers_conform.frameworks.tensorflow import hlo
from layers_conform.frameworks.tensorflow.compilers.process import Compiler, compiler
from layers_conform.seam.subject import Tensors
from layers_conform.trial import Trial

_PROBE_SHAPE = (3, 4, 6)


def compiles(trial: Trial, kind: str) -> None:
    spec, chip = trial.spec, compiler(kind)
    # A stand-in keeps a random target to inference, but nothing is compared here.
    may_train = spec.is_stand_in or "training" not in spec.declared.cases
    training = {"training": True} if spec.kind == "layer" and may_train else {}
    for policy in (FLOAT32, MIXED_BFLOAT16):

        def body(case: Case, policy: Policy = policy) -> None:
            subject = trial.subject(case, policy).build()

            def passes(tensors: Tensors) -> tuple[list[Any], Tensors]:
                outputs, _ = subject.apply(tensors, training=case.training)
                return outputs, {k: tensors[k] for k in case.keys("float")} | subject.trainable()

            step = _training_step(passes, spec.differentiable)
            _record(trial, chip, policy, step, subject.tensors())

        with trial.circumstance(f"in {policy.name}"):
            if spec.computes_on_tensors:
                trial.for_cases(3 if trial.thorough else 1, body, rules=training)
                if trial.thorough and training:
                    trial.for_cases(1, body, rules={"training": False})
            if spec.declared.laws and (trial.thorough or not spec.computes_on_tensors):
                _around_probes(trial, chip, policy)


def _training_step(
    passes: Callable[[Tensors], tuple[list[Any], Tensors]], differentiable: bool
) -> Callable[[Tensors], Any]:
    def step(tensors: Tensors) -> Any:
        with tf.GradientTape() as tape:
            tape.watch([x for x in tensors.values() if x.dtype.is_floating and differentiable])
            outputs, sources = passes(tensors)
        floats = [y for y in outputs if y.dtype.is_floating]
        if not (differentiable and floats and sources):
            return outputs
        # The outputs serve as their own incoming gradient, which a compiler cannot fold.
        gradients = tape.gradient(floats, list(sources.values()), floats)
        return outputs, [tf.convert_to_tensor(g) for g in gradients if g is not None]

    return step


def _around_probes(trial: Trial, chip: Compiler, policy: Policy) -> None:
    trial.case = f"a training step on {list(_PROBE_SHAPE)}, with dropout and batch norm"
    trial.cases += 1
    blocks: list[Any] = []

    def new_block() -> Any:
        blocks.append(probes.Block(len(blocks)))
        return blocks[-1]

    with global_policy(policy.name):
        model = probes.around_probes(trial, new_block, wrapped=True)
        tensors = {"inputs": tf.zeros(_PROBE_SHAPE, policy.compute_dtype)}
        model(tensors["inputs"], training=False)

    def passes(given: Tensors) -> tuple[list[Any], Tensors]:
        weights = [weight for block in blocks for weight in block.trainable_weights]
        sources = given | {str(index): weight.value for index, weight in enumerate(weights)}
        return [model(given["inputs"], training=True)], sources

    _record(trial, chip, policy, _training_step(passes, differentiable=True), tensors)


def _record(
    trial: Trial, chip: Compiler, policy: Policy, step: Callable[..., Any], tensors: Tensors
) -> None:
    # The compiler's process must be ended before the check's own is.
    cost = chip.compile(hlo.for_device(chip.chip.device_type, step, tensors), trial.timeout / 2)
    trial.note_compiled(
        {"policy": policy.name, "case": trial.describe_case(), **dataclasses.asdict(cost)}
    )
