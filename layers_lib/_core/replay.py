"""What every backend's recomputation has in common: its errors, its guard and its measure."""

import dataclasses
import weakref
from typing import Any

from keras import ops

from layers_lib._core.tensors import largest, nan_unless, passed

_SMALLEST_ROW = 1e-3  # Of the mean square. A smaller row's error counts as if it were this large.


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The bytes that one block needs.

    Attributes:
        inputs: Those of its inputs.
        kept: What it holds from its forward pass to its backward pass, inputs included.
        peak: The most that it holds during either pass, gradients included.
    """

    inputs: int
    kept: int
    peak: int


def refusal(fault: str, fix: str) -> ValueError:
    """Returns the error for a block that cannot be run again with the same result."""
    return ValueError(f"The wrapped `fn` or `layer` cannot be recomputed: it {fault}. {fix}")


def changed_between_passes(difference: str) -> ValueError:
    """Returns the error for a block whose replay did not do what its first pass did."""
    return refusal(
        f"did something else when it ran again for the gradient (it {difference})",
        "It depends on Python state that has changed, such as `np.random`, a cache, a counter or "
        "the contents of a list, a `tf.Variable` or another object. Pass what changes as an "
        "argument, and draw noise from `keras.random`.",
    )


def one_if_recovered(error: Any, exact: Any, tolerance: float) -> Any:
    """Checks what a reversible stack recovered, and returns a factor for its gradients.

    It weighs each position alike, since a norm makes the most of a small one.
    """
    error, exact = ops.stop_gradient(error), ops.stop_gradient(exact)
    top = largest(ops.abs(exact))  # Keeps the squares in range.
    errors, sizes = (ops.mean(ops.square(ops.divide_no_nan(x, top)), -1) for x in (error, exact))
    floor = _SMALLEST_ROW * ops.mean(sizes)
    relative = ops.sqrt(ops.mean(ops.divide_no_nan(errors, sizes + floor)))
    message = (
        "`ReversibleStack` cannot recover the inputs of its `blocks` well enough for a right "
        "gradient, since they magnify rounding errors. Normalize their inputs, or give a smaller "
        f"`store_every`; 1 is always exact. The relative error may be {tolerance:.1g}, and is"
    )
    # What overflowed in the forward pass is left to show itself, as loss scaling needs.
    # Not `~(relative > tolerance)`, which TensorFlow's graph optimizer turns into `<=`.
    holds = passed(ops.isnan(relative) | (relative <= tolerance), message, lambda: [relative])
    return nan_unless(holds, ops.ones((), "float32"))


class LiveBytes:
    """Counts the bytes of the allocations that are alive, and the most that ever were."""

    def __init__(self) -> None:
        self.live = self.peak = 0

    def count(self, owner: Any, size: int) -> None:
        """Counts `size` until `owner` is freed."""
        weakref.finalize(owner, self._change, -size)
        self._change(size)

    def _change(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)
