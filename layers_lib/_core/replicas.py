"""Sums and means over a batch that replicas share.

These are the versions for one program that sees the whole batch, as under `keras.distribution` on
JAX. A backend whose replicas each run the model replaces them.
"""

import contextlib
from typing import Any

from keras import ops

from layers_lib._backends import specialized


@specialized("replicas")
def part_of_mean(total: Any, weight: Any) -> Any:
    """Returns this replica's loss for `sum(total) / sum(weight)`, or 0 if there is no weight."""
    return ops.divide_no_nan(total, weight)


@specialized("replicas")
def mean_to_add(total: Any, weight: Any) -> Any:
    """Like `part_of_mean`, for `add_loss`."""
    return ops.divide_no_nan(total, weight)


@specialized("replicas")
def part_of_sum(total: Any) -> Any:
    """Returns this replica's loss for `sum(total)`."""
    return total


@specialized("replicas")
def alone() -> Any:
    """Returns a context in which this replica's batch is the whole one, so it waits for none."""
    return contextlib.nullcontext()


@specialized("replicas")
def shape_to_plan_for(shape: Any) -> Any:
    """Returns the largest replica's shape, where all must replay the same blocks."""
    return shape


@specialized("replicas")
def is_shared(tensor: Any) -> bool:
    """Whether other replicas hold the rest of the batch."""
    return False


@specialized("replicas")
def from_each_replica(own: Any, instead: str) -> Any:
    """Stacks the replicas' matrices. Each one's gradient comes from the losses of all.

    Args:
        own: This replica's.
        instead: What users can do where the other replicas cannot be reached, for the error.
    """
    return own[None]
