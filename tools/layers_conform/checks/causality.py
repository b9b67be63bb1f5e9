"""Checks that the future has no influence on the past, nor one example on another."""

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.growing import growing_axes, grown, with_a_small_batch
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.influence import disturbed_in, require_no_influence, sharing_axes
from layers_conform.errors import Unsuitable
from layers_conform.trial import Trial

_PAST_A_WINDOW = 67


def check(trial: Trial) -> None:
    for place in (0, -1):
        trial.for_cases(4, lambda case, place=place: _examples_do_not_mix(trial, case, place))  # type: ignore[misc]
    if trial.has_a_plain_version:
        trial.for_cases(3, lambda case: _ends_are_as_unseen_as_in_the_reference(trial, case))
        trial.for_cases(1, lambda case: _starts_are_as_soon_forgotten(trial, case))
    if trial.spec.declared.causal:
        trial.for_cases(
            6,
            lambda case: _future_is_unseen(trial, case),
            where=lambda case: case.ask(trial.spec.declared.causal),
        )


def _examples_do_not_mix(trial: Trial, case: Case, place: int) -> None:
    first = next(iter(case.inputs), None)
    if first is None or case.values[first].ndim < 2 or (size := len(case.values[first])) < 2:
        raise Unsuitable
    if case.spec.self_referential and not trial.is_keras and case.first_axes[0] != ("batch", None):
        raise Unsuitable("Its first axis is not named `batch`.")
    changed = np.arange(size) == place % size
    keys = sharing_axes(case, first, 1)
    disturbed = disturbed_in(case, keys, changed, f"with other values in example {place % size}")
    # Batch statistics mix examples by design. A spec's reference says where; with no spec,
    # only inference can be held to it.
    promised = None
    if case.spec.self_referential and not case.training:
        promised = [
            np.broadcast_to(~changed.reshape(-1, *[1] * (o.ndim - 1)), o.shape)
            if o.shape[:1] == (size,)
            else np.zeros(o.shape, bool)
            for o in evaluate_checked(case).outputs
        ]
    require_no_influence(trial, case, disturbed, promised, may_spread=True)


def _future_is_unseen(trial: Trial, case: Case) -> None:
    first = next(iter(case.inputs))
    batch, length = case.values[first].shape[:2]
    if length < 2:
        raise Unsuitable
    now = int(case.rng("now").integers(1, length))
    future = np.broadcast_to(np.arange(length) >= now, (batch, length))
    keys = sharing_axes(case, first, 2) or [first]
    disturbed = disturbed_in(case, keys, future, f"with other values from step {now} on")
    past = []
    for output in evaluate_checked(case).outputs:
        past.append(np.zeros(output.shape, bool))
        past[-1][:, : now * output.shape[1] // length] = True
    require_no_influence(trial, case, disturbed, past, may_spread=True)


def _ends_are_as_unseen_as_in_the_reference(trial: Trial, case: Case) -> None:
    """With no spec, any axis may be time."""
    for key in case.keys("float"):
        for axis, size in enumerate(case.values[key].shape):
            if size > 1:
                now = int(case.rng(f"now {key} {axis}").integers(1, size))
                future = (np.arange(size) >= now).reshape(*[1] * axis, size)
                note = f"with other values in {key} from index {now} of axis {axis} on"
                with trial.if_suitable():
                    changed = disturbed_in(case, [key], future, note)
                    require_no_influence(trial, case, changed, None, may_spread=True)


def _starts_are_as_soon_forgotten(trial: Trial, case: Case) -> None:
    """A window that is the difference of two running sums keeps the rounding of all before it."""
    case = with_a_small_batch(case)
    for axis in growing_axes(case, trial.pinned):
        with trial.if_suitable():
            long = grown(case, axis, _PAST_A_WINDOW)
            for key in (key for key in long.keys("float") if axis in long.slots[key].axes):
                place = long.slots[key].axes.index(axis)
                first = (np.arange(long.values[key].shape[place]) == 0).reshape(*[1] * place, -1)
                note = f"{long.note}, with other values in {key} at index 0 of axis {place}"
                changed = disturbed_in(long, [key], first, note)
                require_no_influence(trial, long, changed, None, may_spread=True)
