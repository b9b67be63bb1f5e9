"""Checks that a loss or a metric computes in its own `dtype`, as Keras's do."""

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32, FLOAT64
from layers_conform.cases.reference import evaluate_derived
from layers_conform.comparing.agreement import compare_outputs
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if trial.spec.kind in ("loss", "metric"):
        with trial.circumstance("in float64, given float32"):
            trial.for_cases(2, lambda case: _widens(trial, case))


def _widens(trial: Trial, case: Case) -> None:
    trial.case = case = FLOAT32.rounded(case)
    narrow, wide = trial.subject(case).tensors(), trial.subject(case, FLOAT64)
    with wide.scope():
        result = trial.framework.array(wide.score(narrow))
    compare_outputs(trial, case, FLOAT64, None, [result], evaluate_derived(case))
