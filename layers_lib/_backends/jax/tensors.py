"""Reading values in Python, and checks of data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

SHAPE_ERRORS = (ValueError, TypeError)


def is_variable(value: Any) -> bool:
    return False


def not_negative(size: Any) -> Any:
    """A size is symbolic while Keras infers shapes."""
    return jax.core.max_dim(size, 0)


def known_value(x: Any) -> Any:
    """Returns `x` as a NumPy array, or `None` while it is being traced for compiling."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    return None if value is None else np.asarray(value)


def passed(fine: Any, message: str, details: Callable[[], Sequence[Any]]) -> Any:
    """Raises `ValueError`."""
    known = known_value(fine)
    if known is not None and not known.all():
        raise ValueError(" ".join([message, *(str(known_value(each)) for each in details())]))
    return fine
