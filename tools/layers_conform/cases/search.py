"""Uses Hypothesis to pick a few varied cases, and to shrink one that fails."""

import contextlib
from collections.abc import Callable

import hypothesis
from hypothesis import strategies as st

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import VARIANT

_MOST_SHRINKING_STEPS = 60


class _StillFails(Exception):
    pass


class Search:
    """A repeatable pool of cases."""

    def __init__(self, strategy: st.SearchStrategy[Case], seed: int, size: int) -> None:
        self._strategy, self._seed, self._size = strategy, seed, size

    def varied(self, count: int, where: Callable[[Case], bool]) -> list[Case]:
        """Returns up to `count` cases, each chosen to show the most that earlier ones did not.

        Hypothesis starts from the simplest cases, which show least, and running one can take a
        second. So the pool is drawn first and only the chosen few are run.
        """
        pool: list[Case] = []
        self._explore(pool.append, hypothesis.Phase.generate)
        features = {case: _features(case) for case in pool if where(case)}
        uses: dict[str, int] = {}
        chosen: list[Case] = []
        while features and len(chosen) < count:
            best = max(
                features,
                key=lambda c: _substance(c) * sum(0.25 ** uses.get(f, 0) for f in features[c]),
            )
            chosen.append(best)
            for feature in features.pop(best):
                uses[feature] = uses.get(feature, 0) + 1
        return chosen

    def shrink(self, failing: Case, fails: Callable[[Case], bool]) -> Case:
        """Returns the smallest case found, from `failing`, for which `fails` holds."""
        verdicts: dict[str, bool] = {}
        smallest = [failing]

        def attempt(case: Case) -> None:
            identity = repr(case.drawn)
            if not verdicts:  # The same seed draws the same pool: skip ahead to `failing`.
                if identity != repr(failing.drawn):
                    return
                verdicts[identity] = True
            if identity not in verdicts:
                verdicts[identity] = len(verdicts) <= _MOST_SHRINKING_STEPS and fails(case)
            if verdicts[identity]:
                smallest.append(case)
                raise _StillFails

        with contextlib.suppress(_StillFails):
            self._explore(attempt, hypothesis.Phase.generate, hypothesis.Phase.shrink)
        return smallest[-1]

    def _explore(self, visit: Callable[[Case], None], *phases: hypothesis.Phase) -> None:
        @hypothesis.seed(self._seed)
        @hypothesis.settings(
            max_examples=self._size,
            phases=phases,
            database=None,
            deadline=None,
            derandomize=False,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(self._strategy)
        def explore(case: Case) -> None:
            visit(case)

        explore()


def _features(case: Case) -> list[str]:
    features = [
        f"{name}={value!r}"
        for name, value in case.drawn.items()
        if name != VARIANT and name not in case.options
    ]
    for name, value in case.options.items():
        features.append(f"{name}={value!r}")
        if repr(value) != repr(case.spec.options[name].default):
            features.append(f"{name} is not the default")
    features += [f"{key} has rank {value.ndim}" for key, value in case.inputs.items()]
    return [*features, "any case"]


def _substance(case: Case) -> float:
    """Favours cases with few axes of size 1, along which most mistakes make no difference."""
    sizes = [size for value in case.inputs.values() for size in value.shape]
    return 1.0 - 0.4 * sum(size == 1 for size in sizes) / max(len(sizes), 1)
