"""Checks JAX op by op, since other checks compile, and under `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from layers_conform.cases.drawing import another_batch
from layers_conform.comparing.agreement import agree
from layers_conform.errors import Unsuitable
from layers_conform.frameworks.jax import passes
from layers_conform.frameworks.jax.programs import joined, split
from layers_conform.seam.framework import eager
from layers_conform.seam.subject import Run, Tensors, Through
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    for words, mode in {"op by op": eager, "under vmap": _under_vmap}.items():
        with trial.circumstance(words):
            body = functools.partial(agree, trial, mode=mode, gradients=True)
            trial.for_cases(trial.fewer_if_random(2 if trial.thorough else 1), body)


def _under_vmap(subject: Any) -> Run:
    """Maps both passes over the inputs and another batch, and observes the former."""

    def mapped(tree: Any, tensors: Tensors, weights: Tensors, cotangents: Any) -> Any:
        rest: list[Any] = []

        def one(tensors: Tensors) -> list[Any]:
            arrays, rest[:] = split(passes.both_passes(subject, tree, tensors, weights, cotangents))
            return arrays

        stacked = {key: jnp.stack([others[key], value]) for key, value in tensors.items()}
        return joined([each[1] for each in jax.vmap(one)(stacked)], rest)

    inputs = subject.case.inputs
    others = another_batch(subject.case).inputs
    if not inputs or any(others[key].shape != value.shape for key, value in inputs.items()):
        raise Unsuitable("No other inputs have these shapes.")
    others = subject.tensors(others)
    return Through(subject, passes.stateful(subject, passes.jitted(subject, mapped)))
