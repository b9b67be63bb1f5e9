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
from layers_lib._core.tensors import as_tensor, nan_unless, passed
from layers_lib.normalization._moments import own_moments, pooled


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

    def measured() -> Any:
        values, mask = outputs()
        return own_moments(ops.cast(values, like.dtype), mask, like.shape[0])

    own = measured() if wanted is True else ops.cond(wanted, measured, lambda: nothing)
    return pooled(ops.stop_gradient(own), "give `WeightNorm` `data_init=False`")


@specialized("loops")
def only_if_set(flag: Any, inputs: Any, message: str) -> Any:
    """Returns `inputs` if the variable `flag` is not 0."""
    return with_mask(nan_unless(passed(as_tensor(flag) != 0, message), inputs), get_mask(inputs))
