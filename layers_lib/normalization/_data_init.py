"""The statistics of a layer's outputs over its first batch."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

from keras import ops

from layers_lib._backends import specialized
from layers_lib._backends.private_keras.attachments import get_mask
from layers_lib._core.masks import with_mask
from layers_lib._core.replicas import from_each_replica
from layers_lib._core.shapes import shape_of
from layers_lib._core.tensors import as_tensor, leading, nan_unless, passed


def all_steps(inputs: Any, mask: Any, depth: int) -> tuple[Any, Any]:
    """Returns the steps that `depth` nested `TimeDistributed`s take, and their mask, as a batch."""

    def merged(x: Any) -> Any:
        sizes = ops.shape(x)
        return ops.reshape(
            x, [functools.reduce(operator.mul, sizes[: depth + 1]), *sizes[depth + 1 :]]
        )

    return merged(inputs), None if mask is None else merged(mask)


@specialized("loops")
def outside_the_loop(inputs: Any) -> Any:
    """Returns a context for ops that are to run once, before a traced loop over `inputs`."""
    return contextlib.nullcontext()


def pooled_moments(
    wanted: Any, outputs: Callable[[], tuple[Any, Any]], like: Any
) -> tuple[Any, Any, Any]:
    """Returns each unit's count, mean and variance over all replicas, or zeros unless `wanted`.

    Args:
        wanted: A boolean tensor, equal on all replicas.
        outputs: Returns the values, with the units last, and their mask or `None`.
        like: A vector with an entry for each unit, in the dtype to use.
    """
    nothing = ops.stack([ops.zeros_like(like)] * 3)
    branches = lambda: _moments(*outputs(), like), lambda: nothing
    own = branches[0]() if wanted is True else ops.cond(wanted, *branches)
    counts, means, variances = ops.unstack(from_each_replica(ops.stop_gradient(own)), 3, axis=1)
    count = ops.sum(counts, 0)
    shares = counts / ops.maximum(count, 1)
    mean = ops.sum(shares * means, 0)
    return count, mean, ops.sum(shares * (variances + ops.square(means - mean)), 0)


def _moments(values: Any, mask: Any, like: Any) -> Any:
    values = ops.cast(values, like.dtype)
    real = ops.ones_like(values[..., :1], "bool")
    if mask is not None:
        real = real & leading("mask", ops.cast(mask, "bool"), shape_of(values))

    def total(x: Any) -> Any:
        return ops.sum(ops.where(real, x, 0), list(range(values.ndim - 1)))

    count = total(ops.ones_like(values))
    mean = total(values) / ops.maximum(count, 1)
    # This takes out the first sum's rounding.
    mean = mean + total(values - mean) / ops.maximum(count, 1)
    variance = total(ops.square(values - mean)) / ops.maximum(count, 1)
    return ops.reshape(ops.stack([count, mean, variance]), [3, like.shape[0]])


@specialized("loops")
def only_if_set(flag: Any, inputs: Any, message: str) -> Any:
    """Returns `inputs` if the variable `flag` is not 0."""
    return with_mask(nan_unless(passed(as_tensor(flag) != 0, message), inputs), get_mask(inputs))
