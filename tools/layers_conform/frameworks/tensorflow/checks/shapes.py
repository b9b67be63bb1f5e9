"""Checks that one graph serves any size on the axes that no weight depends on."""

import contextlib

from layers_conform.cases.axes import free_axes
from layers_conform.cases.case import Case
from layers_conform.cases.drawing import resized, size_of
from layers_conform.cases.hard import emptied
from layers_conform.cases.reference import evaluate_derived
from layers_conform.comparing.agreement import compare_form, run_and_compare
from layers_conform.comparing.slopes import compare_gradients, random_cotangents
from layers_conform.errors import Unsuitable
from layers_conform.frameworks.tensorflow import modes
from layers_conform.seam.subject import Run, Subject
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    count = 1 if trial.spec.declared.random else 4
    trial.for_cases(count, lambda case: _unknown_sizes(trial, case))


def _unknown_sizes(trial: Trial, case: Case) -> None:
    """One trace, from a layer that was built on unknown sizes, must serve two sizes."""
    unknown = free_axes(case)
    larger = resized(case, {axis: 2 * size_of(case, axis) for axis in unknown}, "at a second size")
    subject = trial.subject(case)
    symbolic = subject.symbolic_inputs(unknown)
    subject.build_on(symbolic).load()
    run = modes.traced_once(subject, symbolic)
    with trial.circumstance(f"traced for { ({k: list(v.shape) for k, v in symbolic.items()}) }"):
        for each in (case, larger):
            trial.case = subject.case = each
            run_and_compare(trial, subject, run, evaluate_derived(each), gradients=True)
        trains = case.spec.differentiable and unknown.intersection(case.first_axes[:1])
        for empty in emptied(case) if trains else ():
            with contextlib.suppress(Unsuitable):
                _trains_on_nothing(trial, subject, run, empty)


def _trains_on_nothing(trial: Trial, subject: Subject, run: Run, empty: Case) -> None:
    """A replica gets an empty batch when an epoch's last batch is short."""
    trial.case = subject.case = empty
    expected = evaluate_derived(empty)
    cotangents = random_cotangents(empty, expected, subject.policy)
    subject.restore_state()
    observed = run(empty.inputs, cotangents)
    compare_form(trial, empty, subject.policy, observed, expected)
    compare_gradients(trial, empty, subject.policy, None, observed, cotangents)
