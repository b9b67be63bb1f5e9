"""Checks a large batch, where a tuned implementation takes a path that small cases never reach.

The batch repeats a small case's examples in random order, so the reference need not run on it.
"""

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import size_of
from layers_conform.cases.growing import derived
from layers_conform.cases.precision import FLOAT32, FLOAT64, Policy, largest
from layers_conform.cases.reference import Expected, evaluate, evaluate_checked, evaluate_derived
from layers_conform.comparing.agreement import run_and_compare
from layers_conform.comparing.refusals import compiles, unless_declined
from layers_conform.comparing.slopes import compare_gradients, random_cotangents
from layers_conform.errors import Unsuitable
from layers_conform.seam.subject import Observed
from layers_conform.trial import Trial
from layers_specs import Array

_ELEMENTS = 1_200_000
_ELEMENTS_FOR_A_CONVOLUTION = 4_500_000  # Compilers, and so our layers, change routes this late.
_MOST_EXAMPLES = 400_000
_DEPTH = 768
# The small case has been held to its conditioning. This allows for another order of operations.
_RELATIVE_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE_OF_SUMS = 1e-2


def check(trial: Trial) -> None:
    def plain(case: Case) -> bool:
        return not (case.spec.has_noise and case.training) and len(case.first_axes) > 1

    trial.for_cases(2, lambda case: _large_batch(trial, case, FLOAT32), where=plain)
    trial.for_cases(1, lambda case: _deep_batch(trial, case), where=plain)
    if trial.is_library and "kernel_size" in trial.spec.parameters:
        trial.for_cases(
            1,
            lambda case: _large_batch(trial, case, FLOAT32, elements=_ELEMENTS_FOR_A_CONVOLUTION),
            where=lambda case: plain(case) and _is_mostly_its_input(case),
        )
    if (
        trial.is_keras
        and trial.spec.reference_roundoff < FLOAT32.roundoff
        and not trial.has_a_plain_version
    ):
        with trial.circumstance("in float64"):
            trial.for_cases(
                1, lambda case: _large_batch(trial, case, FLOAT64, eager_only=True), where=plain
            )


def _is_mostly_its_input(case: Case) -> bool:
    """Whether repeating it makes a large sequence or image, within `_MOST_EXAMPLES`."""
    x, y = next(iter(case.inputs.values())), evaluate(case).outputs[0]
    is_wide = x[0].size * _MOST_EXAMPLES >= _ELEMENTS_FOR_A_CONVOLUTION
    return bool(x.ndim <= 4 and x.size >= y.size and is_wide)


def _deep_batch(trial: Trial, case: Case) -> None:
    """A batch with as many features as models have, if it keeps its shape and has few weights."""
    depth = case.first_axes[-1]
    keeps_shape = evaluate_checked(case).outputs[0].shape == case.input_shape
    if depth is None or not keeps_shape or not (size := size_of(case, depth)):
        raise Unsuitable
    deep = derived(case, {depth: _DEPTH // size * size}, f"with about {_DEPTH} features")
    if sum(weight.size for weight in deep.weights.values()) > 4 * _DEPTH:
        raise Unsuitable
    evaluate_derived(deep)
    trial.case = deep = FLOAT32.rounded(deep)
    _large_batch(trial, deep, FLOAT32, eager_only=True)


def _batched_keys(case: Case) -> list[str]:
    return [key for key in case.inputs if case.slots[key].axes[:1] == case.first_axes[:1]]


def _repeated(case: Case, picks: Array) -> Case:
    values = {key: case.values[key][picks] for key in _batched_keys(case)}
    return case.with_values(values, f"its examples repeated to a batch of {len(picks)}")


def _require_independent_examples(case: Case, expected: Expected, size: int) -> None:
    picks = np.array([*range(size), 0, 0])
    try:
        outputs = evaluate(_repeated(case, picks)).outputs
    except ValueError as error:
        raise Unsuitable(f"The reference refuses another batch size: {error}") from None
    for output, small in zip(outputs, expected.outputs, strict=True):
        if small.shape[:1] != (size,) or output.shape != small[picks].shape:
            raise Unsuitable
        if not np.allclose(output, small[picks], rtol=1e-9, atol=1e-12):
            raise Unsuitable("The reference mixes the examples of a batch.")


def _faint(case: Case) -> Case:
    free = (
        k for k in case.keys("float") if case.slots[k].argument not in case.spec.declared.bounded
    )
    return case.with_values({key: case.values[key] / 128 for key in free})


def _large_batch(
    trial: Trial, case: Case, policy: Policy, *, eager_only: bool = False, elements: int = _ELEMENTS
) -> None:
    batch, expected = case.first_axes[0], evaluate_checked(case)
    if batch is None or (size := len(case.values[_batched_keys(case)[0]])) < 2:
        raise Unsuitable
    _require_independent_examples(case, expected, size)
    if case.spec.is_stand_in:  # A saturated softmax hides that steps mix, at a quadratic cost.
        faint = _faint(case)
        _require_independent_examples(faint, evaluate_derived(faint), size)
    widest = max(value.size for value in (*case.inputs.values(), *expected.outputs))
    picks = case.rng("picks").integers(0, size, min(elements * size // widest, _MOST_EXAMPLES) | 1)
    subject = trial.loaded(case, policy)
    run = subject.run
    small = run_and_compare(trial, subject, run, expected, gradients=True)
    gradients, cotangents = {}, None
    if case.spec.differentiable:
        each = random_cotangents(case, expected, policy)
        cotangents = [cotangent[picks] for cotangent in each]
        shares = np.bincount(picks, minlength=size) / len(picks)
        pooled = [np.einsum("b...,b->b...", cotangent, shares) for cotangent in each]
        subject.restore_state()
        mean = run(case.inputs, pooled)
        compare_gradients(trial, case, policy, None, mean, pooled)
        gradients = {key: value * len(picks) for key, value in mean.gradients.items()}
        gradients |= {k: v[picks] for k, v in small.gradients.items() if k in _batched_keys(case)}
    wanted = Observed([output[picks] for output in small.outputs], [], {}, gradients)
    framework, runs = trial.framework, {"": run}
    if not eager_only:
        runs |= {words: mode(subject) for words, mode in framework.compiled.items()}
        runs |= framework.on_any_batch(subject, batch)
    trial.case = large = _repeated(case, picks)
    for words, run in runs.items():
        subject.restore_state()
        with trial.circumstance(words), unless_declined(trial, "a large batch"):
            try:
                found = run(large.inputs, cotangents)
            except framework.cannot_compile:
                if words in framework.drops_assertions and not compiles(trial, run, case, policy):
                    continue  # No matter of size: `execution` reports it.
                raise
            _compare(trial, case, found, wanted, expected, picks)


def _compare(
    trial: Trial, case: Case, found: Observed, wanted: Observed, expected: Expected, picks: Array
) -> None:
    for index, output in enumerate(wanted.outputs):
        tolerance, real = _RELATIVE_TOLERANCE * largest(output), expected.real(index)[picks]
        trial.close("The output", found.outputs[index], output.astype(float), tolerance, where=real)
    for key, gradient in wanted.gradients.items():
        if key in _batched_keys(case):
            tolerance = _RELATIVE_TOLERANCE * max(largest(gradient), 1.0)
        else:
            tolerance = _RELATIVE_TOLERANCE_OF_SUMS * max(largest(gradient), 0.1 * len(picks))
        what = f"The gradient for {key}"
        trial.close(what, found.gradients[key], gradient.astype(float), tolerance)
