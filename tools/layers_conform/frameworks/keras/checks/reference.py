"""Checks that a metric accumulates over batches, and the loss that a layer adds."""

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT32
from layers_conform.cases.reference import added_loss, evaluate_checked
from layers_conform.comparing.agreement import compare_outputs
from layers_conform.errors import Unsuitable
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if trial.spec.kind == "metric":
        trial.for_cases(5, lambda case: _accumulates(trial, case))
    if hasattr(trial.spec.definition, "added_loss"):
        trial.for_cases(6, lambda case: _adds_its_loss(trial, case))


def _adds_its_loss(trial: Trial, case: Case) -> None:
    subject, due = trial.loaded(case), added_loss(case)
    subject.apply(subject.tensors(), training=case.training)
    found = trial.framework.array(subject.added_loss())
    trial.close("The added loss", found, due, 1e-4 * max(abs(due), 1e-2))


def _accumulates(trial: Trial, case: Case) -> None:
    axis = case.first_axes[:1]
    batched = [key for key, slot in case.slots.items() if slot.axes[:1] == axis]
    if not axis or axis == (None,) or len(case.values[batched[0]]) < 2:
        raise Unsuitable
    subject = trial.subject(case)
    subject.score(subject.tensors())
    subject.object.reset_state()
    for part in (slice(1), slice(1, None)):
        batch = {k: v[part] if k in batched else v for k, v in case.inputs.items()}
        result = trial.framework.array(subject.score(subject.tensors(batch)))
    with trial.circumstance("after a reset and two batches"):
        compare_outputs(trial, case, FLOAT32, None, [result], evaluate_checked(case))
