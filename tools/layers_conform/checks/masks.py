"""Checks that padding has no influence."""

import functools
import itertools

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import MASK_KIND
from layers_conform.cases.precision import FLOAT32, largest
from layers_conform.cases.reference import evaluate_checked, evaluate_derived
from layers_conform.comparing.agreement import agree, compare_outputs
from layers_conform.comparing.influence import disturbed_in, require_no_influence, sharing_axes
from layers_conform.errors import CannotRun
from layers_conform.seam.subject import Observed
from layers_conform.trial import Trial
from layers_specs import choice

_PADDING = 3


def check(trial: Trial) -> None:
    if trial.spec.mask is None:
        trial.for_cases(4, lambda case: _hides_what_the_reference_hides(trial, case))
        return
    if trial.target.cases.get("mask", "drawn") is None or trial.target.name("mask") is None:
        raise CannotRun("The target takes no mask, or its adapter leaves masks out.")
    if "mask" in trial.spec.doc.call_arguments:
        trial.clause = trial.spec.doc.call_arguments["mask"].clause

    def body(case: Case) -> None:
        if not trial.spec.self_referential:
            agree(trial, case, gradients=True)
        _ignores_masked_values(trial, case)
        if not trial.has_a_plain_version:
            _ignores_padding(trial, case)
        if "mask" not in case.rules:  # Padding may also come first, as it does in prompts.
            leading = case.mapped(lambda mask: np.flip(mask, min(1, mask.ndim - 1)), "mask")
            _ignores_masked_values(trial, leading)

    rules = {MASK_KIND: choice("padding", "holes")}
    masked = functools.partial(trial.for_cases, rules=rules, where=lambda c: c.mask is not None)
    masked(8, body)
    if trial.own and trial.is_keras:
        with trial.circumstance("with a mask of zeros and ones"):
            masked(2, lambda case: _takes_numbers(trial, case))


def _hides_what_the_reference_hides(trial: Trial, case: Case) -> None:
    """A boolean input may hide where it is true or where it is false."""
    for switch in (key for key in case.keys("discrete") if case.values[key].dtype == bool):
        axes = case.slots[switch].axes
        for key, hidden in itertools.product(case.keys("float"), (False, True)):
            own = case.slots[key].axes
            shared = [axis for axis in axes if axis and own.count(axis) == 1]
            if not shared or len(set(axes)) < len(axes):
                continue
            others = tuple(i for i, axis in enumerate(axes) if axis not in shared)
            region = (case.values[switch] == hidden).all(others)
            region = region.transpose([shared.index(axis) for axis in own if axis in shared])
            region = np.expand_dims(region, [i for i, axis in enumerate(own) if axis not in shared])
            note = f"with other values in {key} where {switch} is {hidden}"
            require_no_influence(trial, case, disturbed_in(case, [key], region, note), None)


def _takes_numbers(trial: Trial, case: Case) -> None:
    """Tokenizers give masks as integers."""
    numbers = {key: case.values[key].astype(np.int32) for key in case.keys("mask")}
    found, due = (
        trial.loaded(case).run(inputs, None).outputs
        for inputs in (case.inputs | numbers, case.inputs)
    )
    for actual, wanted in zip(found, due, strict=True):
        trial.close("The output", actual, wanted.astype(float), 1e-5 * largest(wanted))


def _observe(trial: Trial, case: Case) -> Observed:
    trial.case = case
    return trial.loaded(case).run(case.inputs, None)


def _ignores_masked_values(trial: Trial, case: Case) -> None:
    disturbed = case
    for carrier, key in case.mask_keys().items():
        mask = case.values[key]
        keys = sharing_axes(case, key, mask.ndim) if key == "mask" else [carrier]
        disturbed = disturbed_in(disturbed, keys, ~mask, "with other values at masked positions")
    everywhere = [np.ones(output.shape, bool) for output in evaluate_checked(case).outputs]
    require_no_influence(trial, case, disturbed, everywhere if case.spec.self_referential else None)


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
