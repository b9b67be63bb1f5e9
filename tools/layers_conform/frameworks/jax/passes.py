"""The forward and backward passes of a subject, as pure functions, and ways to run them.

A subject gives its state as `tree()`, maps it in `apply_to`, and takes the new one in `commit`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layers_conform.frameworks.jax.programs import Jitted, joined, split
from layers_conform.seam.subject import Run, Tensors, Through

UNDER_JIT = "under jit"
# What JAX raises for Python that needs a tracer's value.
NOT_TRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def forward(subject: Any, tree: Any, tensors: Tensors, sources: Tensors) -> tuple[list[Any], Any]:
    """Returns the outputs and, beside them, the masks and the new tree."""
    weights = {key: value for key, value in sources.items() if key not in tensors}
    inputs = {key: sources.get(key, value) for key, value in tensors.items()}
    outputs, masks, after = subject.apply_to(tree, weights, inputs)
    return outputs, (masks, after)


def pullback(
    subject: Any, tree: Any, tensors: Tensors, sources: Tensors
) -> tuple[list[Any], Callable[[list[Any]], Tensors], Any]:
    """Like `jax.vjp`. Outputs of the wrong shape are left for the comparison."""
    rest: list[Any] = []

    def differentiable(sources: Tensors) -> tuple[list[Any], list[Any]]:
        outputs, beside = forward(subject, tree, tensors, sources)
        arrays, rest[:] = split(beside)
        return outputs, arrays

    outputs, pull, arrays = jax.vjp(differentiable, sources, has_aux=True)

    def incoming(output: Any, cotangent: Any) -> Any:
        if not jnp.issubdtype(output.dtype, jnp.inexact):
            return np.zeros(output.shape, jax.dtypes.float0)
        fits = cotangent is not None and cotangent.shape == output.shape
        return cotangent.astype(output.dtype) if fits else jnp.zeros_like(output)

    def gradients(cotangents: list[Any]) -> Tensors:
        padded = [*cotangents, *[None] * len(outputs)]
        return dict(pull([*map(incoming, outputs, padded)])[0])

    return outputs, gradients, joined(arrays, rest)


def both_passes(
    subject: Any,
    tree: Any,
    tensors: Tensors,
    weights: Tensors,
    cotangents: list[Any] | None,
    between: Callable[[], Any] | None = None,
) -> tuple[Tensors, Any]:
    if cotangents is None:
        outputs, (masks, after) = forward(subject, tree, tensors, {})
        return {"outputs": outputs, "masks": masks, "gradients": {}}, after
    sources = {key: tensors[key] for key in subject.case.keys("float")} | weights
    outputs, gradients, (masks, after) = pullback(subject, tree, tensors, sources)
    if between:
        between()
    return {"outputs": outputs, "masks": masks, "gradients": gradients(cotangents)}, after


def stateful(subject: Any, passes: Callable[..., Any]) -> Callable[[Tensors, Any], Tensors]:
    """Makes a step of `both_passes` in some wrapping."""

    def step(tensors: Tensors, cotangents: Any) -> Tensors:
        result, after = passes(subject.tree(), tensors, subject.trainable(), cotangents)
        subject.commit(after)
        return dict(result)

    return step


def jitted(subject: Any, function: Callable[..., Any], *, optimized: bool = False) -> Jitted:
    def variant() -> Any:
        return subject.case.training, repr(subject.case.call_options)

    return Jitted(function, variant, optimized=optimized)


def under_jit(subject: Any) -> Run:
    passes = jitted(subject, functools.partial(both_passes, subject), optimized=True)
    return Through(subject, stateful(subject, passes), UNDER_JIT)


def jitted_if_possible(subject: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Eagerly, JAX compiles each op for each new shape, which takes ten times as long."""
    ways = [jitted(subject, function)]

    def call(*args: Any) -> Any:
        if ways:
            try:
                result = ways[0](*args)
                subject.latest = dataclasses.replace(subject.latest, way=UNDER_JIT)
                return result
            except (*NOT_TRACEABLE, jax.errors.UnexpectedTracerError):
                ways.clear()  # The check of execution reports that.
        return function(*args)

    return call
