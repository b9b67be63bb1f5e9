"""Compares second derivatives with the reference's, by differentiating a gradient penalty.

The incoming gradient is a source too: in a model, it depends on the weights.
"""

import functools
from typing import Any

import numpy as np

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case, Values
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.noise import recover_noise
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.seam.framework import COTANGENT, Penalty
from layers_conform.seam.subject import Tensors
from layers_conform.trial import Trial

_STEP = 3e-5
_RELATIVE_TOLERANCE = 1e-3


class Curvature:
    """A subject, a penalty on its gradients, and how the reference's penalty changes.

    Attributes:
        outer: For each input and weight, the direction in which it changes.
        smooth: The estimate for each source that has no kink in that direction.
    """

    def __init__(self, trial: Trial, case: Case) -> None:
        self.trial, self.case = trial, case
        expected = evaluate_checked(case)
        self.subject = subject = trial.loaded(case)
        self.noise = recover_noise(subject, subject.run, expected.outputs)
        self.keys = case.keys("float", "weight")
        self._inner, self._outer = self._direction("inner"), self._direction("outer")
        inner, self.outer = (
            {key: subject.arranged(key, way) for key, way in ways.items()}
            for ways in (self._inner, self._outer)
        )
        cotangents, shifts = (
            random_cotangents(each, expected, FLOAT32)
            for each in (case, case.replace(seed=case.seed + 1))
        )
        self.penalty = Penalty(cotangents, shifts, inner)
        subject.restore_state()

    def _direction(self, purpose: str) -> Values:
        rng, values = self.case.rng, self.case.values
        return {
            k: np.asarray(rng(f"{purpose} {k}").normal(size=values[k].shape)) for k in self.keys
        }

    def _estimate(self, around: Case, key: str) -> derivatives.Estimate:
        def value(distance: float, step: float) -> float:
            at, cotangents = around, self.penalty.cotangents
            if key == COTANGENT:
                pairs = zip(cotangents, self.penalty.shifts, strict=True)
                cotangents = [c + distance * s for c, s in pairs]
            else:
                at = derivatives.moved(around, {key: self._outer[key]}, distance)
            return derivatives.total_slope(at, self.noise, cotangents, self._inner, step)

        return derivatives.mixed_derivative(value, _STEP, self.case.spec.reference_roundoff)

    @functools.cached_property
    def smooth(self) -> dict[str, derivatives.Estimate]:
        wanted = {key: self._estimate(self.case, key) for key in (*self.keys, COTANGENT)}
        return {k: e for k, e in wanted.items() if e.uncertainty <= 1e-2 * max(abs(e.value), 1.0)}

    def compare(self, sources: list[str], slope: Any) -> None:
        """`slope` is the penalty's, along the outer directions of `sources` together."""
        smooth = self.smooth
        sizes = [abs(estimate.value) for estimate in smooth.values()]
        scale = max([*sizes, *map(largest, self.penalty.cotangents)])

        def total(around: Case) -> float:
            return sum(self._estimate(around, key).value for key in sources)

        self.trial.close(
            f"The second-order gradient for {' and '.join(sources)}, along a random direction,",
            slope,
            sum(smooth[key].value for key in sources),
            _RELATIVE_TOLERANCE * scale + 4 * sum(smooth[key].uncertainty for key in sources),
            conditioning=lambda: self.trial.conditioning(self.case, FLOAT32, total),
        )

    def compare_all(self, gradients: Tensors) -> None:
        for key in self.smooth:
            gradient = self.trial.framework.array(gradients[key])
            self.compare([key], np.sum(gradient * self.outer.get(key, 1.0)))

    def compare_tangents(self, keys: list[str], tangents: list[Any]) -> None:
        """`tangents` are the outputs' first derivatives, along the inner directions of `keys`."""
        case, cotangents = self.case, self.penalty.cotangents
        pairs = zip(map(self.trial.framework.array, tangents), cotangents, strict=True)
        found = sum(np.sum(np.where(c == 0, 0, t) * c) for t, c in pairs if t.dtype.kind == "f")

        def slope(around: Case) -> derivatives.Estimate:
            ways = [(key, self._inner[key]) for key in keys]
            each = [derivatives.slope(around, self.noise, cotangents, *way, 1e-6) for way in ways]
            return derivatives.Estimate(
                sum(e.value for e in each), sum(e.uncertainty for e in each)
            )

        due = slope(case)
        scale = max(abs(due.value), *map(largest, cotangents))
        self.trial.close(
            "The derivative along a random direction",
            found,
            due.value,
            _RELATIVE_TOLERANCE * scale + 4 * due.uncertainty,
            conditioning=lambda: self.trial.conditioning(case, FLOAT32, lambda c: slope(c).value),
        )
