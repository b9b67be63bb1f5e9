"""Checks of first and second derivatives."""

from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases import derivatives
from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32, largest, sensitivity
from layers_conform.cases.reference import declared_gradients, evaluate_checked
from layers_conform.checks.agreement import random_cotangents, run_and_compare
from layers_conform.checks.forward_refusals import unless_refused
from layers_conform.checks.frozen import frozen_gradients
from layers_conform.running import modes
from layers_conform.running.instance import (
    Instance,
    Tensors,
    gradients_of,
    to_numpy,
    weighted_sum,
)
from layers_conform.running.noise import recover_noise
from layers_conform.trial import Trial
from layers_specs import Array

_CASES_FROZEN_EARLY = 4
_STEP = 3e-5
_RELATIVE_TOLERANCE = 1e-3
_COTANGENT = "the incoming gradient"


def first_order(trial: Trial) -> None:
    def body(case: Case) -> None:
        trial.case = case = FLOAT32.rounded(case)
        expected = evaluate_checked(case)
        instance = Instance(trial.target, case).build().load()
        run_and_compare(trial, instance, modes.eager(instance), expected, gradients=True)
        frozen_gradients(trial, instance, from_the_start=trial.cases < _CASES_FROZEN_EARLY)

    trial.for_cases(16 if trial.thorough else 8, body)


def second_order(trial: Trial) -> None:
    trial.for_cases(6, lambda case: _second_order(trial, case, forward_mode=trial.cases == 0))
    with trial.circumstance("in a graph"):
        trial.for_cases(1, lambda case: _second_order(trial, case, whole=tf.function, nested=True))
    with trial.circumstance("with tapes outside a traced call"):
        trial.for_cases(1, lambda case: _second_order(trial, case, forward=tf.function))


def _as_it_is(function: Any) -> Any:
    return function


def _second_order(
    trial: Trial,
    case: Case,
    *,
    whole: Any = _as_it_is,
    forward: Any = _as_it_is,
    forward_mode: bool = False,
    nested: bool = False,
) -> None:
    """Differentiates `gradient . direction`, as a gradient penalty does.

    The incoming gradient is a source too: in a model, it depends on the weights. `whole`
    wraps all the differentiation, and `forward` only the call. `forward_mode` takes the outer
    derivative that way too, as a Hessian-vector product does, and `nested` takes both so.
    """
    expected = evaluate_checked(case)
    instance = Instance(trial.target, case).build().load()
    noise = recover_noise(instance, modes.eager(instance), expected.outputs)
    cotangents = random_cotangents(case, expected, FLOAT32)
    keys = case.keys("float", "weight")

    def direction(purpose: str) -> dict[str, Array]:
        shapes = {key: case.values[key].shape for key in keys}
        return {k: np.asarray(case.rng(f"{purpose} {k}").normal(size=s)) for k, s in shapes.items()}

    inner, outer = direction("inner"), direction("outer")
    shifts = random_cotangents(case.replace(seed=case.seed + 1), expected, FLOAT32)

    apply = forward(instance.apply)

    def sources_in(tensors: Tensors) -> Tensors:
        return {key: tensors[key] for key in case.keys("float")} | instance.trainable()

    def penalty_at(tensors: Tensors, shift: Any) -> Any:
        sources = sources_in(tensors)
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs, _ = apply(tensors, training=case.training)
            shifted = [
                c + shift * s for c, s in zip(map(tf.constant, cotangents), shifts, strict=True)
            ]
            total = weighted_sum(outputs, shifted)
        first = gradients_of(tape, total, sources)
        return weighted_sum([first[k] for k in keys], [tf.constant(inner[k]) for k in keys])

    def differentiate(tensors: Tensors) -> Tensors:
        sources = sources_in(tensors) | {_COTANGENT: tf.zeros((), tf.float64)}
        with tf.GradientTape() as tape:
            tape.watch(sources)
            penalty = penalty_at(tensors, sources[_COTANGENT])
        return gradients_of(tape, penalty, sources)

    def pushed_forward(key: str) -> Any:
        tensors = instance.tensors()
        sources = sources_in(tensors) | {_COTANGENT: tf.zeros((), tf.float64)}
        tangent = tf.constant(outer.get(key, 1.0), sources[key].dtype)
        instance.restore_state()
        with tf.autodiff.ForwardAccumulator(sources[key], tangent) as accumulator:
            penalty = penalty_at(tensors, sources[_COTANGENT])
        return accumulator.jvp(penalty, unconnected_gradients="zero")

    def pushed_twice(tensors: Tensors) -> list[Any]:
        """The outputs' second derivatives, along `inner` and the smooth part of `outer`."""
        sources = sources_in(tensors)

        def accumulator(ways: dict[str, Array]) -> Any:
            tangents = [tf.constant(way, sources[key].dtype) for key, way in ways.items()]
            return tf.autodiff.ForwardAccumulator([sources[key] for key in ways], tangents)

        with accumulator({key: outer[key] for key in keys if key in smooth}) as second:
            with accumulator(inner) as first:
                outputs, _ = apply(tensors, training=case.training)
            slopes = first.jvp(outputs, unconnected_gradients="zero")
        return list(second.jvp(slopes, unconnected_gradients="zero"))

    instance.restore_state()
    found = whole(differentiate)(instance.tensors())

    def curvature(around: Case, key: str) -> derivatives.Estimate:
        def penalty(distance: float, step: float) -> float:
            if key == _COTANGENT:
                at, weights = (
                    around,
                    [c + distance * s for c, s in zip(cotangents, shifts, strict=True)],
                )
            else:
                at, weights = derivatives.moved(around, {key: outer[key]}, distance), cotangents
            return derivatives.total_slope(at, noise, weights, inner, step)

        return derivatives.mixed_derivative(penalty, _STEP, case.spec.reference_roundoff)

    wanted = {key: curvature(case, key) for key in (*keys, _COTANGENT)}
    smooth = {k: e for k, e in wanted.items() if e.uncertainty <= 1e-2 * max(abs(e.value), 1.0)}
    scale = max([abs(estimate.value) for estimate in smooth.values()] + [*map(largest, cotangents)])

    def compare(sources: list[str], slope: Any) -> None:
        def total(around: Case) -> float:
            return sum(curvature(around, key).value for key in sources)

        trial.close(
            f"The second-order gradient for {' and '.join(sources)}, along a random direction,",
            slope,
            sum(smooth[key].value for key in sources),
            _RELATIVE_TOLERANCE * scale + 4 * sum(smooth[key].uncertainty for key in sources),
            conditioning=lambda: 2 * sensitivity(case, FLOAT32.roundoff, total),
        )

    for key in smooth:
        compare([key], np.sum(to_numpy(found[key]) * outer.get(key, 1.0)))
    for key in smooth if forward_mode else ():
        with trial.circumstance("in forward mode"), unless_refused(trial):
            compare([key], to_numpy(pushed_forward(key)))
    moving = [key for key in keys if key in smooth]
    # In a graph, TensorFlow's forward mode ignores a gradient that is not the derivative.
    if nested and moving and not declared_gradients(case, noise, cotangents):
        instance.restore_state()
        with trial.circumstance("in nested forward mode"), unless_refused(trial):
            curvatures = whole(pushed_twice)(instance.tensors())
            compare(moving, to_numpy(weighted_sum(curvatures, [*map(tf.constant, cotangents)])))
