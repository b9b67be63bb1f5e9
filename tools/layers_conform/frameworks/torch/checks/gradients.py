"""Checks each gradient when it is the only one asked for, as with frozen weights."""

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.repetition import require_close
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.frameworks.torch.framework import gradients_of, own_noise
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    trial.for_cases(3, lambda case: _each_alone(trial, case))


def _each_alone(trial: Trial, case: Case) -> None:
    trial.case = case = FLOAT32.rounded(case)
    subject = trial.loaded(case)
    cotangents = random_cotangents(case, evaluate_checked(case), FLOAT32)
    together = subject.run(case.inputs, cotangents).gradients
    weights = subject.trainable()
    for key in together if len(together) > 1 else ():
        subject.restore_state()
        tensors = subject.tensors()
        sources = {name: (weights | tensors)[name].requires_grad_(name == key) for name in together}
        with trial.circumstance(f"when only {key} requires a gradient"), own_noise(subject):
            outputs, _ = subject.apply(tensors, training=case.training)
            incoming = [*map(trial.framework.tensor, cotangents)]
            alone = trial.framework.array(gradients_of(outputs, incoming, {key: sources[key]})[key])
            require_close(trial, "Its gradient", subject.as_in_the_spec(key, alone), together[key])
