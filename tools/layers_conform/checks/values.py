"""Checks of values: on ordinary inputs, on hard ones, in each precision and in each mode."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from layers_conform.cases import precision as policies
from layers_conform.cases.case import Case
from layers_conform.cases.distributions import gap_from_uniform
from layers_conform.cases.drawing import resized
from layers_conform.cases.precision import FLOAT32, Policy, largest
from layers_conform.cases.reference import evaluate, evaluate_checked, evaluate_derived
from layers_conform.checks.agreement import (
    agree,
    compare_gradients,
    compare_outputs,
    random_cotangents,
    run_and_compare,
)
from layers_conform.errors import Unsuitable, Violation
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Run, to_numpy
from layers_conform.trial import Trial
from layers_specs import Array, Hard, Weight

_INITIALIZATIONS = 8
_HARD_VALUES: dict[str, Callable[[Array], Array]] = {
    "a large mean": lambda x: x + 1e3,
    "a small scale": lambda x: x * 1e-3,
    "a tiny scale": lambda x: x * 1e-12,
    "a large scale": lambda x: x * 300,
    "a huge scale": lambda x: x * 1e12,
    "constant rows": lambda x: np.broadcast_to(x[..., :1], x.shape) if x.ndim else x,
    "zeros": np.zeros_like,
}
# Where formulas that are written for stability change branch.
_WITH_SLOPES = ("with zeros", "with a large scale")


def _count(trial: Trial, deterministic: int) -> int:
    """A random function is run hundreds of times for each case, so it gets fewer."""
    return max(1, deterministic // 5) if trial.spec.declared.random else deterministic


def reference(trial: Trial) -> None:
    trial.for_cases(_count(trial, 40 if trial.thorough else 20), lambda case: agree(trial, case))
    if trial.spec.kind == "metric":
        trial.for_cases(5, lambda case: _accumulates(trial, case))


def _accumulates(trial: Trial, case: Case) -> None:
    axis = case.first_axes[:1]
    batched = [key for key, slot in case.slots.items() if slot.axes[:1] == axis]
    if not axis or axis == (None,) or len(case.values[batched[0]]) < 2:
        raise Unsuitable
    instance = Instance(trial.target, case)
    instance.score(instance.tensors())
    instance.object.reset_state()
    for part in (slice(1), slice(1, None)):
        batch = {k: v[part] if k in batched else v for k, v in case.inputs.items()}
        result = to_numpy(instance.score(instance.tensors(batch)))
    with trial.circumstance("after a reset and two batches"):
        compare_outputs(trial, case, FLOAT32, None, [result], evaluate_checked(case))


def weights(trial: Trial) -> None:
    ranks: dict[str, list[Array]] = {}

    def body(case: Case) -> None:
        instance = Instance(trial.target, case).build()
        declared = trial.spec.definition(**case.options).weights(case.input_shape)
        variables = {case.slots[key].argument: v for key, v in instance.variables.items()}
        trial.require(len(variables) == len(declared), "Two weights share a name in the spec.")
        for weight in declared:
            _compare_weight(trial, weight, variables)
            if hasattr(_initializer(weight), "seed") and math.prod(weight.shape):
                what = f"{weight.name.rpartition('/')[2]} ({weight.initializer})"
                ranks.setdefault(what, []).append(_ranks(weight, variables[weight.name].numpy()))
        random = [
            w.name for w in declared if hasattr(_initializer(w), "seed") and math.prod(w.shape)
        ]
        for pair in itertools.combinations(random, 2):
            repeats = _same_draws(*(variables[name].numpy().ravel() for name in pair))
            trial.require(not repeats, f"{list(pair)} start with equal values, up to their scale.")

    trial.for_cases(16 if trial.thorough else 8, body)
    for what, each in ranks.items():  # One weight is too small a sample, so cases are pooled.
        gap = gap_from_uniform(np.concatenate(each))
        trial.within(f"The initial {what} has another distribution.", gap.size, gap.bound)


def _same_draws(first: Array, second: Array) -> bool:
    """One seed gives weights of any shape and scale the same leading draws."""
    count = min(first.size, second.size)
    if count < 4:
        return np.array_equal(first, second)
    first, second = (x[:count] / largest(x[:count]) for x in (first, second))
    return np.allclose(first, second, rtol=0, atol=1e-5)


def _ranks(weight: Weight, values: Array) -> Array:
    """Where each of `values` falls, from 0 to 1, among draws of the declared initializer."""
    values = values.ravel()
    draws = [to_numpy(_initializer(weight)(weight.shape)) for _ in range(_INITIALIZATIONS)]
    known = np.sort(np.ravel(draws))
    jitter = np.random.default_rng(0).random(values.size)
    return np.asarray((np.searchsorted(known, values) + jitter) / (known.size + 1))


def _initializer(weight: Weight) -> Any:
    declared = weight.initializer
    if callable(declared):
        return None
    named = isinstance(declared, str)
    return keras.initializers.get(declared) if named else keras.initializers.Constant(declared)


def _compare_weight(trial: Trial, weight: Weight, variables: dict[str, keras.Variable]) -> None:
    name, variable = weight.name, variables[weight.name]
    value = variable.numpy()
    if trial.own:
        trial.require(
            variable.name == name.rpartition("/")[2], f"The weight {name} is named {variable.name}."
        )
    trial.require(
        variable.trainable == weight.trainable, f"{name} has trainable={variable.trainable}."
    )
    for role, module in (("regularizer", keras.regularizers), ("constraint", keras.constraints)):
        found, due = (module.serialize(module.get(getattr(w, role))) for w in (variable, weight))
        trial.require(found == due, f"The {role} of {name} is {found}, not {due}.")
    initializer = _initializer(weight)
    if hasattr(initializer, "seed"):
        trial.require(value.size < 2 or value.std() > 0, f"The initial {name} is not random.")
    else:
        if callable(weight.initializer):
            wanted = weight.initializer({k: v.numpy().astype(float) for k, v in variables.items()})
        else:
            wanted = to_numpy(initializer(weight.shape))
        trial.close(f"The initial {name}", value, wanted, 1e-6 * largest(wanted))


def hard_inputs(trial: Trial) -> None:
    def body(case: Case) -> None:
        evaluate_checked(case)  # What is undefined even here must fail, not be passed over.
        for harder in (*_harder_values(case), *_harder_shapes(case)):
            slopes = harder.note.startswith(_WITH_SLOPES)
            with contextlib.suppress(Unsuitable):
                _agree_if_defined(trial, harder, FLOAT32, slopes=slopes)

    trial.for_cases(_count(trial, 4), body)
    for quotation, hard in trial.spec.declared.hard.items():
        trial.clause = trial.spec.doc.quoted(quotation)
        trial.for_cases(
            _count(trial, 6),
            lambda case, hard=hard: _keeps_promise(trial, case, hard),  # type: ignore[misc]
            rules={**hard.cases, **trial.target.cases},
        )


def _harder_values(case: Case) -> Iterator[Case]:
    """Alters each float argument in turn."""
    for argument in case.spec.tensors:
        keys = [key for key in case.keys("float") if case.slots[key].argument == argument]
        if keys and argument not in case.spec.declared.bounded:
            for note, harden in _HARD_VALUES.items():
                values = {key: np.array(harden(case.values[key])) for key in keys}
                yield case.with_values(values, f"with {note} in {argument}")


def _harder_shapes(case: Case) -> Iterator[Case]:
    axes = {axis for key in case.inputs for axis in case.slots[key].axes if axis}
    free = {axis: 1 for axis in axes if axis[0] not in case.rules}
    batch = {axis: 0 for axis in case.first_axes[:1] if axis and len(case.first_axes) > 1}
    for note, sizes in (("with axes of size 1", free), ("with an empty batch", batch)):
        # A spec's rules may not allow for these sizes.
        with contextlib.suppress(Unsuitable, ValueError, IndexError):
            if sizes:
                yield resized(case, sizes, note)


def _agree_if_defined(
    trial: Trial,
    case: Case,
    policy: Policy,
    reused: tuple[Instance, Run] | None = None,
    *,
    slopes: bool = False,
) -> None:
    """Compares values, and requires finite gradients, where the dtype can hold the result.

    `reused` is set up for a case that differs only in its inputs' values. With `slopes`, the
    gradients must be right too, if the reference is smooth there.
    """
    trial.case = case = policy.rounded(case)
    if case.spec.self_referential:  # An overflow to infinity may be right, but NaN is not.
        has_nan = any(np.isnan(output).any() for output in evaluate(case).outputs)
        trial.require(not has_nan, "The output is NaN.")
    expected = evaluate_derived(case)
    results = [*expected.outputs, *expected.state.values()]
    if max(map(largest, results)) > np.sqrt(policy.largest) * 16:
        raise Unsuitable
    if reused:
        instance, run = reused
        instance.case = case
        instance.restore_state()
    else:
        instance = Instance(trial.target, case, policy).build().load()
        run = modes.eager(instance)
    run_and_compare(trial, instance, run, expected)
    if case.spec.differentiable and policy is FLOAT32:
        cotangents = random_cotangents(case, expected, policy)
        instance.restore_state()
        observed = run(case.inputs, cotangents)
        for key, gradient in observed.gradients.items():
            trial.require(np.isfinite(gradient).all(), f"The gradient for {key} is not finite.")
        if slopes and not (case.spec.has_noise and case.training):
            compare_gradients(trial, case, policy, None, observed, cotangents, if_smooth=True)


def _keeps_promise(trial: Trial, case: Case, hard: Hard) -> None:
    expected = evaluate_checked(case)
    _agree_if_defined(trial, case, FLOAT32)
    if hard.atol or hard.rtol:
        instance = Instance(trial.target, case).build().load()
        for words, mode in {"": modes.eager, **modes.COMPILED}.items():
            instance.restore_state()
            with trial.circumstance(words):
                outputs = mode(instance)(case.inputs, None).outputs
                for index, wanted in enumerate(expected.outputs):
                    tolerance, real = hard.atol + hard.rtol * abs(wanted), expected.real(index)
                    trial.close("The output", outputs[index], wanted, tolerance, where=real)


def precision(trial: Trial) -> None:
    if trial.spec.reference_roundoff >= FLOAT32.roundoff:
        raise Violation("In float64 it fails, or loses digits as if it computed in float32.")
    for policy in (policies.FLOAT64, policies.MIXED_FLOAT16, policies.MIXED_BFLOAT16):

        def body(case: Case, policy: Policy = policy) -> None:
            evaluate_checked(case)
            trial.case = rounded = policy.rounded(case)
            expected = evaluate_derived(rounded)
            if max(map(largest, expected.outputs)) > policy.largest / 64:
                raise Unsuitable
            instance = Instance(trial.target, rounded, policy).build().load()
            for key, variable in instance.variables.items():
                dtype = variable.dtype
                trial.require(dtype == policy.wide_dtype, f"{key} is stored as {dtype}.")
            run_and_compare(trial, instance, modes.eager(instance), expected, gradients=True)
            for harder in _harder_values(case):
                if "a large scale" in harder.note:  # Its squares overflow float16.
                    with contextlib.suppress(Unsuitable):
                        _agree_if_defined(trial, harder, policy)

        with trial.circumstance(f"in {policy.name}"):
            trial.for_cases(_count(trial, 6), body)
    if trial.spec.kind in ("loss", "metric"):
        with trial.circumstance("in float64, given float32"):
            trial.for_cases(2, lambda case: _widens(trial, case))


def _widens(trial: Trial, case: Case) -> None:
    """A loss or a metric computes in its own `dtype`, as Keras's do."""
    trial.case = case = FLOAT32.rounded(case)
    narrow = Instance(trial.target, case).tensors()
    result = to_numpy(Instance(trial.target, case, policies.FLOAT64).score(narrow))
    compare_outputs(trial, case, policies.FLOAT64, None, [result], evaluate_derived(case))


def execution(trial: Trial) -> None:
    spec, count = trial.spec, 3 if trial.thorough else 1
    for words, mode in modes.COMPILED.items():
        with trial.circumstance(words):
            trial.for_cases(
                _count(trial, count),
                lambda case, mode=mode: agree(trial, case, mode=mode, gradients=True),  # type: ignore[misc]
            )
    if trial.thorough and (spec.differentiable or spec.kind == "metric"):
        is_score = spec.kind in ("loss", "metric")
        with trial.circumstance("in fit"):
            trial.for_cases(
                2 if spec.mask else 1,
                lambda case: agree(trial, case, mode=modes.fit, gradients=not is_score),
                where=_suits_fit,
            )
    if trial.thorough:
        with trial.circumstance("as traced for a GPU"):
            _device_routes(trial)


def _device_routes(trial: Trial) -> None:
    """Judges the code that a target keeps for accelerators, if it has any."""

    def branches(case: Case) -> bool:
        with contextlib.suppress(Unsuitable):
            expected, cotangents = evaluate_checked(case), None
            if case.spec.differentiable:
                cotangents = random_cotangents(case, expected, FLOAT32)
            instance = Instance(trial.target, case).build().load()
            return modes.depends_on_the_device(instance, cotangents)
        return False

    def body(case: Case) -> None:
        if not branches(case):
            raise Unsuitable
        trial.case = case = FLOAT32.rounded(case)
        instance = Instance(trial.target, case).build().load()
        run = modes.as_for_a_gpu(instance)
        run_and_compare(trial, instance, run, evaluate_checked(case), gradients=True)
        for harder in _harder_values(case):
            with contextlib.suppress(Unsuitable):
                _agree_if_defined(trial, harder, FLOAT32, (instance, run))

    if any(map(branches, trial.search(3).varied(3, lambda _: True))):
        trial.for_cases(4, body)


def _suits_fit(case: Case) -> bool:
    if case.spec.kind in ("function", "layer"):
        return case.training or case.spec.kind == "function"
    return case.values["y_pred"].ndim > 1 and evaluate_checked(case).outputs[0].ndim == 0
