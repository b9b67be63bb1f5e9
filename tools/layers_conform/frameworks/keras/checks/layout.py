"""Checks that a layer gives the reference's results wherever its channels are."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import resized
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked, evaluate_derived
from layers_conform.comparing.agreement import agree, compare_outputs, run_and_compare
from layers_conform.errors import CannotRun, Unsuitable
from layers_conform.frameworks.keras.construction import image_data_format
from layers_conform.frameworks.keras.subject import KerasSubject, keras_mask, with_keras_mask
from layers_conform.reading.inputs import layout_argument, layout_clause
from layers_conform.seam.subject import Mode
from layers_conform.trial import Trial
from layers_specs import Layer

_FIRST, _LAST = "channels_first", "channels_last"
_CHUNK = 6  # A multiple of every small stride.


def check(trial: Trial) -> None:
    trial.clause = layout_clause(trial.spec) or trial.clause
    argument = layout_argument(trial.spec)
    if argument and trial.target.arguments.get(argument, argument) is None:
        raise CannotRun(f"The target has no argument `{argument}`.")

    def run(count: int, words: str, body: Callable[..., None], **keywords: Any) -> None:
        with trial.circumstance(words):
            trial.for_cases(count, functools.partial(body, trial, **keywords), where=_can_be_moved)

    if argument != "data_format":
        with image_data_format(_FIRST):
            run(4, f"with Keras set to {_FIRST}", agree)
    if argument == "axis":
        for axis in (1, -2):
            run(2, f"with `axis={axis}`", _agrees, axis=axis, options={"axis": axis})
        run(1, "stored with `axis=1`", _stored, axis=1, options={"axis": 1})
    if argument == "data_format":
        first, last, unset = ({"data_format": name} for name in (_FIRST, _LAST, None))
        run(4, f"with `data_format={_FIRST!r}`", _agrees, axis=1, options=first)
        for words in trial.framework.drops_assertions:
            mode = trial.framework.compiled[words]
            run(1, f"with {_FIRST}, {words}", _agrees, axis=1, options=first, mode=mode)
        run(1, f"made and loaded with Keras set to {_FIRST}", _stored, axis=-1, options=last)
        run(
            1, f"with Keras set to {_FIRST} only as it is made", _follows_the_setting, options=unset
        )
        if {"initial_state", "step"} <= trial.spec.doc.methods.keys():
            with trial.circumstance(f"decoding with {_FIRST}"):
                trial.for_cases(
                    2,
                    lambda case: _decodes(trial, case, first),
                    rules={"training": False},
                    where=lambda case: _can_be_moved(case) and case.ask(case.spec.declared.causal),
                )


def _can_be_moved(case: Case) -> bool:
    """A layer given as an option has axes of its own, which would not move."""
    has_positions = len(case.first_axes) > 2
    return has_positions and not any(isinstance(v, Layer) for v in case.options.values())


def _moved(tensors: Any, source: int, destination: int) -> Any:
    """Moves the channels of each tensor that has positions. Masks stay as they are."""

    def move(x: Any) -> Any:
        if x is None or len(x.shape) < 3:
            return x
        return with_keras_mask(keras.ops.moveaxis(x, source, destination), keras_mask(x))

    return keras.tree.map_structure(move, tensors)


class _InLayout(KerasSubject):
    """The target with its channels on `axis`, which looks channels last from outside."""

    def __init__(self, trial: Trial, case: Case, axis: int, options: Mapping[str, Any]) -> None:
        self.axis, self._changes = axis, options
        super().__init__(trial.framework, trial.target, case)

    def _construct(self, seeded: bool) -> Any:
        self.options |= self._changes
        return super()._construct(seeded)

    def call(self, arguments: Mapping[str, Any], **extra: Any) -> Any:
        return _moved(super().call(_moved(arguments, -1, self.axis), **extra), self.axis, -1)


def _compare(trial: Trial, subject: _InLayout, mode: Mode | None = None) -> None:
    expected = evaluate_checked(subject.case)
    subject.build().load()
    run_and_compare(
        trial, subject, mode(subject) if mode else subject.run, expected, gradients=not mode
    )

    tensors = _moved(subject.case.arguments(subject.tensors()), -1, subject.axis)
    symbolic = keras.tree.map_structure(
        lambda x: (
            x if x is None else keras.KerasTensor(x.shape, keras.backend.standardize_dtype(x.dtype))
        ),
        tensors,
    )
    declared = [list(y.shape) for y in keras.tree.flatten(KerasSubject.call(subject, symbolic))]
    due = [list(y.shape) for y in _moved(expected.outputs, -1, subject.axis)]
    trial.require(declared == due, f"In a model, the outputs have shapes {declared}, not {due}.")


def _agrees(
    trial: Trial, case: Case, axis: int, options: Mapping[str, Any], mode: Mode | None = None
) -> None:
    _compare(trial, _InLayout(trial, case, axis, options), mode)


def _reload(subject: KerasSubject) -> None:
    kind = type(subject.object)
    stored = json.dumps(keras.saving.serialize_keras_object(subject.object))
    subject.object = keras.saving.deserialize_keras_object(
        json.loads(stored), {kind.__name__: kind}
    )


def _stored(trial: Trial, case: Case, axis: int, options: Mapping[str, Any]) -> None:
    with image_data_format(_FIRST):
        subject = _InLayout(trial, case, axis, options)
        _reload(subject)
        _compare(trial, subject)


def _follows_the_setting(trial: Trial, case: Case, options: Mapping[str, Any]) -> None:
    with image_data_format(_FIRST):
        subject = _InLayout(trial, case, 1, options)
    with image_data_format(_LAST):
        _reload(subject)
        _compare(trial, subject)


def _decodes(trial: Trial, case: Case, options: Mapping[str, Any]) -> None:
    time = case.first_axes[1]
    if time is None:
        raise Unsuitable
    trial.case = case = resized(case, {time: 2 * _CHUNK})
    expected = evaluate_derived(case)
    length = expected.outputs[0].shape[1]
    if length % 2 or 2 * _CHUNK % length:  # A chunk would end within a stride.
        raise Unsuitable
    subject = _InLayout(trial, case, 1, options).build().load()
    if not hasattr(subject.object, "step"):  # That is for the check of decoding to say.
        raise Unsuitable
    tensors, outputs = subject.tensors(), []
    timed = [key for key in tensors if case.slots[key].axes[1:2] == (time,)]
    state = subject.object.initial_state(len(expected.outputs[0]))
    for steps in (slice(_CHUNK), slice(_CHUNK, None)):
        chunk = tensors | {key: tensors[key][:, steps] for key in timed}
        x = next(iter(subject.masked_arguments(chunk).values()))
        y, state = subject.object.step(_moved(x, -1, 1), state, **subject.call_options())
        outputs.append(trial.framework.array(_moved(y, 1, -1)))
    compare_outputs(trial, case, FLOAT32, None, [np.concatenate(outputs, axis=1)], expected)
