"""Checks that neither pass overwrites a tensor that someone else still needs."""

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.large_paths import for_a_large_case
from layers_conform.comparing.repetition import require_close
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.frameworks.torch.framework import gradients_of, own_noise, watched
from layers_conform.seam.subject import Call
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if trial.spec.differentiable:
        trial.for_cases(4, lambda case: _both_passes(trial, case))
        for_a_large_case(trial, lambda case: _both_passes(trial, case))


def _both_passes(trial: Trial, case: Case) -> None:
    subject, array = trial.loaded(case), trial.framework.array
    cotangents = random_cotangents(case, evaluate_checked(case), FLOAT32)
    subject.latest = Call(case.inputs, cotangents)
    leaves, sources = watched(subject, subject.tensors())
    tensors = {key: x.clone() for key, x in leaves.items()}  # A leaf would refuse to be changed.
    incoming = [trial.framework.tensor(each).float() for each in cotangents]
    needed = {f"the caller's {key}": x for key, x in (tensors | subject.trainable()).items()}
    needed |= {
        f"incoming gradient {i}, which a residual may share": x for i, x in enumerate(incoming)
    }
    before = {what: array(x) for what, x in needed.items()}
    with own_noise(subject):
        outputs, _ = subject.apply(tensors, training=case.training)
        results = {f"output {i} in its backward pass": y for i, y in enumerate(outputs)}
        before |= {what: array(y) for what, y in results.items()}
        first = {
            k: array(g)
            for k, g in gradients_of(outputs, incoming, sources, retain_graph=True).items()
        }
        for what, tensor in (needed | results).items():
            same = np.array_equal(array(tensor), before[what], equal_nan=True)
            trial.require(same, f"It overwrites {what}.")
        try:
            again = gradients_of(outputs, incoming, sources)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            trial.add_remark("PyTorch refuses a second backward pass through it.")
            return
    with trial.circumstance("in a second backward pass, after `retain_graph=True`"):
        for key, gradient in again.items():
            require_close(trial, f"The gradient for {key}", array(gradient), first[key])
