"""Checks under `MirroredStrategy`, on two logical devices."""

from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case, Values, weight_key
from layers_conform.cases.drawing import another_batch
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import Expected, evaluate, evaluate_checked
from layers_conform.checks.agreement import (
    compare_form,
    compare_gradients,
    compare_outputs,
    random_cotangents,
)
from layers_conform.checks.randomness import is_noisy
from layers_conform.errors import CannotRun, Unsuitable
from layers_conform.running.instance import Instance, Tensors, to_numpy
from layers_conform.running.modes import on_replica
from layers_conform.running.noise import recover_noise
from layers_conform.trial import Trial

_NOISE_CALLS = 16


def mirrored_strategy() -> Any:
    devices = tf.config.list_logical_devices("CPU")[:2]
    if len(devices) < 2:
        raise CannotRun(
            "TensorFlow started with one CPU device. Call `conformance_test` before it "
            "runs any op, or use the `layers-conform` command."
        )
    # Not collectives: their keys repeat in each new strategy, and a clash aborts them for good.
    reduction = tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([device.name for device in devices], reduction)


def replicas(trial: Trial) -> None:
    strategy, spec = mirrored_strategy(), trial.spec
    in_training = spec.kind == "layer" and "training" not in spec.declared.cases
    training = {"training": True} if in_training else {}
    if spec.kind in ("loss", "metric"):
        count = 8 if spec.kind == "loss" else 2  # Each reduction shares differently.
        trial.for_cases(count, lambda case: _scores(trial, strategy, case))
    elif not spec.declared.random:
        trial.for_cases(2, lambda case: _results(trial, strategy, case), rules=training)
    if spec.is_random:
        training = {"training": True} if spec.kind == "layer" else {}
        trial.for_cases(
            1, lambda case: _noise_differs(trial, strategy, case), rules=training, where=is_noisy
        )


def _mirrored(trial: Trial, strategy: Any, case: Case) -> Instance:
    with strategy.scope():
        instance = Instance(trial.target, case)
        if case.spec.kind == "layer":
            strategy.run(instance.apply, (instance.tensors(),), {"training": False})
            instance.adopt(instance.object)
        return instance.load()


def _results(trial: Trial, strategy: Any, case: Case) -> None:
    instance, other = _mirrored(trial, strategy, case), another_batch(case)
    run = on_replica(strategy, 1, other.inputs)(instance)
    noise = recover_noise(instance, run, evaluate_checked(case).outputs)
    expected = evaluate(case, noise)
    cotangents = random_cotangents(case, expected, FLOAT32) if case.spec.differentiable else None
    instance.restore_state()
    observed = run(case.inputs, cotangents)
    compare_form(trial, case, FLOAT32, observed, expected)
    compare_outputs(trial, case, FLOAT32, noise, observed.outputs, expected)
    if cotangents is not None:
        compare_gradients(trial, case, FLOAT32, noise, observed, cotangents)
    if noise is None and instance.variables:
        _compare_copies(trial, strategy, instance, [evaluate(other).state, expected.state])


def _compare_copies(trial: Trial, strategy: Any, instance: Instance, updates: list[Values]) -> None:
    case = instance.case
    for weight in case.spec.definition(**case.options).weights(case.input_shape):
        key = weight_key(weight.name)
        own = [update[key] for update in updates]
        due = own if weight.per_replica else [np.mean(own, axis=0)] * 2
        copies = strategy.experimental_local_results(instance.variables[key].value)
        for replica, (copy, wanted) in enumerate(zip(copies, due, strict=True)):
            tolerance = 1e-4 * max(largest(wanted), 1.0)
            trial.close(f"On replica {replica}, {key}", to_numpy(copy), wanted, tolerance)


def _scores(trial: Trial, strategy: Any, case: Case) -> None:
    """A metric pools the replicas' batches; a loss is each one's, or its share of their mean."""
    instance, other = _mirrored(trial, strategy, case), another_batch(case)
    batches = strategy.experimental_distribute_values_from_function(
        lambda context: instance.tensors((case, other)[context.replica_id_in_sync_group].inputs)
    )
    if case.spec.kind == "loss":
        results = tf.function(lambda: strategy.run(instance.score, (batches,)))()
        found = to_numpy(strategy.experimental_local_results(results)[0])
        expected = evaluate_checked(case)
        whole = expected.outputs[0]
        is_share = largest(2 * found - whole) < largest(found - whole)
        compare_outputs(trial, case, FLOAT32, None, [found * (1 + is_share)], expected)
        return
    if any(slot.axes[:1] != case.first_axes[:1] or not slot.axes for slot in case.slots.values()):
        raise Unsuitable

    def update(tensors: Tensors) -> None:
        instance.object.update_state(*instance.masked_arguments(tensors).values())

    tf.function(lambda: strategy.run(update, (batches,)))()
    both = case.with_values(
        {k: np.concatenate([v, other.values[k]]) for k, v in case.inputs.items()}
    )
    pooled: Expected = evaluate(both)
    compare_outputs(trial, both, FLOAT32, None, [to_numpy(instance.object.result())], pooled)


def _noise_differs(trial: Trial, strategy: Any, case: Case) -> None:
    instance = _mirrored(trial, strategy, case)
    like = evaluate_checked(case).outputs
    if not case.spec.has_noise:
        step = tf.function(
            lambda: strategy.run(instance.forward_and_backward, (instance.tensors(), None))
        )
        calls = [strategy.experimental_local_results(step()) for _ in range(_NOISE_CALLS)]
        first, second = (
            {"the samples": [to_numpy(c[r]["outputs"][0]) for c in calls]} for r in (0, 1)
        )
    else:
        runs = [on_replica(strategy, replica)(instance) for replica in (0, 1)]
        first, second = {}, {}
        for _ in range(_NOISE_CALLS):
            for run, drawn in zip(runs, (first, second), strict=True):
                for name, value in (recover_noise(instance, run, like) or {}).items():
                    drawn.setdefault(name, []).append(value)
            instance.remember_state()
    for name, draws in first.items():
        varies = np.ptp(np.asarray(draws, float), axis=0).any()
        trial.require(
            not varies or not np.array_equal(draws, second[name]),
            f"Both replicas draw the same noise ({name}). Fold the replica's id into the seed.",
        )
