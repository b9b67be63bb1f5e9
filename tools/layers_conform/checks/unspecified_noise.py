"""Checks the training pass of a random layer that has no spec, and so no predictable outputs."""

import functools

import numpy as np
import tensorflow as tf

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32, FLOAT64, MIXED_BFLOAT16, MIXED_FLOAT16, Policy
from layers_conform.checks.repetition import Sameness, same_run
from layers_conform.checks.shapes import free_axes, symbolic_inputs, traced_once
from layers_conform.errors import Unsuitable
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Mode, Observed, Run
from layers_conform.trial import Trial
from layers_specs import Array

# The chance that this many calls agree by luck is negligible, even for a coin.
_CALLS = 32
_RELATIVE_TOLERANCE = 1e-3


def unspecified_noise(trial: Trial) -> None:
    for_cases = functools.partial(trial.for_cases, rules={"training": True})
    for words, mode in {"": modes.eager, **modes.COMPILED}.items():
        with trial.circumstance(words):
            for_cases(1, functools.partial(_is_fresh, trial, mode=mode))
    with trial.circumstance("traced for unknown sizes"):
        for_cases(1, functools.partial(_is_fresh, trial, mode=_on_unknown_sizes))
    with trial.circumstance("in fit"):
        for_cases(1, functools.partial(_fits, trial))
    for policy in (FLOAT64, MIXED_FLOAT16, MIXED_BFLOAT16):
        with trial.circumstance(f"in {policy.name}"):
            for_cases(1, functools.partial(_keeps_its_dtypes, trial, policy=policy))
    if trial.spec.differentiable and trial.spec.reference_roundoff < FLOAT32.roundoff:
        for_cases(3, functools.partial(_gradients_in_fixed_noise, trial))


def _on_unknown_sizes(instance: Instance) -> Run:
    return traced_once(instance, symbolic_inputs(instance, free_axes(instance.case)))


def _ones(case: Case, run: Run) -> list[Array]:
    return [np.ones(output.shape) for output in run(case.inputs, None).outputs]


def _finite(trial: Trial, seen: Observed) -> Observed:
    arrays = [*seen.outputs, *seen.gradients.values()]
    finite = all(np.isfinite(array.astype(float)).all() for array in arrays)
    trial.require(finite, "In training, an output or a gradient is not finite.")
    return seen


def _is_fresh(trial: Trial, case: Case, mode: Mode) -> None:
    instance = Instance(trial.target, case).build().load()
    run = mode(instance)
    ones = _ones(case, run)
    calls = [_finite(trial, run(case.inputs, ones)) for _ in range(_CALLS)]
    trial.require(not Sameness(instance, run).throughout(calls), "Every call draws the same noise.")


def _fits(trial: Trial, case: Case) -> None:
    instance = Instance(trial.target, case).build().load()
    _finite(trial, modes.fit(instance)(case.inputs, _ones(case, modes.eager(instance))))


def _keeps_its_dtypes(trial: Trial, case: Case, policy: Policy) -> None:
    instance = Instance(trial.target, case, policy).build().load()
    due = [o.dtype.name for o in instance.apply(instance.tensors(), training=False)[0]]
    run = modes.eager(instance)
    seen = run(case.inputs, _ones(case, run))
    found = [output.dtype.name for output in seen.outputs]
    trial.require(found == due, f"The outputs are {found} in training, and {due} at inference.")
    _finite(trial, seen)


def _gradients_in_fixed_noise(trial: Trial, case: Case) -> None:
    """With its seeds put back before each call, the layer is a function with a slope."""
    instance = Instance(trial.target, case, FLOAT64).build().load()
    run = modes.eager(instance)
    ones = _ones(case, run)
    rng = case.rng("cotangents")
    cotangents = [np.asarray(rng.normal(size=one.shape)) for one in ones]

    def observe(at: Case, cotangents: list[Array] | None = None) -> Observed:
        instance.restore_state()
        instance.case = at
        instance.load()
        tf.random.set_seed(case.seed)
        return run(at.inputs, cotangents)

    def objective(key: str, way: Array, distance: float) -> float:
        outputs = observe(derivatives.moved(case, {key: way}, distance)).outputs
        return float(sum(np.sum(o * c) for o, c in zip(outputs, cotangents, strict=True)))

    try:
        seen = observe(case, cotangents)
        if not same_run(seen, observe(case, cotangents), FLOAT64):
            raise Unsuitable("Its noise does not repeat from the same state.")
        for key, gradient in seen.gradients.items():
            way = np.asarray(case.rng(f"direction {key}").normal(size=gradient.shape))
            along = functools.partial(objective, key, way)
            wanted = derivatives.derivative(along, 1e-6, FLOAT64.roundoff)
            trial.close(
                f"In training, the gradient for {key}, along a random direction,",
                np.sum(gradient * way),
                wanted.value,
                _RELATIVE_TOLERANCE * max(abs(wanted.value), 1.0) + 4 * wanted.uncertainty,
            )
    finally:
        tf.random.set_seed(None)
