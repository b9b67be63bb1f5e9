"""Tells whether a stored and loaded object behaves as the original does."""

from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.seam.subject import Observed, Subject
from layers_conform.trial import Trial


def _behaviour(subject: Subject) -> Observed:
    case = subject.case
    cotangents = None
    if case.spec.differentiable:
        cotangents = random_cotangents(case, evaluate_checked(case), FLOAT32)
    subject.restore_state()
    return subject.run(case.inputs, cotangents)


def require_same_behaviour(trial: Trial, original: Subject, copy: Subject) -> None:
    before, after = _behaviour(original), _behaviour(copy)
    pairs = [("The output", a, b) for a, b in zip(after.outputs, before.outputs, strict=True)]
    pairs += [(f"The gradient for {k}", after.gradients[k], v) for k, v in before.gradients.items()]
    pairs += [(f"After a call, {k}", after.state[k], v) for k, v in before.state.items()]
    for what, actual, expected in pairs:
        trial.close(what, actual, expected.astype(float), 1e-5 * largest(expected.astype(float)))
