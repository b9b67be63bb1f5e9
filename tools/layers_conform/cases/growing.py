"""Grows a case along one axis, or a few at once."""

import itertools
import math
from collections.abc import Collection, Sequence

from layers_conform.cases.case import Axis, Case
from layers_conform.cases.drawing import resized, size_of
from layers_conform.cases.precision import FLOAT32
from layers_conform.errors import Unsuitable


def growing_axes(case: Case, pinned: Collection[str]) -> list[Axis]:
    """The inputs' axes and the options that are widths, apart from the names in `pinned`."""
    spec = case.spec
    counts = {n for p in spec.tensors.values() if p.count for n in p.count.names}
    given = {case.slots[key].argument for key in case.inputs}
    patterns = [p for name, p in spec.tensors.items() if name in given]
    names = [n for p in patterns for d in p.dimensions for n in d.names]
    names += [name for name in case.drawn if " axis " in name]  # Those of `_` and `...`.
    names += [name for name in spec.options if not spec.is_stand_in and _is_a_width(case, name)]
    axes: list[Axis] = []
    for name in dict.fromkeys(names):
        value = case.names.get(name)
        if name not in pinned and name not in counts and value:
            places = range(len(value)) if isinstance(value, tuple | list) else [None]
            axes += [(name, place) for place in places]
    return [axis for axis in axes if size_of(case, axis)]


def _is_a_width(case: Case, option: str) -> bool:
    """Whether an option is the size of an output's axis, or of a vector or matrix of weights."""
    value, returns = case.names[option], case.spec.returns
    if type(value) is not int or value < 1:
        return False
    if returns and any(option in dimension.names for dimension in returns.dimensions):
        return True
    if not any(w.ndim <= 2 and value in w.shape for w in case.weights.values()):
        return False
    try:
        wider = derived(case, {(option, None): 2 * value}).weights
    except Unsuitable:
        return False
    return wider.keys() == case.weights.keys() and any(
        weight.ndim <= 2 and 2 * value in weight.shape and weight.shape != case.weights[name].shape
        for name, weight in wider.items()
    )


def label(axis: Axis) -> str:
    name, place = axis
    return name if place is None else f"{name}[{place}]"


def derived(case: Case, sizes: dict[Axis, int], note: str = "") -> Case:
    """Like `resized`, for sizes that the spec's rules may not allow for."""
    try:
        return resized(case, sizes, note)
    except (ValueError, IndexError) as error:
        raise Unsuitable(f"The spec's rules refuse the size: {error}") from error


def with_a_small_batch(case: Case) -> Case:
    """Two examples show all that more would, at less cost."""
    batch = case.first_axes[0] if len(case.first_axes) > 1 else None
    if batch is None or batch[0] in case.rules or size_of(case, batch) <= 2:
        return case
    small = derived(case, {batch: 2})
    return small.replace(rules=case.rules, drawn={**case.drawn, batch[0]: small.names[batch[0]]})


def grown(case: Case, axis: Axis, size: int) -> Case:
    """Returns `case` with about `size` entries on `axis`, and with results of the usual scale."""
    return grown_together(case, [axis], size)


def grown_together(case: Case, axes: Sequence[Axis], size: int) -> Case:
    sizes = {axis: _fitting_size(case, axis, size) for axis in axes}
    words = ", ".join(f"{label(axis)}={each}" for axis, each in sizes.items())
    large = derived(case, sizes, f"with {words}")
    factor = max(each / size_of(case, axis) for axis, each in sizes.items())
    # Or a sum over many features would saturate whatever follows it, and hide a fault.
    scaled = {
        key: weight / math.sqrt(factor)
        for key, weight in large.pick("weight").items()
        if key in case.values and weight.shape[:-1] != case.values[key].shape[:-1]
    }
    return FLOAT32.rounded(large.with_values(scaled))


def _fitting_size(case: Case, axis: Axis, size: int) -> int:
    small = size_of(case, axis)
    probe = derived(case, {axis: 16 * small})
    longest = max((max(value.shape, default=1) for value in probe.inputs.values()), default=1)
    if longest > 64 * small:  # Another axis grows as its square, so that one gets the size.
        size = max(round(16 * small * math.sqrt(size / longest)), small)
    if axis[0] in case.rules:  # The rule may keep it divisible, as by a number of groups.
        fills_blocks = size.bit_count() == 1 and math.lcm(size, small) <= 3 * size
        size = math.lcm(size, small) if fills_blocks else (size // small | 1) * small
    return size


def covering_triples(axes: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    """Returns a few groups of up to three axes, such that any two axes share a group."""
    left, groups = set(itertools.combinations(axes, 2)), []
    while left:
        groups.append(
            max(
                itertools.combinations(axes, min(len(axes), 3)),
                key=lambda group: len(left.intersection(itertools.combinations(group, 2))),
            )
        )
        left -= set(itertools.combinations(groups[-1], 2))
    return groups


def has_the_same_weights(case: Case, other: Case) -> bool:
    shapes = ([weight.shape for weight in each.weights.values()] for each in (case, other))
    return next(shapes) == next(shapes) and repr(case.options) == repr(other.options)
