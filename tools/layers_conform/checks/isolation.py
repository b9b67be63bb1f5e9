"""Checks that some inputs have no influence: padding, the future and other examples.

They change those inputs enormously, which shows leaks too small for a comparison of values.
"""

import functools
from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import MASK_KIND, another_batch
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import (
    Expected,
    evaluate,
    evaluate_checked,
    evaluate_derived,
)
from layers_conform.checks.agreement import agree, compare_outputs
from layers_conform.checks.spreading import (
    ENORMOUS,
    convolves,
    require_only_rounding,
    require_still,
)
from layers_conform.errors import Unsuitable, Violation
from layers_conform.running import modes
from layers_conform.running.instance import Instance, Observed
from layers_conform.running.noise import recover_noise
from layers_conform.trial import Trial
from layers_specs import Array, choice

_PADDING = 3


def masks(trial: Trial) -> None:
    if "mask" in trial.spec.doc.call_arguments:
        trial.clause = trial.spec.doc.call_arguments["mask"].clause

    def body(case: Case) -> None:
        if not trial.spec.self_referential:
            agree(trial, case, gradients=True)
        _ignores_masked_values(trial, case)
        _ignores_padding(trial, case)
        if "mask" not in case.rules:  # Padding may also come first, as it does in prompts.
            leading = case.mapped(lambda mask: np.flip(mask, min(1, mask.ndim - 1)), "mask")
            _ignores_masked_values(trial, leading)

    rules = {MASK_KIND: choice("padding", "holes")}
    masked = functools.partial(trial.for_cases, rules=rules, where=lambda c: c.mask is not None)
    masked(8, body)
    if trial.own:
        with trial.circumstance("with a mask of zeros and ones"):
            masked(2, lambda case: _takes_numbers(trial, case))


def _takes_numbers(trial: Trial, case: Case) -> None:
    """Tokenizers give masks as integers."""
    numbers = {key: case.values[key].astype(np.int32) for key in case.keys("mask")}
    found, due = (
        modes.eager(Instance(trial.target, case).build().load())(inputs, None).outputs
        for inputs in (case.inputs | numbers, case.inputs)
    )
    for actual, wanted in zip(found, due, strict=True):
        trial.close("The output", actual, wanted.astype(float), 1e-5 * largest(wanted))


def _observe(trial: Trial, case: Case) -> Observed:
    trial.case = case
    return modes.eager(Instance(trial.target, case).build().load())(case.inputs, None)


def _disturbed(case: Case, keys: list[str], region: Array, note: str) -> Case:
    """Changes the values in `region`, which spans the leading axes of each of `keys`."""
    changed = {}
    wild: Any
    for key in keys:
        value = case.values[key]
        if case.slots[key].role == "float":
            wild = case.rng(f"disturbance {key}").normal(size=value.shape) * ENORMOUS
        else:  # Ids and labels must stay valid.
            wild = another_batch(case).values[key]
        where = region.reshape(region.shape + (1,) * (value.ndim - region.ndim))
        changed[key] = np.where(where, wild, value)
    return FLOAT32.rounded(case.with_values(changed, note))


def _sharing_axes(case: Case, key: str, count: int) -> list[str]:
    """The inputs whose first `count` axes are those of `key`."""
    axes = case.slots[key].axes[:count]
    if len(axes) < count or None in axes:
        return []
    return [k for k in case.keys("float", "discrete") if case.slots[k].axes[:count] == axes]


def _ignores_masked_values(trial: Trial, case: Case) -> None:
    disturbed = case
    for carrier, key in case.mask_keys().items():
        mask = case.values[key]
        keys = _sharing_axes(case, key, mask.ndim) if key == "mask" else [carrier]
        disturbed = _disturbed(disturbed, keys, ~mask, "with other values at masked positions")
    everywhere = [np.ones(output.shape, bool) for output in evaluate_checked(case).outputs]
    _require_no_influence(
        trial, case, disturbed, everywhere if case.spec.self_referential else None
    )


def _ignores_padding(trial: Trial, case: Case) -> None:
    """A padded and masked sequence must give what the sequence gives alone."""
    times = {axis for key in case.keys("mask") for axis in case.slots[key].axes[1:2] if axis}
    if not times or (case.spec.has_noise and case.training):
        return
    whole = case.mapped(np.ones_like, "mask")
    longer = dict(whole.inputs)
    for key in longer:
        slot = case.slots[key]
        for axis in (axis for axis, name in enumerate(slot.axes) if name in times):
            padding = np.take(longer[key], [0] * _PADDING, axis)
            padding = np.zeros_like(padding) if slot.role == "mask" else padding
            longer[key] = np.concatenate([longer[key], padding], axis)
    padded = whole.with_values(longer, f"with {_PADDING} steps of padding")
    if case.spec.kind == "layer":
        layer = case.spec.definition(**case.options)
        if layer.weights(padded.input_shape) != layer.weights(case.input_shape):
            return
    alone = whole.replace(slots={k: slot for k, slot in whole.slots.items() if slot.role != "mask"})
    expected = evaluate_derived(alone)
    outputs = _observe(trial, padded).outputs
    pairs = zip(outputs, expected.outputs, strict=True)
    real = [output[tuple(map(slice, wanted.shape))] for output, wanted in pairs]
    with trial.circumstance("against the unpadded sequence"):
        compare_outputs(trial, alone, FLOAT32, None, real, expected)


def causality(trial: Trial) -> None:
    for place in (0, -1):
        trial.for_cases(4, lambda case, place=place: _examples_do_not_mix(trial, case, place))  # type: ignore[misc]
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
    changed = np.arange(size) == place % size
    keys = _sharing_axes(case, first, 1)
    disturbed = _disturbed(case, keys, changed, f"with other values in example {place % size}")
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
    _require_no_influence(trial, case, disturbed, promised, may_spread=True)


def _future_is_unseen(trial: Trial, case: Case) -> None:
    first = next(iter(case.inputs))
    batch, length = case.values[first].shape[:2]
    if length < 2:
        raise Unsuitable
    now = int(case.rng("now").integers(1, length))
    future = np.broadcast_to(np.arange(length) >= now, (batch, length))
    keys = _sharing_axes(case, first, 2) or [first]
    disturbed = _disturbed(case, keys, future, f"with other values from step {now} on")
    past = []
    for output in evaluate_checked(case).outputs:
        past.append(np.zeros(output.shape, bool))
        past[-1][:, : now * output.shape[1] // length] = True
    _require_no_influence(trial, case, disturbed, past, may_spread=True)


def _require_no_influence(
    trial: Trial,
    case: Case,
    disturbed: Case,
    promised: list[Array] | None,
    *,
    may_spread: bool = False,
) -> None:
    """Outputs must stay put where `promised`, or by default wherever the reference's do.

    With `may_spread`, a convolution may move them by its rounding of the disturbance.
    """
    trial.case = disturbed
    instance = Instance(trial.target, case).build().load()
    noise = recover_noise(instance, modes.eager(instance), evaluate_checked(case).outputs)
    calm, wild = evaluate(case, noise), evaluate(disturbed, noise)
    still = [_unmoved(calm, wild, index) for index in range(len(calm.outputs))]
    if promised is not None:
        due = [each & calm.real(index) for index, each in enumerate(promised)]
        leaks = any((wanted & ~found).any() for wanted, found in zip(due, still, strict=True))
        if leaks and not case.spec.self_referential:
            raise Violation("The reference itself lets those values through.")
        still = due
    try:
        require_still(trial, instance, disturbed, still)
    except Violation:
        if not (may_spread and convolves(instance)):
            raise
        require_only_rounding(trial, instance, disturbed, still, noise)


def _unmoved(calm: Expected, wild: Expected, index: int) -> Array:
    return np.asarray((calm.outputs[index] == wild.outputs[index]) & calm.real(index))
