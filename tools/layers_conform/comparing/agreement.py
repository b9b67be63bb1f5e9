"""What most checks come down to: one run of the implementation agrees with the reference."""

import dataclasses
import textwrap
from collections.abc import Callable

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.distributions import widest_gap
from layers_conform.cases.precision import (
    ALL_FLOAT64,
    FLOAT32,
    Policy,
    largest,
    magnitude,
    sensitivity,
    unbroadcast,
)
from layers_conform.cases.reference import (
    Expected,
    Noise,
    evaluate,
    evaluate_checked,
    evaluate_derived,
)
from layers_conform.cases.variation import NOISE, on_other_values
from layers_conform.comparing.noise import recover_noise
from layers_conform.comparing.repetition import same_run
from layers_conform.comparing.slopes import compare_gradients, random_cotangents
from layers_conform.errors import Unsuitable, Violation
from layers_conform.seam.subject import Mode, Observed, Run, Subject
from layers_conform.trial import Trial
from layers_specs import Array

FEW_DRAWS = 100


def agree(
    trial: Trial,
    case: Case,
    *,
    mode: Mode | None = None,
    policy: Policy = FLOAT32,
    gradients: bool = False,
) -> None:
    """Sets the target up for `case`, runs it and compares it with the reference."""
    trial.case = case = policy.rounded(case)
    expected = evaluate_checked(case)
    subject = trial.loaded(case, policy)
    run = mode(subject) if mode else subject.run
    run_and_compare(trial, subject, run, expected, gradients=gradients)


def agree_if_defined(
    trial: Trial,
    case: Case,
    policy: Policy,
    reused: tuple[Subject, Run] | None = None,
    *,
    slopes: bool = False,
    mode: Mode | None = None,
) -> None:
    """Compares values, and requires finite gradients, where the dtype can hold the result.

    `reused` is set up for a case that differs only in its inputs' values. With `slopes`, the
    gradients must be right too, if the reference is smooth there.
    """
    trial.case = case = policy.rounded(case)
    is_empty = not trial.is_keras and not all(value.size for value in case.inputs.values())
    if case.spec.self_referential and not is_empty:  # An overflow may be right, but NaN is not.
        has_nan = any(np.isnan(output).any() for output in evaluate(case).outputs)
        trial.require(not has_nan, "The output is NaN.")
    expected = evaluate_derived(case)
    results = [*expected.outputs, *expected.state.values()]
    if max(map(largest, results)) > np.sqrt(policy.largest) * 16:
        raise Unsuitable
    if reused:
        subject, run = reused
        subject.case = case
        subject.restore_state()
    else:
        subject = trial.loaded(case, policy)
        run = mode(subject) if mode else subject.run
    run_and_compare(trial, subject, run, expected)
    if case.spec.differentiable and policy is FLOAT32:
        cotangents = random_cotangents(case, expected, policy)
        subject.restore_state()
        observed = run(case.inputs, cotangents)
        for key, gradient in observed.gradients.items():
            trial.require(np.isfinite(gradient).all(), f"The gradient for {key} is not finite.")
        if slopes and not (case.spec.has_noise and case.training):
            _compare_hard_slopes(trial, case, observed, cotangents)


def _compare_hard_slopes(
    trial: Trial, case: Case, observed: Observed, cotangents: list[Array]
) -> None:
    """This looks for a wrong branch. A saturated softmax's gradient is rounding in any kernel."""
    try:
        compare_gradients(trial, case, FLOAT32, None, observed, cotangents, if_smooth=True)
    except Violation as violation:
        if trial.is_keras and not (case.spec.is_stand_in and "large scale" in case.note):
            raise
        try:
            wide = trial.framework.subject(trial.framework, trial.target, case, ALL_FLOAT64)
            exact = wide.build().load().run(case.inputs, cotangents)
            compare_gradients(trial, case, FLOAT32, None, exact, cotangents, if_smooth=True)
        except Exception:  # It is as wrong in float64, or cannot show that it is not.
            raise violation from None


def run_and_compare(
    trial: Trial, subject: Subject, run: Run, expected: Expected, *, gradients: bool = False
) -> Observed:
    """Compares one run from the instance's remembered state, in whatever noise it draws."""
    case, policy = subject.case, subject.policy
    noise = recover_noise(subject, run, expected.outputs)
    cotangents = None
    if gradients and case.spec.differentiable:
        cotangents = random_cotangents(case, expected, policy)
    subject.restore_state()
    observed = run(case.inputs, cotangents)
    if noise is not None:
        _require_repeatable(trial, subject, run, observed, cotangents)
        expected = evaluate(case, noise)
    compare_form(trial, case, policy, observed, expected)
    if case.spec.declared.random:
        compare_samples(trial, subject, run, FEW_DRAWS)
    else:
        compare_outputs(trial, case, policy, noise, observed.outputs, expected)
        compare_state(trial, case, policy, noise, observed, expected)
    if cotangents is not None:
        compare_gradients(trial, case, policy, noise, observed, cotangents)
    return observed


def _require_repeatable(
    trial: Trial, subject: Subject, run: Run, first: Observed, cotangents: list[Array] | None
) -> None:
    subject.restore_state()
    again = run(subject.case.inputs, cotangents)
    trial.require(
        same_run(first, again, subject.policy),
        f"The noise does not repeat from the same state. Draw it from {subject.noise_source}.",
    )


def compare_form(
    trial: Trial, case: Case, policy: Policy, observed: Observed, expected: Expected
) -> None:
    """Compares everything about the outputs but their values."""
    spec, outputs = case.spec, observed.outputs
    clause, trial.clause = (
        trial.clause,
        spec.doc.returns.clause if spec.doc.returns else trial.clause,
    )
    shapes, wanted = ([list(o.shape) for o in side] for side in (outputs, expected.outputs))
    trial.require(shapes == wanted, f"The outputs have shapes {shapes}, not {wanted}.")
    for output, pattern in zip(
        outputs, spec.returns.elements * len(outputs) if spec.returns else (), strict=False
    ):
        if pattern.dtype == "Float":
            is_score = spec.kind in ("loss", "metric")
            wide = spec.declared.wide_output or (is_score and trial.is_keras)
            dtype = policy.wide_dtype if wide else policy.compute_dtype
            # The library's promise of wide outputs does not bind those who never made it.
            either = spec.may_widen or (is_score and not wide) or (wide and trial.is_borrowed)
            others = (policy.compute_dtype, "float32") if either else ()
            fits = output.dtype.name in (dtype, *others)
        else:
            dtype = pattern.dtype
            fits = output.dtype.kind in {"Int": "iu", "Bool": "b", "Num": "iufV"}[dtype]
        trial.require(fits, f"The output is {output.dtype.name}, not {dtype}.")
    passes_masks_on = trial.is_keras and spec.kind == "layer" and not spec.self_referential
    if case.mask is not None and passes_masks_on:
        trial.clause = spec.doc.call_arguments["mask"].clause
        for index, masks in enumerate(zip(observed.masks, expected.masks, strict=False)):
            found, due = (None if mask is None else mask.tolist() for mask in masks)
            shown = (
                [textwrap.shorten(str(each), 200) for each in (found, due)] if found != due else ()
            )
            trial.require(found == due, f"The mask of output {index} is {', not '.join(shown)}.")
    require_ensured(trial, case, outputs)
    trial.clause = clause


def require_ensured(trial: Trial, case: Case, outputs: list[Array]) -> None:
    clause, returns = trial.clause, case.spec.returns
    for quotation, holds in case.spec.declared.ensures.items():
        trial.clause = case.spec.doc.quoted(quotation)
        given = outputs if returns and returns.is_list else outputs[0]
        trial.require(np.all(case.ask(holds, outputs=given)), "The outputs break this promise.")
    trial.clause = clause


def _close(
    trial: Trial,
    what: str,
    case: Case,
    policy: Policy,
    actual: Array,
    wanted: Array,
    quantity: Callable[[Case], Array],
    real: Array | bool = True,
) -> None:
    exact = wanted.dtype.kind != "f" or actual.dtype.kind in "iub"
    scale = magnitude(case, np.where(real, wanted, 0))
    if policy.compute_dtype == policy.wide_dtype:
        scale *= case.ask(case.spec.declared.rounding_gain)
    relative = policy.value_roundings * policy.roundoff

    def conditioning() -> float:
        moves = trial.conditioning(case if trial.is_keras else unbroadcast(case), policy, quantity)
        return moves if exact else max(moves, _lost_by_the_plain_version(case, policy, quantity))

    def within(tolerance: float) -> None:
        trial.close(
            what,
            actual,
            wanted,
            tolerance,
            conditioning=conditioning,
            where=real,
        )

    within(0.0 if exact else relative * scale + policy.smallest_step)
    if exact:
        return
    # That allows for terms that cancel, so zeros or a constant would pass for a small result.
    own_rounding = relative * largest(np.where(real, wanted, 0)) + policy.smallest_step
    if largest(np.where(real, actual.astype(float) - wanted, 0)) > own_rounding:
        spread = max(
            (largest(x - np.where(real, wanted, 0)) for x in on_other_values(case, quantity)),
            default=0.0,
        )
        if spread > NOISE * case.spec.reference_roundoff * scale:
            with trial.circumstance("against how much it varies with the inputs"):
                within(spread / 4 + own_rounding)


def _lost_by_the_plain_version(
    case: Case, policy: Policy, quantity: Callable[[Case], Array]
) -> float:
    """A few times the error of `--reference` itself in float32, while that is small.

    A later step may magnify the rounding of an earlier one, which no change of the inputs shows.
    """
    if policy is not FLOAT32 or case.spec.in_float32 is None:
        return 0.0
    exact = quantity(case)
    try:
        lost = largest(quantity(dataclasses.replace(case, spec=case.spec.in_float32)) - exact)
    except Unsuitable:
        return 0.0
    return 4 * lost if lost < 1e-4 * largest(exact) else 0.0


def compare_outputs(
    trial: Trial, case: Case, policy: Policy, noise: Noise, outputs: list[Array], expected: Expected
) -> None:
    for index, (actual, wanted) in enumerate(zip(outputs, expected.outputs, strict=True)):
        what = f"Output {index}" if len(outputs) > 1 else "The output"
        if wanted.dtype.kind not in "biuf":
            trial.require(np.array_equal(actual, wanted), f"{what} is {actual}, not {wanted}.")
            trial.note_compared("values")
            continue
        real = expected.real(index)

        def output(nearby: Case, index: int = index, real: Array = real) -> Array:
            return np.where(real, evaluate(nearby, noise).outputs[index], 0)

        _close(trial, what, case, policy, actual, wanted, output, real)


def compare_state(
    trial: Trial, case: Case, policy: Policy, noise: Noise, observed: Observed, expected: Expected
) -> None:
    for key, wanted in expected.state.items():

        def state(nearby: Case, key: str = key) -> Array:
            return evaluate(nearby, noise).state[key]

        _close(trial, f"After the call, {key}", case, policy, observed.state[key], wanted, state)


def compare_samples(trial: Trial, subject: Subject, run: Run, draws: int) -> None:
    """Compares a random function with its reference in distribution."""
    case, roundoff = subject.case, subject.policy.roundoff
    ours = [run(case.inputs, None).outputs for _ in range(draws)]
    for outputs in ours:
        require_ensured(trial, case, outputs)
    theirs = [evaluate(case, seed=case.seed + index).outputs for index in range(2 * draws)]
    actual, expected = (
        {
            f"output {i}": np.stack(column).astype(float)
            for i, column in enumerate(zip(*side, strict=True))
        }
        for side in (ours, theirs)
    )
    trial.require(all(np.isfinite(a).all() for a in actual.values()), "A sample is not finite.")
    slack = 16 * FLOAT32.roundoff * max(map(largest, expected.values()))
    gap = widest_gap(actual, expected, slack)
    if gap.size > gap.bound:  # A sharp distribution can move to the next level on one rounding.
        moves = sensitivity(case, min(roundoff, FLOAT32.roundoff), lambda c: evaluate(c).outputs[0])
        gap = widest_gap(actual, expected, slack + moves)
    trial.within(f"Over {draws} draws, {gap.what} is not the declared one.", gap.size, gap.bound)
