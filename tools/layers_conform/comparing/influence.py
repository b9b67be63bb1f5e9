"""Tells whether some inputs have no influence, such as padding, the future and other examples.

It changes them enormously, which shows leaks too small for a comparison of values.
"""

from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import another_batch
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import Expected, evaluate, evaluate_checked
from layers_conform.comparing.noise import recover_noise
from layers_conform.comparing.spreading import (
    ENORMOUS,
    convolves,
    require_only_rounding,
    require_still,
)
from layers_conform.errors import Violation
from layers_conform.trial import Trial
from layers_specs import Array


def disturbed_in(case: Case, keys: list[str], region: Array, note: str) -> Case:
    """Changes the values in `region`, which broadcasts from the left against `keys`."""
    changed = {}
    wild: Any
    for key in keys:
        value = case.values[key]
        if case.slots[key].role == "float":
            wild = case.rng(f"disturbance {key}").normal(size=value.shape) * ENORMOUS
        else:  # Ids and labels must stay valid.
            wild = another_batch(case).values[key]
        where = region.reshape(region.shape + (1,) * (value.ndim - region.ndim))
        changed[key] = np.where(where, wild, value)
    return FLOAT32.rounded(case.with_values(changed, note))


def sharing_axes(case: Case, key: str, count: int) -> list[str]:
    """The inputs whose first `count` axes are those of `key`."""
    axes = case.slots[key].axes[:count]
    if len(axes) < count or None in axes:
        return []
    return [k for k in case.keys("float", "discrete") if case.slots[k].axes[:count] == axes]


def require_no_influence(
    trial: Trial,
    case: Case,
    disturbed: Case,
    promised: list[Array] | None,
    *,
    may_spread: bool = False,
) -> None:
    """Outputs must stay put where `promised`, or by default wherever the reference's do.

    With `may_spread`, a convolution may move them by its rounding of the disturbance.
    """
    trial.case = disturbed
    subject = trial.loaded(case)
    noise = recover_noise(subject, subject.run, evaluate_checked(case).outputs)
    calm, wild = evaluate(case, noise), evaluate(disturbed, noise)
    still = [_unmoved(calm, wild, index) for index in range(len(calm.outputs))]
    if promised is not None:
        due = [each & calm.real(index) for index, each in enumerate(promised)]
        leaks = any((wanted & ~found).any() for wanted, found in zip(due, still, strict=True))
        if leaks and not case.spec.self_referential:
            raise Violation("The reference itself lets those values through.")
        still = due
    try:
        require_still(trial, subject, disturbed, still)
    except Violation:
        if not (may_spread and convolves(subject)):
            raise
        require_only_rounding(trial, subject, disturbed, still, noise)


def _unmoved(calm: Expected, wild: Expected, index: int) -> Array:
    return np.asarray((calm.outputs[index] == wild.outputs[index]) & calm.real(index))
