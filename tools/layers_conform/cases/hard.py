"""Makes a case hard: by the scale of its values, and by its shape."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from layers_conform.cases.case import Axis, Case
from layers_conform.cases.drawing import resized
from layers_conform.errors import Unsuitable
from layers_specs import Array

_HARD_VALUES: dict[str, Callable[[Array], Array]] = {
    "a large mean": lambda x: x + 1e3,
    "a small scale": lambda x: x * 1e-3,
    "a tiny scale": lambda x: x * 1e-12,
    "a large scale": lambda x: x * 300,
    "a huge scale": lambda x: x * 1e12,
    "constant rows": lambda x: np.broadcast_to(x[..., :1], x.shape) if x.ndim else x,
    "zeros": np.zeros_like,
}


def harder_values(case: Case) -> Iterator[Case]:
    """Alters each float argument in turn."""
    for argument in case.spec.tensors:
        keys = [key for key in case.keys("float") if case.slots[key].argument == argument]
        if keys and argument not in case.spec.declared.bounded:
            for note, harden in _HARD_VALUES.items():
                values = {key: np.array(harden(case.values[key])) for key in keys}
                yield case.with_values(values, f"with {note} in {argument}")


def harder_shapes(case: Case) -> Iterator[Case]:
    axes = {axis for key in case.inputs for axis in case.slots[key].axes if axis}
    free = {axis: 1 for axis in axes if axis[0] not in case.rules}
    yield from _resized_if_allowed(case, free, "with axes of size 1")
    yield from emptied(case)


def emptied(case: Case) -> Iterator[Case]:
    """Yields the case with an empty batch, if it has a batch."""
    batch = {axis: 0 for axis in case.first_axes[:1] if axis and len(case.first_axes) > 1}
    return _resized_if_allowed(case, batch, "with an empty batch")


def _resized_if_allowed(case: Case, sizes: dict[Axis, int], note: str) -> Iterator[Case]:
    with contextlib.suppress(Unsuitable, ValueError, IndexError):
        if sizes:
            yield resized(case, sizes, note)
