"""Finds the axes whose size a built layer need not know."""

import contextlib

from layers_conform.cases.case import Axis, Case
from layers_conform.cases.drawing import resized, size_of
from layers_conform.cases.reference import evaluate_derived
from layers_conform.errors import Unsuitable


def free_axes(case: Case) -> set[Axis]:
    """The axes that can grow without changing the weights, the options or any other axis.

    The last axis of a float tensor holds features, and is always known.
    """
    axes = {axis for key in case.inputs for axis in case.slots[key].axes if axis}
    axes -= {axis for key in case.keys("float") for axis in case.slots[key].axes[-1:]}
    free = set()
    for axis in axes:
        with contextlib.suppress(Unsuitable, ValueError):
            larger = resized(case, {axis: 2 * size_of(case, axis)})
            evaluate_derived(larger)
            same_options = repr(larger.options) == repr(case.options)
            if same_options and known_sizes(larger, {axis}) == known_sizes(case, {axis}):
                free.add(axis)
    return free


def known_sizes(case: Case, unknown: set[Axis]) -> dict[str, list[int | None]]:
    sizes = {}
    for key, value in case.values.items():
        axes = case.slots[key].axes or (None,) * value.ndim
        sizes[key] = [None if a in unknown else n for a, n in zip(axes, value.shape, strict=True)]
    return sizes
