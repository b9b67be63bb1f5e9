"""Tells a leak from the rounding that a fast convolution spreads over a tile.

Winograd's and the Fourier transform mix a tile's inputs and then cancel them, so an enormous value
moves outputs that do not depend on it. That shrinks with the rounding error, and a leak does not.
"""

import functools
from collections.abc import Callable

import numpy as np

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case
from layers_conform.cases.precision import ALL_FLOAT64, FLOAT32, FLOAT64, largest, sensitivity
from layers_conform.cases.reference import Noise, evaluate
from layers_conform.errors import Unsuitable
from layers_conform.seam.subject import Subject
from layers_conform.trial import Trial
from layers_specs import Array

ENORMOUS = 1e7


def convolves(subject: Subject) -> bool:
    """Whether the target has a kernel with spatial axes, or runs a convolution or a transform."""
    has_a_kernel = any(value.ndim > 2 for value in subject.case.weights.values())
    return has_a_kernel or subject.framework.convolves(subject)


def _outputs(subject: Subject, at: Case) -> list[Array]:
    subject.restore_state()
    return subject.run(at.inputs, None).outputs


def require_still(
    trial: Trial,
    subject: Subject,
    disturbed: Case,
    still: list[Array],
    allowance: Callable[[], float] = lambda: 0.0,
) -> None:
    trial.case = disturbed
    observed = [_outputs(subject, each) for each in (subject.case, disturbed)]
    for before, after, where in zip(*observed, still, strict=True):
        if where.any():
            before = before.astype(float)
            size = np.max(abs(before[where]), initial=1.0)
            tolerance = FLOAT32.value_roundings * FLOAT32.roundoff * size
            trial.close("The output", after, before, tolerance, conditioning=allowance, where=where)


def require_only_rounding(
    trial: Trial, subject: Subject, disturbed: Case, still: list[Array], noise: Noise
) -> None:
    """An ordinary disturbance shows a large leak, and an enormous one in float64 a small one."""
    case = subject.case

    def scaled(factor: float) -> Case:
        calm = case.pick("float")
        values = {k: v + factor * (disturbed.values[k] - v) for k, v in calm.items()}
        return FLOAT32.rounded(disturbed.with_values(values))

    def flat(outputs: list[Array]) -> Array:
        return np.concatenate([o[where] for o, where in zip(outputs, still, strict=True)])

    def rounding() -> float:
        outputs = evaluate(mild, noise).outputs
        size = max(largest(np.nan_to_num(each)) for each in outputs)
        moves = sensitivity(mild, FLOAT32.roundoff, lambda c: flat(evaluate(c, noise).outputs))
        return FLOAT32.value_roundings * (FLOAT32.roundoff * size + moves)

    mild = scaled(1 / ENORMOUS)
    require_still(trial, subject, mild, still, rounding)
    if (wide := _in_float64(trial, case)) is not None:
        with trial.circumstance("in float64"):
            require_still(trial, wide, disturbed, still)
        return
    # All that is left to go by: a leak grows in proportion, and rounding jumps about.
    start = flat(_outputs(subject, case))
    first, *others = ((flat(_outputs(subject, scaled(f))) - start) / f for f in (1, 0.73, 0.31))
    is_finite = np.isfinite(first).all()
    if not is_finite or all(largest(other - first) < 0.01 * largest(first) for other in others):
        require_still(trial, subject, disturbed, still)


def _in_float64(trial: Trial, case: Case) -> Subject | None:
    """The target in float64, if it can compute so. `precision` fails one that cannot."""
    framework = trial.framework
    refusals = framework.refusals + framework.cannot_compile + (TypeError, Unsuitable)
    try:
        wide: Subject = trial.loaded(case, ALL_FLOAT64)
        return wide if _resolves_float64(case, functools.partial(_outputs, wide)) else None
    except refusals:
        return None


def _resolves_float64(case: Case, outputs_at: Callable[[Case], list[Array]]) -> bool:
    """Whether outputs follow a nudge that float32 would lose, as they follow a larger one."""
    rng = case.rng("nudge")
    way = {key: np.asarray(rng.normal(size=v.shape)) for key, v in case.pick("float").items()}
    start, fine, coarse = (
        np.concatenate([o.ravel() for o in outputs_at(derivatives.moved(case, way, size))])
        for size in (0.0, 1e-10, 1e-6)
    )
    fine, coarse = (fine - start) / 1e-10, (coarse - start) / 1e-6
    return largest(fine - coarse) <= 0.1 * largest(coarse) + 1e13 * FLOAT64.roundoff
