"""Makes a case hard: by the scale of its values, and by its shape."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from layers_conform.cases.case import Case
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
    batch = {axis: 0 for axis in case.first_axes[:1] if axis and len(case.first_axes) > 1}
    for note, sizes in (("with axes of size 1", free), ("with an empty batch", batch)):
        # A spec's rules may not allow for these sizes.
        with contextlib.suppress(Unsuitable, ValueError, IndexError):
            if sizes:
                yield resized(case, sizes, note)
