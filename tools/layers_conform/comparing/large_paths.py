"""Takes a check that is cheap at any size onto the paths that kernels keep for large inputs."""

from collections.abc import Callable

from layers_conform.cases.case import Case
from layers_conform.cases.growing import growing_axes, grown_together, with_a_small_batch
from layers_conform.cases.reference import evaluate_derived
from layers_conform.trial import Trial

_SIZE = 128


def for_a_large_case(trial: Trial, body: Callable[[Case], None]) -> None:
    """Runs `body` on one case whose first input has two large last axes, if the target takes it."""

    def on_large(case: Case) -> None:
        case = with_a_small_batch(case)
        free = growing_axes(case, trial.pinned)
        if not (axes := [axis for axis in case.first_axes if axis and axis in free][-2:]):
            return
        try:
            large = grown_together(case, axes, _SIZE)
            evaluate_derived(large)
            trial.loaded(large).run(large.inputs, None)
        except Exception:  # Whether it may refuse that size is for `sizes` to say.
            return
        trial.case = large
        body(large)

    if trial.thorough and not trial.is_library:
        trial.for_cases(1, on_large, shrink=False)
