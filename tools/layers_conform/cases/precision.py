"""Dtype policies, and tolerances that follow from a dtype and a case's conditioning."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from layers_conform.cases.case import Case
from layers_specs import Array

_LARGER_CHANGES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclasses.dataclass(frozen=True)
class Policy:
    """A dtype to compute in, and how many roundings a correct implementation may lose in it.

    Attributes:
        name: Keras's name for it.
        may_narrow: Whether the target may compute in float32 inside, as most kernels do.
        throughout: Whether the target's own casts to float32 are overruled, where they can be.
    """

    name: str
    compute_dtype: str
    value_roundings: float
    gradient_roundings: float
    may_narrow: bool = False
    throughout: bool = False

    @property
    def numpy_dtype(self) -> Any:
        return np.dtype(getattr(ml_dtypes, self.compute_dtype, self.compute_dtype))

    @property
    def wide_dtype(self) -> str:
        return "float64" if self.compute_dtype == "float64" else "float32"

    @property
    def _limits(self) -> Any:
        return ml_dtypes.finfo(np.float32 if self.may_narrow else self.numpy_dtype)

    @property
    def roundoff(self) -> float:
        return float(self._limits.eps) / 2

    @property
    def largest(self) -> float:
        return float(self._limits.max)

    @property
    def smallest_step(self) -> float:
        """Below this, results may be flushed to zero."""
        return float(self._limits.smallest_normal)

    @property
    def spacing_at_zero(self) -> float:
        return float(self._limits.smallest_subnormal)

    def rounded(self, case: Case) -> Case:
        """Gives `case` values that the compute dtype holds exactly, using all of its digits."""
        if self.compute_dtype == "float64":
            # Values that fit float32 would hide a detour through it.
            return case.mapped(lambda value: value * (1 - 1e-9 / 3), "float", "weight", "state")
        with np.errstate(over="ignore"):
            return case.mapped(
                lambda value: value.astype(self.numpy_dtype).astype(np.float64),
                *("float", "weight", "state"),
            )


# Gradients get more: their terms cancel, as a norm's do, in ways that no perturbation shows.
FLOAT32 = Policy("float32", "float32", 32, 1024)
FLOAT64 = Policy("float64", "float64", 64, 4096)
NARROWED_FLOAT64 = Policy("float64", "float64", 32, 1024, may_narrow=True)
ALL_FLOAT64 = dataclasses.replace(FLOAT64, throughout=True)
MIXED_FLOAT16 = Policy("mixed_float16", "float16", 8, 32)
MIXED_BFLOAT16 = Policy("mixed_bfloat16", "bfloat16", 8, 16)


def largest(array: Any) -> float:
    return float(np.max(np.abs(array), initial=0.0))


def magnitude(case: Case, expected: Array) -> float:
    """The scale of the numbers that a result passed through, even if it cancels to nothing."""
    inputs = max(map(largest, case.pick("float").values()), default=1.0)
    return max(largest(expected), min(inputs, 1.0))


def unbroadcast(case: Case) -> Case:
    """Repeats each float tensor along the axes that broadcast, so that each use rounds by itself.

    A bias that is the same for all keys changes no softmax, and yet adding it loses digits.
    """
    repeated = {}
    for name, value in case.pick("float").items():
        axes = case.spec.tensors[name].dimensions if name in case.spec.tensors else []
        if any(axis.broadcasts for axis in axes) and all(axis.is_name for axis in axes):
            sizes = [size for axis in axes for size in axis.evaluate(case.names)]
            if all(size in (1, full) for size, full in zip(value.shape, sizes, strict=False)):
                repeated[name] = value * np.ones(sizes)
    return case.with_values(repeated)


def _perturbed(case: Case, size: float, count: int) -> Iterator[Case]:
    """Yields copies of `case` whose every float is off by up to `size`, relatively."""
    for index in range(count):
        rng, signed = case.rng(f"perturbation {size} {index // 2}"), size * (-1) ** index
        yield case.with_values(
            {
                key: np.asarray(value * (1 + signed * rng.uniform(-1, 1, value.shape)))
                for key, value in case.pick("float", "weight", "state").items()
            }
        )


def sensitivity(case: Case, roundoff: float, quantity: Callable[[Case], Any]) -> float:
    """How far `quantity` moves when the case's floats are off by a few roundings.

    Larger changes count too, scaled down in proportion. The norm of two close numbers is flat
    where it stands, yet flips nearby, and every implementation of it feels that.
    """
    exact = np.asarray(quantity(case), np.float64)

    def move(size: float, count: int) -> float:
        moves = [largest(quantity(nearby) - exact) for nearby in _perturbed(case, size, count)]
        return max((each for each in moves if np.isfinite(each)), default=0.0)

    few = 4 * roundoff
    farther = [size for size in _LARGER_CHANGES if size > 4 * few]
    return max([move(few, 8), *(min(move(s, 4), 2 * largest(exact)) * few / s for s in farther)])
