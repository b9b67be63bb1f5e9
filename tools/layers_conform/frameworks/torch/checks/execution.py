"""Checks `torch.compile` and inference mode."""

import functools
import os
import shutil
from typing import Any
from unittest import mock

import torch

from layers_conform.comparing.agreement import agree
from layers_conform.frameworks.torch.framework import COMPILED
from layers_conform.seam.subject import Run, Subject, Tensors, Through
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    with trial.circumstance("in inference mode"):
        trial.for_cases(1, functools.partial(agree, trial, mode=_in_inference_mode))
    # Without Inductor it still traces both passes, and generates no code.
    has_compiler = shutil.which(os.environ.get("CXX", "c++")) is not None
    backend = "inductor" if trial.thorough and has_compiler else "aot_eager"
    if backend != "inductor":
        reason = "there is no C++ compiler" if trial.thorough else "the profile is quick"
        trial.add_remark(f"torch.compile ran without Inductor, since {reason}.")
    mode = functools.partial(_compiled, backend)
    with trial.circumstance(COMPILED):
        body = functools.partial(agree, trial, mode=mode, gradients=True)
        trial.for_cases(2 if trial.spec.kind == "layer" else 1, body, shrink=False)


def _in_inference_mode(subject: Subject) -> Run:
    def step(tensors: Tensors, cotangents: Any) -> Tensors:
        if cotangents is not None or subject.case.training:  # These keep what they compute.
            return subject.forward_and_backward(tensors, cotangents)
        with torch.inference_mode():
            return subject.forward_and_backward(tensors, None)

    return Through(subject, step)


def _compiled(backend: str, subject: Subject) -> Run:
    """Compiles the target's call alone, as a user would."""
    torch.compiler.reset()  # Past a few variants of one function, it would stop compiling.
    plain = subject.invoke
    compiled = torch.compile(
        lambda held, args, kwargs: plain(held, *args, **kwargs), backend=backend
    )

    def step(tensors: Tensors, cotangents: Any) -> Tensors:
        with mock.patch.object(subject, "invoke", lambda held, *a, **k: compiled(held, a, k)):
            return subject.forward_and_backward(tensors, cotangents)

    return Through(subject, step, COMPILED)
