"""Tells whether two runs gave the same, on kernels that need not repeat bit for bit."""

from collections.abc import Iterable, Sequence

import numpy as np

from layers_conform.cases.precision import FLOAT32, Policy, largest
from layers_conform.seam.subject import Observed, Run, Subject
from layers_conform.trial import Trial
from layers_specs import Array

_RERUNS = 4
_OF_VALUES = FLOAT32.value_roundings * FLOAT32.roundoff


def alike(first: Sequence[Array], second: Sequence[Array], rounding: float = _OF_VALUES) -> bool:
    """Whether the arrays differ by at most `rounding` times the largest float among them."""
    if [a.shape for a in first] != [b.shape for b in second]:
        return False
    floats = []
    for a, b in zip(first, second, strict=True):
        if a.dtype.kind in "fV":  # NumPy takes bfloat16 for raw bytes.
            floats.append((a.astype(float), b.astype(float)))
        elif not np.array_equal(a, b):
            return False
    size = max((largest(a[np.isfinite(a)]) for a, _ in floats), default=0.0)
    return all(np.allclose(a, b, 0, rounding * size, equal_nan=True) for a, b in floats)


def same_run(first: Observed, second: Observed, policy: Policy = FLOAT32) -> bool:
    """Whether outputs and gradients differ by no more than rounding explains."""
    if not alike(first.outputs, second.outputs, policy.value_roundings * policy.roundoff):
        return False
    # A gradient that cancels to nothing still rounds at the scale of the outputs.
    ours, theirs = ([*seen.gradients.values(), *seen.outputs] for seen in (first, second))
    return alike(ours, theirs, policy.gradient_roundings * policy.roundoff)


class Sameness:
    """Whether two runs of a layer drew the same noise, however faint that is."""

    def __init__(self, subject: Subject, run: Run) -> None:
        reruns = set()
        for _ in range(_RERUNS):
            subject.restore_state()
            reruns.add(_output_bytes(run(subject.case.inputs, None)))
        self._outputs_repeat_exactly = len(reruns) == 1

    def __call__(self, first: Observed, second: Observed) -> bool:
        if self._outputs_repeat_exactly and _output_bytes(first) != _output_bytes(second):
            return False
        return same_run(first, second)

    def throughout(self, calls: Iterable[Observed]) -> bool:
        """Whether all are the same as the first. It stops at one that is not."""
        first = next(calls := iter(calls))
        return all(self(first, later) for later in calls)


def require_same_run(trial: Trial, found: Observed, due: Observed) -> None:
    for output, wanted in zip(found.outputs, due.outputs, strict=True):
        require_close(trial, "The output", output, wanted)
    masks = zip(found.masks, due.masks, strict=True)
    trial.require(all(np.array_equal(*pair) for pair in masks), "The mask differs.")  # type: ignore[arg-type]
    for key, wanted in due.state.items():
        require_close(trial, f"After the call, {key}", found.state[key], wanted)
    for key, wanted in due.gradients.items():
        require_close(trial, f"The gradient for {key}", found.gradients[key], wanted)


def require_close(trial: Trial, what: str, found: Array, due: Array) -> None:
    """Not bit for bit, since a device may add in any order. Masked outputs may be anything."""
    due = due.astype(float)
    finite = np.isfinite(due)
    tolerance = FLOAT32.gradient_roundings * FLOAT32.roundoff * max(largest(due[finite]), 1.0)
    trial.close(what, found, due, tolerance, where=finite)


def _output_bytes(seen: Observed) -> bytes:
    return b"".join(output.tobytes() for output in seen.outputs)
