"""What most checks come down to: one run of the implementation agrees with the reference."""

import textwrap
from collections.abc import Callable, Sequence

import numpy as np

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case
from layers_conform.cases.distributions import widest_gap
from layers_conform.cases.precision import FLOAT32, Policy, largest, magnitude, sensitivity
from layers_conform.cases.reference import Expected, Noise, evaluate, evaluate_checked
from layers_conform.checks.repetition import same_run
from layers_conform.running.instance import Instance, Mode, Observed, Run
from layers_conform.running.modes import eager
from layers_conform.running.noise import recover_noise
from layers_conform.trial import Trial
from layers_specs import Array

FEW_DRAWS = 100
# The larger steps are for a reference that is noisy, as a target with no spec may be.
_STEPS = (1e-6, 1e-3, 3e-2)
_DIRECTIONS = 2


def agree(
    trial: Trial,
    case: Case,
    *,
    mode: Mode = eager,
    policy: Policy = FLOAT32,
    gradients: bool = False,
) -> None:
    """Sets the target up for `case`, runs it and compares it with the reference."""
    trial.case = case = policy.rounded(case)
    expected = evaluate_checked(case)
    instance = Instance(trial.target, case, policy).build().load()
    run_and_compare(trial, instance, mode(instance), expected, gradients=gradients)


def run_and_compare(
    trial: Trial, instance: Instance, run: Run, expected: Expected, *, gradients: bool = False
) -> Observed:
    """Compares one run from the instance's remembered state, in whatever noise it draws."""
    case, policy = instance.case, instance.policy
    noise = recover_noise(instance, run, expected.outputs)
    cotangents = None
    if gradients and case.spec.differentiable:
        cotangents = random_cotangents(case, expected, policy)
    instance.restore_state()
    observed = run(case.inputs, cotangents)
    if noise is not None:
        _require_repeatable(trial, instance, run, observed, cotangents)
        expected = evaluate(case, noise)
    compare_form(trial, case, policy, observed, expected)
    if case.spec.declared.random:
        compare_samples(trial, instance, run, FEW_DRAWS)
    else:
        compare_outputs(trial, case, policy, noise, observed.outputs, expected)
        compare_state(trial, case, policy, noise, observed, expected)
    if cotangents is not None:
        compare_gradients(trial, case, policy, noise, observed, cotangents)
    return observed


def _require_repeatable(
    trial: Trial, instance: Instance, run: Run, first: Observed, cotangents: list[Array] | None
) -> None:
    instance.restore_state()
    again = run(instance.case.inputs, cotangents)
    trial.require(
        same_run(first, again, instance.policy),
        "The noise does not repeat from the same state. Draw it from a "
        "`keras.random.SeedGenerator` that is an attribute of the layer.",
    )


def random_cotangents(case: Case, expected: Expected, policy: Policy) -> list[Array]:
    """Random weights for the outputs, exact in the policy's dtype and 0 where unspecified."""
    draws = [
        case.rng(f"cotangent {i}").normal(size=o.shape) for i, o in enumerate(expected.outputs)
    ]
    return [
        np.asarray(np.asarray(draw).astype(policy.numpy_dtype).astype(float) * expected.real(index))
        for index, draw in enumerate(draws)
    ]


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
            wide = spec.declared.wide_output or spec.kind in ("loss", "metric")
            dtype = policy.wide_dtype if wide else policy.compute_dtype
            fits = output.dtype.name == dtype
        else:
            dtype = pattern.dtype
            fits = output.dtype.kind in {"Int": "iu", "Bool": "b", "Num": "iufV"}[dtype]
        trial.require(fits, f"The output is {output.dtype.name}, not {dtype}.")
    if case.mask is not None and spec.kind == "layer" and not spec.self_referential:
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
    trial.close(
        what,
        actual,
        wanted,
        0.0 if exact else policy.value_roundings * policy.roundoff * scale + policy.smallest_step,
        conditioning=lambda: 2 * sensitivity(case, policy.roundoff, quantity),
        where=real,
    )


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
) -> None:
    """Compares each gradient's projection on random directions with the reference's slope.

    With `if_smooth`, one kink ends it: among many, those along a direction can cancel.
    """
    slopes = []
    for key in case.keys("float", "weight"):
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
    scale = max([abs(wanted.value) for *_, wanted in slopes] + [*map(largest, cotangents)])
    # Finite differences resolve no more than this, even in float64.
    relative = max(policy.gradient_roundings * policy.roundoff, 3e-9)
    for key, way, step, actual, wanted in slopes:

        def slope(nearby: Case, key: str = key, way: Array = way, step: float = step) -> float:
            return derivatives.slope(nearby, noise, cotangents, key, way, step).value

        if way.size:
            trial.note_compared("gradients")
        trial.close(
            f"The gradient for {key}, along a random direction,",
            actual,
            wanted.value,
            relative * scale + 4 * wanted.uncertainty + policy.spacing_at_zero * abs(way).sum(),
            conditioning=lambda slope=slope: 2 * sensitivity(case, policy.roundoff, slope),  # type: ignore[misc]
        )


def compare_samples(trial: Trial, instance: Instance, run: Run, draws: int) -> None:
    """Compares a random function with its reference in distribution."""
    case, roundoff = instance.case, instance.policy.roundoff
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
