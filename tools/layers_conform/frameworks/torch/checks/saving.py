"""Checks that a module is the same after `state_dict`, and after a copy."""

import copy
import io
from typing import Any

import torch

from layers_conform.cases.case import Case
from layers_conform.comparing.copies import require_same_behaviour
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if not trial.is_keras:
        trial.for_cases(3, lambda case: _stored(trial, case))


quick_part = check


def _stored(trial: Trial, case: Case) -> None:
    original = trial.loaded(case)
    # A call may move its state, and may leave a tensor on it that cannot be copied.
    original.run(case.inputs, None)
    original.remember_state()
    with trial.circumstance("after `load_state_dict`, in a module made with another seed"):
        file = io.BytesIO()
        torch.save(original.object.state_dict(), file)
        other = _made_with_another_seed(trial, case)
        other.object.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        _require_same(trial, original, other, other.object)
    with trial.circumstance("after `copy.deepcopy`"):
        original.restore_state()
        copied = copy.deepcopy(original.object)
        _require_same(trial, original, trial.subject(case), copied)


def _made_with_another_seed(trial: Trial, case: Case) -> Any:
    other = trial.subject(case)
    other.remake(other.seed + 1)
    return other.build()


def _require_same(trial: Trial, original: Any, other: Any, module: Any) -> None:
    """Both draw the same noise, which is no part of a module."""
    for each in (original, other):
        each.seed = 0
        each.reseed()
    other.adopt(module)
    require_same_behaviour(trial, original, other)
