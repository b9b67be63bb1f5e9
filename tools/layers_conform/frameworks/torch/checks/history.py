"""Checks that new values in the same tensors give new results."""

from typing import Any

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import another_batch
from layers_conform.cases.reference import evaluate_derived
from layers_conform.comparing.repetition import require_same_run
from layers_conform.errors import Unsuitable
from layers_conform.seam.subject import Tensors, Through
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if not trial.spec.declared.random:
        with trial.circumstance("given new values in the tensors of an earlier call"):
            trial.for_cases(2, lambda case: _in_the_same_tensors(trial, case))


def _in_the_same_tensors(trial: Trial, case: Case) -> None:
    subject, other = trial.loaded(case), another_batch(case)
    if any(other.values[key].shape != value.shape for key, value in case.inputs.items()):
        raise Unsuitable
    evaluate_derived(other)
    buffers = subject.tensors()

    def refilled(tensors: Tensors, cotangents: Any) -> Tensors:
        for key, tensor in tensors.items():
            buffers[key].copy_(tensor)
        return subject.forward_and_backward(buffers, cotangents)

    seen = []
    for run, each in (
        (subject.run, other),
        (Through(subject, refilled), case),
        (Through(subject, refilled), other),
    ):
        subject.restore_state()
        seen.append(run(each.inputs, None))
    require_same_run(trial, seen[-1], seen[0])
