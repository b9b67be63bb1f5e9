"""Checks under `MirroredStrategy`, on two logical devices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case, Values, weight_key
from layers_conform.cases.drawing import another_batch
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import added_loss, evaluate, evaluate_checked
from layers_conform.comparing.agreement import compare_form, compare_outputs
from layers_conform.comparing.noise import is_noisy, recover_noise
from layers_conform.comparing.slopes import compare_gradients, random_cotangents
from layers_conform.errors import Unsuitable
from layers_conform.frameworks.keras.subject import KerasSubject
from layers_conform.frameworks.tensorflow.environment import mirrored_strategy
from layers_conform.frameworks.tensorflow.modes import on_replica
from layers_conform.frameworks.tensorflow.tapes import to_numpy
from layers_conform.seam.subject import Observed, Tensors
from layers_conform.trial import Trial

_NOISE_CALLS = 16
_POOL_FOR_RARE_CASES = 200  # Few may both pool their statistics and have padding.


def check(trial: Trial) -> None:
    strategy, spec = mirrored_strategy(), trial.spec
    in_training = spec.kind == "layer" and "training" not in spec.declared.cases
    training = {"training": True} if in_training else {}
    if spec.kind == "loss":  # Each reduction shares differently.
        trial.for_cases(5 if spec.mask else 8, lambda case: _loss(trial, strategy, case))
        trial.for_cases(3, lambda case: _loss(trial, strategy, case), where=_can_be_padded)
    elif spec.kind == "metric":
        trial.for_cases(2, lambda case: _metric(trial, strategy, case))
    elif not spec.declared.random:
        if spec.declared.whole_batch is not True:
            trial.for_cases(
                2,
                lambda case: _results(trial, strategy, case),
                rules=training,
                where=lambda case: not _is_pooled(case),
            )
        if spec.declared.whole_batch:
            _pooled_cases(trial, strategy, training)
    if hasattr(spec.definition, "added_loss"):
        trial.for_cases(
            3,
            lambda case: _added_loss(trial, strategy, case),
            rules={"training": True},
            where=lambda case: spec.mask is None or _can_be_padded(case),
        )
    if spec.is_random:
        training = {"training": True} if spec.kind == "layer" else {}
        trial.for_cases(
            1, lambda case: _noise_differs(trial, strategy, case), rules=training, where=is_noisy
        )


def _mirrored(trial: Trial, strategy: Any, case: Case) -> Any:
    with strategy.scope():
        subject = trial.subject(case)
        if case.spec.kind == "layer":
            strategy.run(subject.apply, (subject.tensors(),), {"training": False})
            subject.adopt(subject.object)
        return subject.load()


def _results(trial: Trial, strategy: Any, case: Case) -> None:
    subject, other = _mirrored(trial, strategy, case), another_batch(case)
    run = on_replica(strategy, 1, other.inputs)(subject)
    noise = recover_noise(subject, run, evaluate_checked(case).outputs)
    expected = evaluate(case, noise)
    cotangents = random_cotangents(case, expected, FLOAT32) if case.spec.differentiable else None
    subject.restore_state()
    observed = run(case.inputs, cotangents)
    compare_form(trial, case, FLOAT32, observed, expected)
    compare_outputs(trial, case, FLOAT32, noise, observed.outputs, expected)
    if cotangents is not None:
        compare_gradients(trial, case, FLOAT32, noise, observed, cotangents)
    if noise is None and subject.variables:
        _compare_copies(trial, strategy, subject, [evaluate(other).state, expected.state])


def _compare_copies(
    trial: Trial, strategy: Any, subject: KerasSubject, updates: list[Values]
) -> None:
    case = subject.case
    for weight in case.spec.definition(**case.options).weights(case.input_shape):
        key = weight_key(weight.name)
        own = [update[key] for update in updates]
        due = own if weight.per_replica else [np.mean(own, axis=0)] * 2
        copies = strategy.experimental_local_results(subject.variables[key].value)
        for replica, (copy, wanted) in enumerate(zip(copies, due, strict=True)):
            tolerance = 1e-4 * max(largest(wanted), 1.0)
            trial.close(f"On replica {replica}, {key}", to_numpy(copy), wanted, tolerance)


def _is_pooled(case: Case) -> bool:
    return bool(case.ask(case.spec.declared.whole_batch))


def _pooled_cases(trial: Trial, strategy: Any, rules: dict[str, Any]) -> None:
    trial.smallest_pool, before = _POOL_FOR_RARE_CASES, trial.cases
    for wanted in (_is_pooled, lambda case: _is_pooled(case) and _can_be_padded(case)):
        trial.for_cases(2, lambda case: _pooled(trial, strategy, case), rules=rules, where=wanted)
    if trial.cases == before:
        trial.add_remark("No case of `whole_batch` had no noise and could be shared out.")


def _pooled(trial: Trial, strategy: Any, case: Case) -> None:
    """The outputs, the gradients and every copy of the state are those of the joined batches."""
    if case.spec.has_noise and is_noisy(case):
        raise Unsuitable
    subject, shares = _mirrored(trial, strategy, case), _shares(case)
    trial.case = whole = _joined(*shares)
    expected = evaluate(whole)
    # An output with no batch axis is the same on both replicas.
    pairs = zip(evaluate_checked(case).outputs, expected.outputs, strict=True)
    has_rows = [own.shape != joint.shape for own, joint in pairs]
    cotangents = random_cotangents(whole, expected, FLOAT32) if case.spec.differentiable else None
    halves = cotangents and strategy.experimental_distribute_values_from_function(
        lambda context: [
            tf.constant(np.split(each, 2)[context.replica_id_in_sync_group] if rows else each / 2)
            for each, rows in zip(cotangents, has_rows, strict=True)
        ]
    )
    results = _on_each(strategy, subject, shares, subject.forward_and_backward, halves)
    first, second = map(subject.observed, results)
    outputs = [
        np.concatenate([own, other]) if rows else own
        for own, other, rows in zip(first.outputs, second.outputs, has_rows, strict=True)
    ]
    gradients = {
        key: np.concatenate([own, second.gradients[key]])
        if key in whole.inputs
        else own + second.gradients[key]
        for key, own in first.gradients.items()
    }
    compare_outputs(trial, whole, FLOAT32, None, outputs, expected)
    if cotangents is not None:
        observed = Observed(outputs, [None] * len(outputs), {}, gradients)
        compare_gradients(trial, whole, FLOAT32, None, observed, cotangents)
    _compare_copies(trial, strategy, subject, [expected.state] * 2)


def _can_be_padded(case: Case) -> bool:
    """Whether the second of `_shares` has real positions, but fewer than the first."""
    return "mask" in case.values and bool(_shares(case)[1].values["mask"].any())


def _shares(case: Case) -> tuple[Case, Case]:
    """Returns a batch for each replica. Where there is a mask, the second has more padding."""
    other = another_batch(case)
    if "mask" not in other.values:
        return case, other
    mask = other.values["mask"]
    kept = np.arange(mask.size).reshape(mask.shape) < case.values["mask"].sum() // 2
    return case, other.with_values({"mask": mask & kept})


def _joined(first: Case, *others: Case) -> Case:
    """Returns the whole batch, of which these are the shares."""
    inputs = [first.slots[key] for key in first.inputs]
    if any(slot.axes[:1] != first.first_axes[:1] or not slot.axes for slot in inputs):
        raise Unsuitable
    whole = {k: np.concatenate([each.values[k] for each in (first, *others)]) for k in first.inputs}
    return first.with_values(whole, "in equal shares on two replicas")


def _on_each(
    strategy: Any,
    subject: KerasSubject,
    shares: Sequence[Case],
    step: Callable[..., Any],
    *more: Any,
) -> Any:
    batches = strategy.experimental_distribute_values_from_function(
        lambda context: subject.tensors(shares[context.replica_id_in_sync_group].inputs)
    )
    return strategy.experimental_local_results(
        tf.function(lambda: strategy.run(step, (batches, *more)))()
    )


def _metric(trial: Trial, strategy: Any, case: Case) -> None:
    """A metric pools the replicas' batches."""
    subject, shares = _mirrored(trial, strategy, case), _shares(case)
    trial.case = whole = _joined(*shares)

    def update(tensors: Tensors) -> None:
        subject.object.update_state(*subject.masked_arguments(tensors).values())

    _on_each(strategy, subject, shares, update)
    found = to_numpy(subject.object.result())
    compare_outputs(trial, whole, FLOAT32, None, [found], evaluate(whole))


def _loss(trial: Trial, strategy: Any, case: Case) -> None:
    """A sum or a mean is the whole batch's. Any other loss is each replica's own, or half of it."""
    subject, shares = _mirrored(trial, strategy, case), _shares(case)
    expected = evaluate_checked(case)
    if _is_sum_or_mean(*shares):
        _add_up(trial, strategy, subject, shares)
        return
    found, own = (
        to_numpy(_on_each(strategy, subject, shares, subject.score)[0]),
        expected.outputs[0],
    )
    is_half = largest(2 * found - own) < largest(found - own)
    compare_outputs(trial, case, FLOAT32, None, [found * (1 + is_half)], expected)


def _is_sum_or_mean(first: Case, second: Case) -> bool:
    """Whether the reference is linear in its examples, as a contrastive loss, say, is not."""
    try:
        a, aa, ab, aab, abb = (
            evaluate(_joined(*each)).outputs[0]
            for each in (
                [first],
                [first] * 2,
                [first, second],
                [first, first, second],
                [first, second, second],
            )
        )
    except Unsuitable:
        return False
    if a.ndim:
        return False
    if np.isclose(aa, a, 1e-9, 0):
        # A mean's distance from `a` is d / (1 + r) for the ratio r of the two shares' weights.
        x, y, z = ab - a, aab - a, abb - a
        return bool(abs(3 * y * z - x * (z + 2 * y)) <= 1e-9 * (abs(a) + abs(ab)) * abs(x))
    return bool(np.isclose(aa, 2 * a, 1e-9, 0) and np.isclose(aab, a + ab, 1e-9, 0))


def _add_up(trial: Trial, strategy: Any, subject: KerasSubject, shares: Sequence[Case]) -> None:
    trial.case = whole = _joined(*shares)
    ones = [np.ones(())] if whole.spec.differentiable else None
    results = _on_each(strategy, subject, shares, lambda x: subject.forward_and_backward(x, ones))
    first, second = map(subject.observed, results)
    total = first.outputs[0] + second.outputs[0]
    gradients = {k: np.concatenate([v, second.gradients[k]]) for k, v in first.gradients.items()}
    with trial.circumstance("added over the replicas"):
        compare_outputs(trial, whole, FLOAT32, None, [total], evaluate(whole))
        if ones:
            observed = Observed([total], [None], {}, gradients)
            compare_gradients(trial, whole, FLOAT32, None, observed, ones)


def _added_loss(trial: Trial, strategy: Any, case: Case) -> None:
    """What the replicas give to `add_loss` averages to the spec's `added_loss` of the batch."""
    subject, shares = _mirrored(trial, strategy, case), _shares(case)
    trial.case = whole = _joined(*shares)

    def added(tensors: Tensors) -> Any:
        subject.apply(tensors, training=case.training)
        return subject.added_loss()

    due = added_loss(whole)
    found = np.mean([to_numpy(x) for x in _on_each(strategy, subject, shares, added)])
    trial.close("The mean of the replicas' added losses", found, due, 1e-4 * max(abs(due), 1.0))


def _noise_differs(trial: Trial, strategy: Any, case: Case) -> None:
    subject = _mirrored(trial, strategy, case)
    like = evaluate_checked(case).outputs
    if not case.spec.has_noise:
        step = tf.function(
            lambda: strategy.run(subject.forward_and_backward, (subject.tensors(), None))
        )
        calls = [strategy.experimental_local_results(step()) for _ in range(_NOISE_CALLS)]
        first, second = (
            {"the samples": [to_numpy(c[r]["outputs"][0]) for c in calls]} for r in (0, 1)
        )
    else:
        runs = [on_replica(strategy, replica)(subject) for replica in (0, 1)]
        first, second = {}, {}
        for _ in range(_NOISE_CALLS):
            for run, drawn in zip(runs, (first, second), strict=True):
                for name, value in (recover_noise(subject, run, like) or {}).items():
                    drawn.setdefault(name, []).append(value)
            subject.remember_state()
    for name, draws in first.items():
        trial.note_compared("values")
        varies = np.ptp(np.asarray(draws, float), axis=0).any()
        trial.require(
            not varies or not np.array_equal(draws, second[name]),
            f"Both replicas draw the same noise ({name}). Fold the replica's id into the seed.",
        )
