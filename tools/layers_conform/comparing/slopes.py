"""Compares gradients with the reference's slopes, along random directions."""

from collections.abc import Sequence

import numpy as np

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case
from layers_conform.cases.precision import Policy, largest
from layers_conform.cases.reference import (
    Expected,
    Noise,
    evaluate,
)
from layers_conform.cases.variation import NOISE, on_other_values
from layers_conform.seam.subject import Observed
from layers_conform.trial import Trial
from layers_specs import Array

# The larger steps are for a reference that is noisy, as a target with no spec may be.
_STEPS = (1e-6, 1e-3, 3e-2)
_DIRECTIONS = 2
_SMALL_OUTPUTS = 1e-2
_USUAL_GAIN = 32


def random_cotangents(
    case: Case, expected: Expected, policy: Policy, *, mean: float = 0.0
) -> list[Array]:
    """Random weights for the outputs, exact in the policy's dtype and 0 where unspecified."""
    draws = [
        case.rng(f"cotangent {i}").normal(mean, size=o.shape)
        for i, o in enumerate(expected.outputs)
    ]
    return [
        np.asarray(np.asarray(draw).astype(policy.numpy_dtype).astype(float) * expected.real(index))
        for index, draw in enumerate(draws)
    ]


def compare_gradients(
    trial: Trial,
    case: Case,
    policy: Policy,
    noise: Noise,
    observed: Observed,
    cotangents: list[Array],
    *,
    if_smooth: bool = False,
    steps: Sequence[float] = _STEPS,
    keys: Sequence[str] | None = None,
) -> None:
    """Compares each gradient's projection on random directions with the reference's slope.

    With `if_smooth`, one kink ends it: among many, those along a direction can cancel.
    """
    slopes = []
    has_none = not any(gradient.any() for gradient in observed.gradients.values())
    hint = " (all are 0: if it has none, pass --forward_only)" * (
        has_none and case.spec.is_stand_in
    )
    for key in case.keys("float", "weight") if keys is None else keys:
        trial.require(key in observed.gradients, f"{key} is not trainable.")
        gradient = observed.gradients[key].astype(np.float64)
        trial.require(np.isfinite(gradient).all(), f"The gradient for {key} is not finite.")
        trial.require(
            gradient.shape == case.values[key].shape,
            f"The gradient for {key} has shape {list(gradient.shape)}.",
        )
        for index in range(_DIRECTIONS):
            way = np.asarray(case.rng(f"direction {key} {index}").normal(size=gradient.shape))
            for step in steps:
                wanted = derivatives.slope(case, noise, cotangents, key, way, step)
                if wanted.uncertainty <= 1e-3 * max(abs(wanted.value), 1.0):
                    slopes.append((key, way, step, float(np.sum(gradient * way)), wanted))
                    break
            else:
                if if_smooth:
                    return
    # One scale for all, since a gradient that cancels to zero is still made of large terms.
    terms = max(map(largest, cotangents)) * _smallness(case, noise, observed)
    scale = max([terms, *(abs(wanted.value) for *_, wanted in slopes)])
    size_of_outputs = max(
        largest(np.nan_to_num(o.astype(float), posinf=0)) for o in observed.outputs
    )
    # Finite differences resolve no more than this, even in float64.
    relative = max(policy.gradient_roundings * policy.roundoff, 3e-9)
    for key, way, step, actual, wanted in slopes:

        def slope(nearby: Case, key: str = key, way: Array = way, step: float = step) -> float:
            return derivatives.slope(nearby, noise, cotangents, key, way, step).value

        if way.size:
            trial.note_compared("gradients")
        # A large gain makes the terms large, and over one element they cancel for any input.
        gain = size_of_outputs / max(largest(case.values[key]), 1.0) / _USUAL_GAIN
        is_kernel = not trial.is_keras or trial.has_a_plain_version
        own_scale = max(scale, terms * gain) if is_kernel else scale
        trial.close(
            f"The gradient for {key}{hint}, along a random direction,",
            actual,
            wanted.value,
            relative * own_scale + 4 * wanted.uncertainty + policy.spacing_at_zero * abs(way).sum(),
            conditioning=lambda slope=slope: trial.conditioning(case, policy, slope),  # type: ignore[misc]
        )


def _smallness(case: Case, noise: Noise, observed: Observed) -> float:
    """Below 1 where outputs are always small, since their gradients' terms then are too."""
    if max(largest(output.astype(float)) for output in observed.outputs) > _SMALL_OUTPUTS:
        return 1.0

    def size(at: Case) -> Array:
        return np.array(max(map(largest, evaluate(at, noise).outputs)))

    usual = max(map(float, on_other_values(case, size)), default=1.0)
    return min(usual / _SMALL_OUTPUTS, 1.0) if usual > NOISE * case.spec.reference_roundoff else 1.0


def gradients_agree(
    case: Case, policy: Policy, noise: Noise, observed: Observed, cotangents: list[Array]
) -> bool:
    """Tries one direction through all the tensors, which costs two runs of the reference."""
    ways = {
        key: np.asarray(case.rng(f"way {key}").normal(size=value.shape))
        for key, value in case.pick("float", "weight").items()
    }
    shapes = {key: gradient.shape for key, gradient in observed.gradients.items()}
    if any(shapes.get(key) != way.shape for key, way in ways.items()):
        return False
    found = sum(float(np.sum(observed.gradients[key] * way)) for key, way in ways.items())
    due = derivatives.total_slope(case, noise, cotangents, ways, _STEPS[0])
    return abs(found - due) <= policy.gradient_roundings * policy.roundoff * max(
        abs(due), _smallness(case, noise, observed)
    )
