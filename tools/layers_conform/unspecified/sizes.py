"""Large sizes for a target with no spec, whose reference would share its faults.

What it does at every small size, such as ignore padding or order, it must go on doing.
"""

from collections.abc import Callable

import numpy as np

from layers_conform.cases.case import Axis, Case
from layers_conform.cases.distributions import widest_gap
from layers_conform.cases.drawing import another_batch, size_of
from layers_conform.cases.growing import derived, has_the_same_weights, label
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import Expected, evaluate
from layers_conform.comparing.agreement import FEW_DRAWS
from layers_conform.errors import Unsuitable
from layers_conform.seam.subject import parameters_of
from layers_conform.trial import Trial
from layers_specs import Array

_SMALL_SIZES = (9, 10, 11, 33)
_LARGEST_BLOCK = 4096
_REAL_STEPS = 6
_LARGE_BATCH = 301
_CALLS = 16  # In one, the noise may drop the whole example.

# For a case, an axis and a size: the case that it ran, and outputs that should be equal.
Habit = Callable[[Case, Axis, int], tuple[Case, list[tuple[Array, Array]]]]


def keeps_its_habits(trial: Trial, case: Case, axis: Axis, size: int) -> None:
    if axis not in case.first_axes:
        return
    relative = 1e-6 if case.spec.reference_roundoff < FLOAT32.roundoff else 1e-3
    habits: dict[str, Habit] = {"masked steps at its start": _padded, "its order": _reordered}

    def holds(habit: Habit, small: int) -> bool:
        pairs = habit(case, axis, small)[1]
        return all(np.allclose(a, b, rtol=0, atol=relative * largest(b)) for a, b in pairs)

    for words, habit in habits.items():
        with trial.if_suitable():
            if not all(holds(habit, small) for small in _small_sizes(trial, case, size)):
                continue
            trial.case, pairs = habit(case, axis, size)
            reason = f"it ignores {words} only while {label(axis)} is small, which needs a spec"
            with trial.circumstance(reason):
                for found, due in pairs:
                    trial.close("The output", found, due, 10 * relative * largest(due))


def _small_sizes(trial: Trial, case: Case, size: int) -> list[int]:
    """An argument may be a window or a block by design, so a habit must also hold past each."""
    parameters = parameters_of(trial.target.implementation).values()
    arguments = {p.name: p.default for p in parameters} | case.options
    numbers = [n for v in arguments.values() for n in (v if isinstance(v, tuple | list) else [v])]
    beyond = {2 * n + 1 for n in numbers if type(n) is int and 16 < n <= _LARGEST_BLOCK}
    if any(each >= size for each in beyond):
        raise Unsuitable
    return [*_SMALL_SIZES, *sorted(beyond)]


def _with_size(case: Case, axis: Axis, size: int) -> Case:
    other = derived(case, {axis: size})
    if not has_the_same_weights(case, other):
        raise Unsuitable
    return other


def _taken(case: Case, axis: Axis, picks: Array, note: str) -> Case:
    """Returns `case` with the entries `picks` on `axis`."""
    values = case.inputs
    for key in values:
        for index in (i for i, each in enumerate(case.slots[key].axes) if each == axis):
            values[key] = np.take(values[key], picks, index)
    return case.with_values(values, note)


def _real_outputs(expected: Expected) -> list[Array]:
    return [np.where(expected.real(i), o, 0).astype(float) for i, o in enumerate(expected.outputs)]


def _reordered(case: Case, axis: Axis, size: int) -> tuple[Case, list[tuple[Array, Array]]]:
    """Shuffling the entries shuffles the outputs alike, or leaves pooled ones as they are."""
    plain, order = _with_size(case, axis, size), case.rng("order").permutation(size)
    shuffled = _taken(plain, axis, order, f"with {label(axis)}={size}, shuffled")
    place, pairs = case.first_axes.index(axis), []
    sides = (_real_outputs(evaluate(each)) for each in (shuffled, plain, case))
    for found, due, usual in zip(*sides, strict=True):
        if due.shape == usual.shape:
            pairs.append((found, due))
        elif due.shape[place : place + 1] == (size,):
            pairs.append((found, np.take(due, order, place)))
        else:
            raise Unsuitable
    return shuffled, pairs


def _padded(case: Case, axis: Axis, size: int) -> tuple[Case, list[tuple[Array, Array]]]:
    """Masked steps in front change nothing. The real ones straddle the edge of any block."""
    if case.mask is None or case.first_axes[1:2] != (axis,):
        raise Unsuitable
    edge = size if size in _SMALL_SIZES else 1 << size.bit_length() - 1
    length = edge + _REAL_STEPS // 2
    _with_size(case, axis, length)
    alone = _with_size(case, axis, _REAL_STEPS).mapped(np.ones_like, "mask")
    steps = np.arange(_REAL_STEPS - length, _REAL_STEPS)
    padded = _taken(alone, axis, steps % _REAL_STEPS, f"after {length - _REAL_STEPS} masked steps")
    padded = padded.mapped(
        lambda mask: (mask.swapaxes(1, -1) & (steps >= 0)).swapaxes(1, -1), "mask"
    )
    pairs = []
    for found, due in zip(*(_real_outputs(evaluate(c)) for c in (padded, alone)), strict=True):
        found = found[:, -_REAL_STEPS:] if found.shape[1:2] == (length,) else found
        if found.shape != due.shape:
            raise Unsuitable
        pairs.append((found, due))
    return padded, pairs


def noise_in_a_large_batch(trial: Trial, case: Case) -> None:
    """In training, an example is treated at the end of a large batch as it is in a small one."""
    batch = case.first_axes[0] if len(case.first_axes) > 1 else None
    if batch is None or size_of(case, batch) < 2:
        raise Unsuitable
    case = case.replace(training=True)
    picks = np.arange(-_LARGE_BATCH, 0) % size_of(case, batch)
    trial.case = large = _taken(case, batch, picks, f"in a batch of {_LARGE_BATCH}")
    subject = trial.loaded(case)
    run = subject.run

    def last(each: Case) -> Array:
        output = run(each.inputs, None).outputs[0]
        if output.shape[:1] != next(iter(each.inputs.values())).shape[:1]:
            raise Unsuitable
        return np.asarray(output[-1], float)

    before, others = [last(case) for _ in range(_CALLS)], another_batch(case).inputs
    subject.restore_state()
    beside_others = {k: np.concatenate([others[k][:-1], v[-1:]]) for k, v in case.inputs.items()}
    if not np.array_equal(before, [last(case.with_values(beside_others)) for _ in before]):
        raise Unsuitable("In training it mixes examples, so the size of the batch may matter.")
    # In turns, since the noise may follow a schedule.
    ours, theirs = zip(*((last(large), last(case)) for _ in range(FEW_DRAWS)), strict=True)
    slack = 1024 * FLOAT32.roundoff * largest(theirs)
    gap = widest_gap({"the output": np.stack(ours)}, {"the output": np.stack(theirs)}, slack)
    problem = f"In training, {gap.what} for the last example is not what it is in a small batch."
    trial.within(problem, gap.size, gap.bound)
