"""A two-sample test: were these arrays drawn from the same joint distribution as those?

Its bounds are Hoeffding's and the Dvoretzky-Kiefer-Wolfowitz one, so they hold for any
distribution, discrete or not.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from layers_specs import Array

# Arrays by name, with one draw in each row.
Samples = Mapping[str, Array]

_FALSE_ALARMS = 1e-6
_MOST_ELEMENTS = 48


@dataclasses.dataclass(frozen=True)
class Gap:
    """The difference between the two samples in one probability, and what chance allows."""

    what: str
    size: float
    bound: float


def widest_gap(actual: Samples, expected: Samples, slack: float) -> Gap:
    """Compares marginals, summaries, and the dependence between elements and between draws.

    Values within `slack` of one that the reference drew count as that value.
    """
    labels: list[str] = []
    ranks: list[tuple[Array, Array]] = []
    marginals: dict[str, tuple[Array, Array]] = {}
    for name in expected:
        ours, theirs = (np.reshape(s[name], (len(s[name]), -1)) for s in (actual, expected))
        if not theirs.size:
            continue
        columns = [_ranked(a, b, slack) for a, b in zip(ours.T, theirs.T, strict=True)]
        ours, theirs = (np.stack(side, axis=1) for side in zip(*columns, strict=True))
        marginals[f"the level of {name}"] = (ours.mean(1), theirs.mean(1))
        marginals[f"the spread of {name}"] = (abs(ours - 0.5).mean(1), abs(theirs - 0.5).mean(1))
        marginals[f"the extremes of {name}"] = (abs(ours - 0.5).max(1), abs(theirs - 0.5).max(1))
        for index in range(0, len(columns), math.ceil(len(columns) / _MOST_ELEMENTS)):
            labels.append(f"{name}.flat[{index}]")
            ranks.append(columns[index])
    if not ranks:
        return Gap("the distribution of nothing", 0.0, 1.0)
    marginals |= dict(zip(labels, ranks, strict=True))
    gaps = [
        _gap(f"the distribution of {what}", _kolmogorov(a, b), len(a), len(b), len(marginals))
        for what, (a, b) in marginals.items()
    ]
    ours, theirs = (np.sign(np.stack(side, axis=1) - 0.5) for side in zip(*ranks, strict=True))
    for lag, when in enumerate(("", " on the next call")):
        differences = abs(_agreement(ours, lag) - _agreement(theirs, lag))
        row, column = np.unravel_index(differences.argmax(), differences.shape)
        what = f"the dependence between {labels[row]} and {labels[column]}{when}"
        counts = (len(ours) // (lag + 1), len(theirs) // (lag + 1))
        gaps.append(_gap(what, float(differences.max()), *counts, differences.size))
    return max(gaps, key=lambda gap: gap.size / gap.bound)


def gap_from_uniform(ranks: Array) -> Gap:
    """Compares values that should be uniform on [0, 1] with that distribution."""
    size = _kolmogorov(ranks, (np.arange(len(ranks)) + 0.5) / len(ranks))
    return _gap("the distribution", size, len(ranks), 4 * len(ranks), 1)


def _ranked(ours: Array, theirs: Array, slack: float) -> tuple[Array, Array]:
    """Maps both samples to their mid-rank, from 0 to 1, in the two pooled."""
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    known = np.unique(theirs)
    nearest = known[np.searchsorted((known[1:] + known[:-1]) / 2, ours)]
    ours = np.where(abs(ours - nearest) <= slack, nearest, ours)
    pooled = np.sort(np.concatenate([ours, theirs]))

    def rank(values: Array) -> Array:
        below, through = (np.searchsorted(pooled, values, side) for side in ("left", "right"))
        return (below + through) / (2 * len(pooled))

    return rank(ours), rank(theirs)


def _kolmogorov(ours: Array, theirs: Array) -> float:
    ours, theirs = np.sort(ours.round(12)), np.sort(theirs.round(12))
    points = np.concatenate([ours, theirs])
    below_ours, below_theirs = (
        np.searchsorted(s, points, "right") / len(s) for s in (ours, theirs)
    )
    return float(abs(below_ours - below_theirs).max())


def _agreement(signs: Array, lag: int) -> Array:
    """How often each pair of elements lies on the same side of its median."""
    count = len(signs) // (lag + 1)
    first, second = signs[:: lag + 1][:count], signs[lag :: lag + 1][:count]
    return np.asarray((1 + first.T @ second / count) / 2)


def _gap(what: str, size: float, ours: int, theirs: int, tests: int) -> Gap:
    bound = math.sqrt(math.log(2 * tests / _FALSE_ALARMS) / 2 * (1 / ours + 1 / theirs))
    return Gap(what, size, bound)
