"""Checks that a SavedModel serves what the layer gives."""

import keras
import tensorflow as tf

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.agreement import compare_outputs
from layers_conform.frameworks.keras.models import as_a_model, scratch_folder
from layers_conform.frameworks.tensorflow.exporting import export, for_served_cases
from layers_conform.frameworks.tensorflow.tapes import to_numpy
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if trial.spec.kind == "layer":
        with trial.circumstance("in a SavedModel"):
            for_served_cases(trial, 1, lambda case: _saved_model(trial, case))


def _saved_model(trial: Trial, case: Case) -> None:
    subject, model = as_a_model(trial, case)
    with scratch_folder() as folder:
        export(subject, model, folder)
        loaded = tf.saved_model.load(str(folder))
        served = loaded.serve(list(subject.tensors().values()))
    outputs = [to_numpy(output) for output in keras.tree.flatten(served)]
    compare_outputs(trial, case, FLOAT32, None, outputs, evaluate_checked(case))
