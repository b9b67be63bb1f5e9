"""The logistic mixture's likelihood with its derived gradient."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from layers_lib._backends.jax.loops import fold

_BLOCK_ELEMENTS = 2**18


def scores(kernel: Any, parameters: Any, level: Any) -> Any:
    kernel = dataclasses.replace(kernel, on_cpu=jax.default_backend() == "cpu")
    return _scores(kernel, parameters.astype(kernel.wide), level)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scores(kernel: Any, parameters: Any, level: Any) -> Any:
    return kernel.score(parameters, level)[0]


@_scores.defjvp
def _tangent(kernel: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    parameters, level = primals
    count, depth = parameters.shape

    def visit(state: Any, start: Any, size: int) -> Any:
        rows = (jax.lax.dynamic_slice_in_dim(x, start, size) for x in (parameters, level))
        return state, kernel(*rows)[0]

    # On a CPU, a block's loss and gradient are found while it is in the cache.
    size = max(_BLOCK_ELEMENTS // depth, 1) if kernel.on_cpu else count
    loss, jacobian = fold(visit, (), count, size)[1]
    return loss[:, 0], (jacobian * tangents[0]).sum(1)
