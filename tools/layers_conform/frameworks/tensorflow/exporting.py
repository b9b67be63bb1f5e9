"""Exports a layer as a SavedModel, with and without a mask."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import MASK_KIND
from layers_conform.frameworks.keras.models import unmasked
from layers_conform.trial import Trial


def for_served_cases(trial: Trial, count: int, body: Callable[[Case], None]) -> None:
    trial.for_cases(count, body, rules={**unmasked(trial), "training": False})
    if trial.spec.mask:
        rules = {"training": False, MASK_KIND: "padding"}
        trial.for_cases(1, body, rules=rules, where=lambda case: case.mask is not None)


def export(subject: Any, model: Any, folder: Path) -> None:
    subject.load()
    signature = [tf.TensorSpec(x.shape, x.dtype, f"x{i}") for i, x in enumerate(model.inputs)]
    model.export(folder, input_signature=[signature], verbose=False)
