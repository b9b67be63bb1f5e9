"""Tells whether two runs gave the same, on kernels that need not repeat bit for bit."""

from collections.abc import Iterable, Sequence

import numpy as np

from layers_conform.cases.precision import FLOAT32, Policy, largest
from layers_conform.running.instance import Instance, Observed, Run
from layers_specs import Array

_RERUNS = 4


def alike(first: Sequence[Array], second: Sequence[Array], rounding: float = 0.0) -> bool:
    """Whether the arrays differ by at most `rounding`, by default a value's, of the largest."""
    if [a.shape for a in first] != [b.shape for b in second]:
        return False
    rounding = rounding or FLOAT32.value_roundings * FLOAT32.roundoff
    floats = [a for a in first if a.dtype.kind == "f"]
    tolerance = rounding * max((largest(a[np.isfinite(a)]) for a in floats), default=0.0)
    return all(
        np.allclose(a, b, 0, tolerance, True) if a.dtype.kind == "f" else np.array_equal(a, b)
        for a, b in zip(first, second, strict=True)
    )


def same_run(first: Observed, second: Observed, policy: Policy = FLOAT32) -> bool:
    """Whether outputs and gradients differ by no more than rounding explains."""
    gradients = ([*seen.gradients.values(), *seen.outputs] for seen in (first, second))
    return alike(first.outputs, second.outputs, policy.value_roundings * policy.roundoff) and alike(
        *gradients, rounding=policy.gradient_roundings * policy.roundoff
    )


class Sameness:
    """Whether two runs of a layer drew the same noise, however faint that is."""

    def __init__(self, instance: Instance, run: Run) -> None:
        reruns = set()
        for _ in range(_RERUNS):
            instance.restore_state()
            reruns.add(_output_bytes(run(instance.case.inputs, None)))
        self._outputs_repeat_exactly = len(reruns) == 1

    def __call__(self, first: Observed, second: Observed) -> bool:
        if self._outputs_repeat_exactly and _output_bytes(first) != _output_bytes(second):
            return False
        return same_run(first, second)

    def throughout(self, calls: Iterable[Observed]) -> bool:
        """Whether all are the same as the first. It stops at one that is not."""
        first = next(calls := iter(calls))
        return all(self(first, later) for later in calls)


def _output_bytes(seen: Observed) -> bytes:
    return b"".join(output.tobytes() for output in seen.outputs)
