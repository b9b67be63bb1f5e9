"""Checks the training pass of a random layer that has no spec, and so no predictable outputs."""

import functools

import numpy as np

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case
from layers_conform.cases.precision import (
    ALL_FLOAT64,
    FLOAT32,
    FLOAT64,
    MIXED_BFLOAT16,
    MIXED_FLOAT16,
    Policy,
)
from layers_conform.comparing.agreement import FEW_DRAWS, compare_samples
from layers_conform.comparing.refusals import unless_declined
from layers_conform.comparing.repetition import Sameness, same_run
from layers_conform.errors import Unsuitable
from layers_conform.seam.framework import eager
from layers_conform.seam.subject import Mode, Observed, Run
from layers_conform.trial import Trial
from layers_specs import Array

# The chance that this many calls agree by luck is negligible, even for a coin.
_CALLS = 32
_RELATIVE_TOLERANCE = 1e-3


def unspecified_noise(trial: Trial) -> None:
    spec = trial.spec
    training = {"training": True} if spec.kind == "layer" else {}
    for_cases = functools.partial(trial.for_cases, rules=training)
    if spec.kind == "layer":  # A function is judged as a sampler.
        for words, mode in {"": eager, **trial.framework.compiled}.items():
            with trial.circumstance(words):
                for_cases(1, functools.partial(is_fresh, trial, mode=mode))
        for policy in (FLOAT64, MIXED_FLOAT16, MIXED_BFLOAT16):
            with trial.circumstance(trial.words_for(policy)):
                for_cases(1, functools.partial(_keeps_its_dtypes, trial, policy=policy))
        if trial.has_a_plain_version:
            for_cases(2, functools.partial(_is_like_the_reference, trial))
    has_floats = spec.returns is not None and spec.returns.elements[0].dtype == "Float"
    has_gradients = has_floats and spec.declared.gradient != "none"
    if has_gradients and spec.reference_roundoff < FLOAT32.roundoff:
        for_cases(3, functools.partial(_gradients_in_fixed_noise, trial))


def _is_like_the_reference(trial: Trial, case: Case) -> None:
    subject = trial.loaded(case)
    compare_samples(trial, subject, subject.run, 4 * FEW_DRAWS)


def ones_like(case: Case, run: Run) -> list[Array]:
    return [np.ones(output.shape) for output in run(case.inputs, None).outputs]


def require_finite(trial: Trial, seen: Observed) -> Observed:
    arrays = [*seen.outputs, *seen.gradients.values()]
    finite = all(np.isfinite(array.astype(float)).all() for array in arrays)
    trial.require(finite, "In training, an output or a gradient is not finite.")
    return seen


def is_fresh(trial: Trial, case: Case, mode: Mode) -> None:
    subject = trial.loaded(case)
    run = mode(subject)
    ones = ones_like(case, run)
    calls = [require_finite(trial, run(case.inputs, ones)) for _ in range(_CALLS)]
    trial.require(not Sameness(subject, run).throughout(calls), "Every call draws the same noise.")


def _keeps_its_dtypes(trial: Trial, case: Case, policy: Policy) -> None:
    with unless_declined(trial, policy.compute_dtype):
        resting = trial.loaded(case.replace(training=False), policy)
        due = [output.dtype.name for output in resting.run(case.inputs, None).outputs]
        run = trial.loaded(case, policy).run
        seen = run(case.inputs, ones_like(case, run))
    found = [output.dtype.name for output in seen.outputs]
    trial.require(found == due, f"The outputs are {found} in training, and {due} at inference.")
    require_finite(trial, seen)


def _gradients_in_fixed_noise(trial: Trial, case: Case) -> None:
    """With its seeds put back before each call, the layer is a function with a slope."""
    subject = trial.loaded(case, ALL_FLOAT64)
    run = subject.run
    ones = ones_like(case, run)
    rng = case.rng("cotangents")
    cotangents = [np.asarray(rng.normal(size=one.shape)) for one in ones]

    def observe(at: Case, cotangents: list[Array] | None = None) -> Observed:
        subject.restore_state()
        subject.case = at
        subject.load()
        with trial.framework.global_seed(case.seed):
            return run(at.inputs, cotangents)

    def objective(key: str, way: Array, distance: float) -> float:
        outputs = observe(derivatives.moved(case, {key: way}, distance)).outputs
        return float(sum(np.sum(o * c) for o, c in zip(outputs, cotangents, strict=True)))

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
