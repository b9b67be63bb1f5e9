"""How a result varies with its inputs, which tells a small result from terms that cancel."""

import contextlib
from collections.abc import Callable

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import another_batch
from layers_conform.errors import Unsuitable
from layers_specs import Array

_OTHER_DRAWS = 3
# A reference's result below this many of its roundings is itself rounding.
NOISE = 1e3


def on_other_values(case: Case, quantity: Callable[[Case], Array]) -> list[Array]:
    """What `quantity` is when the float inputs are drawn again, where they can be."""
    found = []
    with contextlib.suppress(Unsuitable, ValueError, IndexError, KeyError):
        for step in range(1, _OTHER_DRAWS + 1):
            other = another_batch(case, step)
            if any(other.values[key].shape != value.shape for key, value in case.inputs.items()):
                break
            found.append(np.nan_to_num(quantity(case.with_values(other.pick("float")))))
    return found
