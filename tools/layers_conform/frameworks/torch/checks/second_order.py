"""Checks forward mode, where the target offers it."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from layers_conform.cases.case import Case
from layers_conform.comparing.curvature import Curvature
from layers_conform.comparing.refusals import unless_declined
from layers_conform.frameworks.torch.framework import own_noise
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    with trial.circumstance("in forward mode"):
        trial.for_cases(
            1, lambda case: _forward(trial, case), where=lambda case: case.keys("float")
        )


def _forward(trial: Trial, case: Case) -> None:
    curvature, keys = Curvature(trial, case), case.keys("float")
    subject, tensors = curvature.subject, curvature.subject.tensors()
    tangents = subject.tensors({key: curvature.penalty.inner[key] for key in keys})
    with unless_declined(trial, "forward mode"), forward_ad.dual_level(), own_noise(subject):
        duals = {key: forward_ad.make_dual(tensors[key], tangents[key]) for key in keys}
        outputs, _ = subject.apply(tensors | duals, training=case.training)
        found = [forward_ad.unpack_dual(output).tangent for output in outputs]
    if (
        not trial.is_keras
        and all(tangent is None for tangent in found)
        and _calls_a_custom_op(subject)
    ):
        # That is PyTorch's way with a `custom_op`, whose author has no say in it.
        trial.add_remark("Its outputs have no tangent, so `torch.func.jvp` gives zeros.")
        return
    zeros = map(torch.zeros_like, outputs)
    curvature.compare_tangents(
        keys, [z if t is None else t for t, z in zip(found, zeros, strict=True)]
    )


def _calls_a_custom_op(subject: Any) -> bool:
    namespaces = set()

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            namespaces.add(op.namespace)
            return op(*args, **kwargs or {})

    with Listener(), own_noise(subject):
        subject.apply(subject.tensors(), training=subject.case.training)
    return bool(namespaces - {"aten", "prim", "prims"})
