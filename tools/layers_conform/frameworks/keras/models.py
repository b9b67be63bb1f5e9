"""Puts a layer in a functional model, to store or export it."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from layers_conform.cases.axes import free_axes
from layers_conform.cases.case import Case
from layers_conform.trial import Trial


class _Masked(keras.Layer):
    """Makes its second input the Keras mask of its first."""

    def call(self, inputs: list[Any]) -> Any:
        return keras.ops.copy(inputs[0])

    def compute_mask(self, inputs: list[Any], previous_mask: Any) -> Any:
        return inputs[1]


def as_a_model(trial: Trial, case: Case, *, unknown_sizes: bool = True) -> tuple[Any, Any]:
    subject = trial.subject(case)
    symbolic = subject.symbolic_inputs(free_axes(case) if unknown_sizes else set())
    inputs = {k: keras.Input(batch_shape=v.shape, dtype=v.dtype) for k, v in symbolic.items()}
    masked = {key: _Masked()([inputs[key], inputs[m]]) for key, m in case.mask_keys().items()}
    outputs = subject.call(case.arguments(inputs | masked))
    subject.adopt(subject.object)
    return subject, keras.Model(list(inputs.values()), outputs)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield Path(folder)


def unmasked(trial: Trial) -> dict[str, Any]:
    return {"mask": None} if trial.spec.mask else {}
