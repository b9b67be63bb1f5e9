"""Derivatives of the reference along a direction, by finite differences in float64."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.reference import Noise, declared_gradients, evaluate
from layers_specs import Array

Direction = Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A derivative, and a bound on its error. The bound is large at or near a kink."""

    value: float
    uncertainty: float


def derivative(along: Callable[[float], float], step: float, roundoff: float) -> Estimate:
    """Differentiates `along` at 0 by Richardson extrapolation. `roundoff` is that of its values."""
    middle = along(0.0)
    (far_left, far_right), (left, right) = ((along(-h), along(h)) for h in (step, step / 2))
    coarse, fine = (far_right - far_left) / (2 * step), (right - left) / step
    # The two one-sided slopes differ in proportion to the step, unless 0 is a kink.
    kink = (4 * (right + left - 2 * middle) - (far_right + far_left - 2 * middle)) / step
    rounding = 4 * roundoff * max(abs(middle), 1.0) / step
    return Estimate((4 * fine - coarse) / 3, abs(fine - coarse) + abs(kink) + rounding)


def mixed_derivative(
    slope_at: Callable[[float, float], float], step: float, roundoff: float
) -> Estimate:
    """Differentiates `slope_at(distance, inner step)`, itself a central difference, at 0.

    The inner step shrinks with the outer one. Were it fixed, its own error would go unseen, and it
    would smear a nearby kink into a straight ramp, which looks like a large, certain curvature.
    """

    def along(distance: float) -> float:
        if distance:
            return slope_at(distance, abs(distance))
        return (4 * slope_at(0.0, step / 2) - slope_at(0.0, step)) / 3

    return derivative(along, step, 2 * roundoff / step)


def moved(case: Case, direction: Direction, distance: float) -> Case:
    return case.with_values(
        {key: np.asarray(case.values[key] + distance * way) for key, way in direction.items()}
    )


def objective(case: Case, noise: Noise, cotangents: list[Array]) -> float:
    """`sum(outputs * cotangents)`, leaving out unspecified outputs, whose cotangent is 0."""
    pairs = zip(evaluate(case, noise).outputs, cotangents, strict=True)
    return float(sum(np.sum(np.where(c == 0, 0, output) * c) for output, c in pairs))


def slope(
    case: Case, noise: Noise, cotangents: list[Array], key: str, way: Array, step: float
) -> Estimate:
    """Returns the gradient that the spec calls for on `key`, projected onto `way`."""
    declared = declared_gradients(case, noise, cotangents)
    if key in declared:
        value = float(np.sum(declared[key] * way))
        if not case.spec.is_stand_in:
            return Estimate(value, 0.0)
        # A framework's gradient picks a side at a kink, and the target may pick the other.
        sides = (moved(case, {key: way}, distance) for distance in (-step, step))
        beside = [np.sum(declared_gradients(s, noise, cotangents)[key] * way) for s in sides]
        return Estimate(value, float(np.max(np.abs(np.subtract(beside, value)))))
    return derivative(
        lambda t: objective(moved(case, {key: way}, t), noise, cotangents),
        step,
        case.spec.reference_roundoff,
    )


def total_slope(
    case: Case, noise: Noise, cotangents: list[Array], direction: Direction, step: float
) -> float:
    """Like `slope`, over several tensors at once and in two evaluations."""
    declared = declared_gradients(case, noise, cotangents)
    numeric = {key: way for key, way in direction.items() if key not in declared}
    known = sum(np.sum(declared[key] * way) for key, way in direction.items() if key in declared)
    if not numeric:
        return float(known)
    ahead, behind = (objective(moved(case, numeric, h), noise, cotangents) for h in (step, -step))
    return float(known + (ahead - behind) / (2 * step))
