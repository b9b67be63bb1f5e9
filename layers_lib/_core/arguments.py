"""Checks of users' arguments. Each error names the argument, the value and the fix."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _bounds(minimum: float | None, maximum: float | None) -> str:
    if minimum is None:
        return "" if maximum is None else f" of at most {maximum}"
    return f" of at least {minimum}" if maximum is None else f" from {minimum} to {maximum}"


def _within(value: Any, minimum: float | None, maximum: float | None) -> bool:
    return (minimum is None or value >= minimum) and (maximum is None or value <= maximum)


def whole_number(
    name: str, value: Any, *, minimum: int | None = None, maximum: int | None = None
) -> int:
    """Returns `value` as an `int`. Config files give `3.0` and NumPy gives `np.int64(3)`."""
    if not (_is_number(value) and value == int(value) and _within(value, minimum, maximum)):
        raise ValueError(
            f"`{name}` must be a whole number{_bounds(minimum, maximum)}. "
            f"Received: {name}={value!r}"
        )
    return int(value)


def real_number(
    name: str, value: Any, *, minimum: float | None = None, maximum: float | None = None
) -> float:
    """Returns `value` as a finite `float`."""
    if not (_is_number(value) and _within(value, minimum, maximum)):
        raise ValueError(
            f"`{name}` must be a finite number{_bounds(minimum, maximum)}. "
            f"Received: {name}={value!r}"
        )
    return float(value)


def boolean(name: str, value: Any) -> bool:
    """Returns `value` as a `bool`, refusing such truthy mistakes as `"false"`."""
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def option(name: str, value: Any, options: Sequence[str]) -> str:
    """Returns `value` in lower case, which must be one of `options`."""
    if not (isinstance(value, str) and value.lower() in options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{name}` must be one of {listed}. Received: {name}={value!r}")
    return value.lower()
