"""Checks that a layer converts to LiteRT's built-in ops, and gives the same there."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.agreement import compare_outputs
from layers_conform.errors import CannotRun
from layers_conform.frameworks.keras.models import as_a_model, scratch_folder
from layers_conform.frameworks.tensorflow.exporting import export, for_served_cases
from layers_conform.frameworks.tensorflow.tapes import to_numpy
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        raise CannotRun("LiteRT is not installed: pip install ai-edge-litert") from None
    for_served_cases(trial, 3, lambda case: _litert(trial, case, Interpreter))


def _litert(trial: Trial, case: Case, interpreter: Callable[..., Any]) -> None:
    subject, model = as_a_model(trial, case, unknown_sizes=False)
    with scratch_folder() as folder:
        export(subject, model, folder)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), ["serving_default"])
        runner = interpreter(model_content=converter.convert()).get_signature_runner()
    inputs = {f"x{i}": to_numpy(tensor) for i, tensor in enumerate(subject.tensors().values())}
    outputs = [np.asarray(output) for _, output in sorted(runner(**inputs).items())]
    compare_outputs(trial, case, FLOAT32, None, outputs, evaluate_checked(case))
