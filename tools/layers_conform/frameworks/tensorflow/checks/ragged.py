"""Checks that ragged inputs give what padded and masked ones do."""

from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import MASK_KIND
from layers_conform.cases.reference import Expected, evaluate_derived
from layers_conform.comparing.agreement import run_and_compare
from layers_conform.errors import CannotRun, Violation
from layers_conform.frameworks.keras.subject import KerasSubject
from layers_conform.frameworks.tensorflow import modes
from layers_conform.reading.inputs import ragged_clause
from layers_conform.seam.framework import eager
from layers_conform.seam.subject import Mode, Tensors
from layers_conform.trial import Trial, own_words


def check(trial: Trial) -> None:
    spec = trial.spec
    trial.clause = ragged_clause(spec) or trial.clause
    rules: dict[str, Any] = {name: None for name in spec.tensors if spec.is_optional(name)}
    rules |= {MASK_KIND: "padding"} if spec.mask else {}
    runs = [(6, "on ragged inputs", eager), (1, "on ragged inputs in a graph", modes.graph)]
    if trial.is_library:  # Many of TensorFlow's ragged ops do not compile, so others need not.
        runs.append((1, "on ragged inputs under XLA", modes.xla))
    for count, words, mode in runs:
        with trial.circumstance(words):
            trial.for_cases(
                count,
                lambda case, mode=mode: _agrees(trial, case, mode),  # type: ignore[misc]
                rules=rules,
                where=_has_rows,
            )


def _has_rows(case: Case) -> bool:
    shape = next(iter(case.inputs.values())).shape
    return len(shape) > 2 and min(shape[:2]) > 1


def _with_uneven_rows(case: Case) -> Case:
    """Ends the rows of each axis at the same places in every mask. The first row is whole."""
    masks = {}
    for key, mask in case.pick("mask").items():
        batch, length, *rest = mask.shape
        shorter = case.rng(f"lengths {case.slots[key].axes[1]}").integers(1, max(length, 2), batch)
        real = np.arange(length) < np.array([length, *shorter[1:]])[:, None]
        masks[key] = np.broadcast_to(real.reshape(batch, length, *[1] * len(rest)), mask.shape)
    return case.with_values(masks)


def _real_steps(mask: Any) -> Any:
    return mask[(slice(None), slice(None), *[0] * (len(mask.shape) - 2))]


class _OnRows(KerasSubject):
    """The target on ragged inputs, which looks from outside as if it took padding and masks.

    The rows are those of the case's masks. Without one, they are all whole.
    """

    def __init__(self, trial: Trial, case: Case, expected: Expected) -> None:
        super().__init__(trial.framework, trial.target, case)
        self._own, self._expected = trial.own, expected
        self._is_ragged = False
        self.build().load()  # On dense inputs, since weights may need every size.
        self._is_ragged = True

    def masked_arguments(self, tensors: Tensors) -> dict[str, Any]:
        if not self._is_ragged:
            return super().masked_arguments(tensors)
        case, first = self.case, next(iter(self.case.spec.tensors))
        rows = {}
        for key in (key for key, slot in case.slots.items() if slot.argument == first):
            whole = np.ones(case.values[key].shape[:2], bool)
            real = _real_steps(case.values.get(case.mask_keys().get(key, ""), whole))
            values = tf.gather_nd(tensors[key], np.argwhere(real))
            splits = np.cumsum([0, *real.sum(1)])
            rows[key] = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        return case.arguments(tensors | rows)

    def apply(self, tensors: Tensors, *, training: bool | None) -> tuple[list[Any], Any]:
        if not self._is_ragged:
            return super().apply(tensors, training=training)
        try:
            outputs, _ = super().apply(tensors, training=training)
        except Exception as error:
            if self._own:
                raise
            raise CannotRun(
                f"The target takes no ragged inputs: {own_words(error)[:200]}"
            ) from None
        padded = [self._padded(index, output) for index, output in enumerate(outputs)]
        # The rows stand in for the masks.
        return padded, [m if m is None else tf.constant(m) for m in self._expected.masks]

    def _padded(self, index: int, output: Any) -> Any:
        due, masks = self._expected.outputs[index], self._expected.masks
        mask = masks[min(index, len(masks) - 1)]
        if not isinstance(output, tf.RaggedTensor):
            if mask is not None:
                raise Violation("The output is dense. It must be ragged, in the inputs' rows.")
            return output
        real = np.ones(due.shape[:2], bool) if mask is None else _real_steps(mask)
        splits = tf.get_static_value(output.row_splits)
        if splits is not None and not np.array_equal(np.diff(splits), real.sum(1)):
            raise Violation(f"The output's rows have lengths {np.diff(splits)}, not {real.sum(1)}.")
        return tf.scatter_nd(np.argwhere(real), output.values, [*real.shape, *output.shape[2:]])


def _agrees(trial: Trial, case: Case, mode: Mode) -> None:
    trial.case = case = _with_uneven_rows(case)
    expected = evaluate_derived(case)
    subject = _OnRows(trial, case, expected)
    run_and_compare(trial, subject, mode(subject), expected, gradients=True)
