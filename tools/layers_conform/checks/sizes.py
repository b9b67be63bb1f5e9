"""Checks long sequences, wide rows and large batches: each axis in turn grows past block sizes."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layers_conform.cases import summaries
from layers_conform.cases.case import Axis, Case, Values
from layers_conform.cases.drawing import MASK_KIND, redrawn, size_of
from layers_conform.cases.growing import (
    covering_triples,
    growing_axes,
    grown,
    grown_together,
    has_the_same_weights,
    label,
    with_a_small_batch,
)
from layers_conform.cases.ladder import Ladder
from layers_conform.cases.precision import FLOAT32, Policy, largest
from layers_conform.cases.reference import (
    Expected,
    Noise,
    evaluate,
    evaluate_checked,
    evaluate_derived,
    some_noise,
)
from layers_conform.comparing import agreement, slopes
from layers_conform.comparing.noise import is_noisy, recover_noise
from layers_conform.comparing.refusals import (
    compiles,
    is_deliberate,
    is_documented,
    unless_declined,
)
from layers_conform.errors import Unsuitable, Violation
from layers_conform.seam.subject import Mode, Observed, Run, Subject
from layers_conform.trial import Trial, own_words
from layers_conform.unspecified import sizes as unspecified_sizes
from layers_specs import Array, choice

# 256 fills its blocks exactly. The others leave a tail after any block of up to 4,096.
_SIZES = (67, 256, 1111, 4501)
_FEWER_SIZES = (67, 301)
_ALIGNED_SIZES = (16, 32, 64, 128, 512, 1024)  # Those that a kernel has a path of its own for.
_COMPILED_CASES = 2
_STEP = 1e-6
# The seconds and the bytes that one size of one axis may take.
_LIMITS = (15.0, 2**30)
_THRIFTY_LIMITS = (1.0, 2**26)
_SECONDS_WITH_NO_SPEC = 6.0


def check(trial: Trial) -> None:
    spec, climber = trial.spec, _Climber(trial)
    # A target with no spec has no options to vary, and a sampler is run many times for each size.
    few = spec.is_stand_in or spec.declared.random or trial.framework.usually_compiles
    count = trial.count(quick=2, library=2, other=4 if few else 12)
    count //= 2 if spec.declared.random else 1
    if spec.has_noise and "training" not in {**spec.declared.cases, **trial.target.cases}:
        climber.run(count, {"training": True}, is_noisy)
        climber.run(count // 2, {"training": False})
    elif spec.declared.random:  # One with several axes has many samples in one call.
        climber.run(count, {}, lambda case: len(case.first_axes) > 1)
    if not trial.cases:
        climber.run(count, {})
    reached = ", ".join(f"{name}={size}" for name, size in climber.reached.items())
    trial.remark = " ".join([f"It reached {reached}.", *climber.refused.values()])
    if spec.is_stand_in and spec.is_random and spec.kind == "layer":
        trial.for_cases(1, lambda case: unspecified_sizes.noise_in_a_large_batch(trial, case))


class _Climber:
    """Takes cases up the ladder.

    Attributes:
        reached: The largest size that was compared on each axis.
        refused: For each axis that the target limits, what it said.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._deadline = time.monotonic() + trial.timeout / 2
        self._is_thrifty = trial.is_library or not trial.thorough
        self.reached: dict[str, int] = {}
        self.refused: dict[str, str] = {}

    def run(
        self, count: int, rules: dict[str, Any], where: Callable[[Case], bool] = lambda _: True
    ) -> None:
        """Grows each axis of `count` cases. Every other one has a mask."""
        trial, first = self._trial, self._trial.cases
        pinned = trial.pinned
        compiled_cases = 0 if trial.framework.usually_compiles else _COMPILED_CASES

        def body(case: Case) -> None:
            evaluate_checked(case)
            if trial.spec.mask and trial.cases % 2:
                case = redrawn(case, {MASK_KIND: None})
            case, number = with_a_small_batch(case), trial.cases - first
            sizes = self._sizes(number, count)
            for axis in growing_axes(case, pinned):
                with trial.if_suitable():
                    top = self._climb(case, axis, sizes)
                    if trial.spec.self_referential:
                        unspecified_sizes.keeps_its_habits(trial, case, axis, top)
                    if not self._is_thrifty and number < compiled_cases:
                        _compare_compiled(trial, case, axis, top)
            if not self._is_thrifty and number == 0 and not trial.spec.self_referential:
                self._grow_together(case, growing_axes(case, pinned))

        masked = {MASK_KIND: choice("holes", "padding")} if trial.spec.mask else {}
        # It shrinks the size itself.
        trial.for_cases(count, body, rules=rules | masked, where=where, shrink=False)

    def _sizes(self, number: int, count: int) -> Sequence[int]:
        """Given many cases, the first half finds what it can cheaply."""
        goes_far = number == 0 if self._is_thrifty else number >= count // 2
        if number == 0 and not (self._is_thrifty or goes_far):
            is_costly = self._trial.framework.usually_compiles
            return sorted((*_FEWER_SIZES, *((64, 128) if is_costly else _ALIGNED_SIZES)))
        return _SIZES if self._trial.thorough and goes_far else _FEWER_SIZES

    def _grow_together(self, case: Case, axes: Sequence[Axis]) -> None:
        """A wrong index into a grid of tiles shows only where two axes have several."""
        trial, size = self._trial, _SIZES[0]
        able = [axis for axis in axes if self.reached.get(label(axis), 0) >= size]
        for group in covering_triples(able):
            if time.monotonic() < self._deadline:
                with trial.if_suitable(), unless_declined(trial, "several large axes"):
                    large = grown_together(case, group, size)
                    _compare(trial, large, _expected_of(trial, case, large), size)

    def _climb(self, case: Case, axis: Axis, sizes: Sequence[int]) -> int:
        trial, name = self._trial, label(axis)
        seconds, memory = _THRIFTY_LIMITS if self._is_thrifty else _LIMITS
        if trial.spec.is_stand_in:  # Its memory is the framework's, which only time gives away.
            seconds = min(seconds, _SECONDS_WITH_NO_SPEC)
        ladder = Ladder(min(seconds, self._deadline - time.monotonic()), memory)

        def step(size: int) -> int:
            try:
                with ladder.weighing():
                    large, expected = _prepared(trial, case, axis, size)
                _compare(trial, large, expected, size_of(large, axis))
            except Exception as error:
                self._stop_if_refused(case, axis, error)
                if isinstance(error, Violation) and trial.shrinks:
                    raise _at_the_smallest_size(trial, case, axis, size, error) from None
                raise
            self.reached[name] = max(self.reached.get(name, 0), size_of(large, axis))
            return size_of(large, axis)

        return ladder.climb(sizes, step)

    def _stop_if_refused(self, case: Case, axis: Axis, error: Exception) -> None:
        """A target may limit a size where its spec says so, or where no spec says otherwise."""
        name = axis[0]
        if isinstance(error, Violation | Unsuitable) or _is_the_batch(case, axis):
            return
        is_fixed = name in case.rules and not {name, f"{name}'s result"} & case.drawn.keys()
        may_be_limited = is_fixed or case.spec.self_referential
        trial = self._trial
        is_limit = may_be_limited and isinstance(error, (*trial.framework.refusals, IndexError))
        is_declined = (trial.has_a_plain_version or not trial.is_keras) and is_deliberate(error)
        if is_limit or is_declined or is_documented(trial, error):
            self.refused[name] = f"It refuses a larger {name}: {own_words(error)[:200]}"
            raise Unsuitable(self.refused[name]) from error


def _is_the_batch(case: Case, axis: Axis) -> bool:
    return len(case.first_axes) > 1 and axis == case.first_axes[0] and axis[0] not in case.rules


def _at_the_smallest_size(
    trial: Trial, case: Case, axis: Axis, failing: int, error: Violation
) -> Violation:
    """Returns the error at the size where the fault begins, if it has one such."""
    passing, evidence = size_of(case, axis), (trial.case, trial.clause, trial.latest)
    while failing - passing > 1:
        size = (passing + failing) // 2
        try:
            with contextlib.suppress(Unsuitable):
                large, expected = _prepared(trial, case, axis, size)
                _compare(trial, large, expected, size_of(large, axis))
            passing = size
        except Violation as smaller:
            failing, error, evidence = size, smaller, (trial.case, trial.clause, trial.latest)
    trial.case, trial.clause, trial.latest = evidence
    return error


def _prepared(trial: Trial, case: Case, axis: Axis, size: int) -> tuple[Case, Expected]:
    large = grown(case, axis, size)
    return large, _expected_of(trial, case, large)


def _expected_of(trial: Trial, case: Case, large: Case) -> Expected:
    trial.case = large
    if case.spec.has_noise and case.training and not has_the_same_weights(case, large):
        raise Unsuitable("Recovering the noise of many units may take a search of all its draws.")
    if case.spec.self_referential:  # An error here is the target's, and so is a NaN.
        found = evaluate(large)
        if any(np.isnan(output[found.real(i)]).any() for i, output in enumerate(found.outputs)):
            raise Violation("The output is NaN.")
    expected = evaluate_derived(large)
    if max(map(largest, expected.outputs)) > np.sqrt(FLOAT32.largest):
        raise Unsuitable("The outputs are too large for float32.")
    return expected


def _compare_compiled(trial: Trial, case: Case, axis: Axis, size: int) -> None:
    # A loop that is unrolled for each length, which `shapes` refuses, would compile for minutes.
    if {"execution", "shapes"} & trial.spec.declared.exceptions.keys():
        return
    large, expected = _prepared(trial, case, axis, size)
    for words, mode in trial.framework.compiled.items():
        with trial.circumstance(words):
            try:
                _compare(trial, large, expected, size_of(large, axis), mode)
            except trial.framework.cannot_compile:
                if compiles(trial, mode(trial.subject(case).build()), case, FLOAT32):
                    raise


def _policy(size: int) -> Policy:
    """A plain float32 sum, or the angle of a position, loses up to a rounding for each step."""
    return dataclasses.replace(
        FLOAT32,
        value_roundings=FLOAT32.value_roundings + 2 * size,
        gradient_roundings=FLOAT32.gradient_roundings + size,
    )


def _compare(
    trial: Trial, case: Case, expected: Expected, size: int, mode: Mode | None = None
) -> None:
    policy = _policy(size)
    subject = trial.loaded(case, policy)
    run = mode(subject) if mode else subject.run
    noise = recover_noise(subject, run, expected.outputs)
    cotangents = None
    if case.spec.differentiable:
        cotangents = slopes.random_cotangents(case, expected, policy)
    subject.restore_state()
    observed = run(case.inputs, cotangents)
    if noise is not None:
        expected = evaluate(case, noise)
    agreement.compare_form(trial, case, policy, observed, expected)
    if case.spec.declared.random:
        _compare_samples(trial, subject, run, observed)
        return
    agreement.compare_outputs(trial, case, policy, noise, observed.outputs, expected)
    agreement.compare_state(trial, case, policy, noise, observed, expected)
    if cotangents and not slopes.gradients_agree(case, policy, noise, observed, cotangents):
        # Among this many values, a longer step always crosses a kink.
        is_fine = case.spec.reference_roundoff < FLOAT32.roundoff or trial.has_a_plain_version
        steps = (_STEP,) if is_fine else ()
        slopes.compare_gradients(trial, case, policy, noise, observed, cotangents, steps=steps)
    if noise and summaries.has_a_long_axis(noise):
        _compare_noise(trial, subject, run, noise, expected)


def _compare_noise(
    trial: Trial, subject: Subject, run: Run, first: Noise, expected: Expected
) -> None:
    """The values fit whatever noise was recovered, even none, so the noise must be judged too."""
    unused, numbers = [first], itertools.count()

    def ours() -> Values:
        if unused:
            return dict(unused.pop() or {})
        subject.remember_state()
        return dict(recover_noise(subject, run, expected.outputs) or {})

    def theirs() -> Values:
        return dict(some_noise(subject.case, f"draw {next(numbers)}") or {})

    problem = summaries.unlike(ours, theirs)
    trial.require(not problem, f"The noise is not the declared one: {problem}.")


def _compare_samples(trial: Trial, subject: Subject, run: Run, observed: Observed) -> None:
    case, seeds = subject.case, itertools.count(subject.case.seed)

    def named(outputs: list[Array]) -> Values:
        return {f"output {index}": output for index, output in enumerate(outputs)}

    if not summaries.has_a_long_axis(named(observed.outputs)):
        if not trial.thorough:
            raise Unsuitable("A few samples of a wide row take many calls: use the full profile.")
        agreement.compare_samples(trial, subject, run, agreement.FEW_DRAWS)
        return
    problem = summaries.unlike(
        lambda: named(run(case.inputs, None).outputs),
        lambda: named(evaluate(case, seed=next(seeds)).outputs),
    )
    trial.note_compared("values")
    trial.require(not problem, f"The samples are not the declared ones: {problem}.")
