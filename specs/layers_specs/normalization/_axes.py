"""The arguments that layer and root mean square normalization share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Shape, choice

Axis = int | Sequence[int]


def sorted_axes(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(sorted(int(a) % rank for a in np.atleast_1d(axis)))


def normalized_sizes(dims: Shape, axis: Axis) -> Shape:
    return tuple(dims[a] for a in sorted_axes(axis, len(dims)))


def any_axes(rank: int, lowest: int) -> st.SearchStrategy[Axis]:
    one = st.integers(lowest, rank - 1).flatmap(lambda a: choice(a, a - rank))
    several = st.lists(one, min_size=1, unique_by=lambda a: a % rank)
    return st.just(-1) | one | several.flatmap(lambda axes: choice(tuple(axes), axes))


BAD_EPSILONS = [{"epsilon": -1e-6}, {"epsilon": float("nan")}]


BAD_AXES: list[dict[str, Any]] = [
    {"axis": 7},
    {"axis": -8},
    {"axis": (-1, -1)},
    {"axis": ()},
    {"axis": 0.5},
    {"axis": (-1, 0.5)},
]
