"""Sorts rows by their experts into equal blocks, so that shapes do not depend on the routing.

Each expert's rows fill whole blocks, the last one padded with zeros, and each block is multiplied
by one expert's kernel.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras import ops

from layers_lib._backends import backend
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.shapes import greater, lesser, with_shape
from layers_lib._core.tensors import product

_BLOCKS_FOR_AN_EXPERT = 4  # At an even load. The padding then adds a quarter.
_FEWEST_ROWS, _MOST_ROWS = 8, 512


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """Where each assignment of a row to an expert goes.

    Attributes:
        slots: `[rows, top_k]`. Its place among the rows of all blocks.
        sources: `[blocks, size]`. The row in each place, or one past the last.
        owners: `[blocks]`. The expert of each block.
    """

    slots: Any
    sources: Any
    owners: Any

    @classmethod
    def of(cls, chosen: Any, experts: int) -> "Dispatch":
        """`chosen` is `[rows, top_k]`, each an expert's number."""
        rows, top_k = ops.shape(chosen)
        total, flat = rows * top_k, ops.reshape(chosen, [-1])
        size = lesser(total // (_BLOCKS_FOR_AN_EXPERT * experts), _MOST_ROWS)
        size = greater(lesser(greater(size, _FEWEST_ROWS), rows), 1)
        blocks = greater((total + lesser(experts, total) * (size - 1)) // size, 1)

        is_its = ops.cast(flat[:, None] == ops.arange(experts, dtype="int32"), "int32")
        needed = (ops.sum(is_its, 0) + (size - 1)) // size
        stops = ops.cumsum(needed)
        slots = ops.sum(is_its * ((stops - needed) * size + ops.cumsum(is_its, 0) - 1), 1)
        is_past = ops.arange(blocks, dtype="int32")[:, None] >= stops[:-1]
        # Counted from the end, so that an empty place, which adds up to 0, is one past the last.
        from_the_end = ops.arange(total, dtype="int32") // top_k - rows
        sources = ops.scatter(slots[:, None], from_the_end, [blocks * size]) + rows
        return cls(
            ops.reshape(slots, [rows, top_k]),
            ops.reshape(sources, [blocks, size]),
            ops.sum(ops.cast(is_past, "int32"), 1),
        )

    def sent(self, x: Any) -> Any:
        """`[rows, depth]` as `[blocks, size, depth]`."""
        return ops.take(ops.pad(x, [[0, 1], [0, 0]]), self.sources, axis=0)

    def returned(self, blocks: Any) -> Any:
        """`[blocks, size, depth]` as `[rows, top_k, depth]`."""
        return ops.take(ops.reshape(blocks, [-1, blocks.shape[2]]), self.slots, axis=0)

    def multiplied(self, blocks: Any, kernels: Any) -> Any:
        """Multiplies each block by the kernel of its expert."""
        y = backend.gradients.with_gradient(_forward, _backward, [blocks, kernels], [self.owners])
        return with_shape(y, [*blocks.shape[:2], kernels.shape[2]])


def _forward(tensors: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, list[Any]]:
    loops, (blocks, kernels), (owners,) = backend.loops, tensors, constants

    def visit(outputs: Any, index: Any, owner: Any) -> Any:
        y = loops.taken(blocks, index) @ loops.taken(kernels, owner)
        return loops.replaced(outputs, index, y)

    count, size, _ = ops.shape(blocks)
    first = loops.shelf(ops.zeros([count, size, kernels.shape[2]], blocks.dtype))
    return loops.stacked(loops.repeat(visit, first, ops.arange(count), owners)), []


def _backward(tensors: Sequence[Any], constants: Sequence[Any], _: Any, d_y: Any) -> list[Any]:
    loops, (blocks, kernels), (owners,) = backend.loops, tensors, constants
    wide = wide_dtype(kernels.dtype)

    def visit(shelves: list[Any], index: Any, owner: Any) -> list[Any]:
        x, d_output = loops.taken(blocks, index), loops.taken(d_y, index)
        d_x = product(d_output, loops.taken(kernels, owner), transpose_b=True)
        d_kernel = ops.cast(product(x, d_output, transpose_a=True), wide)
        d_kernel = loops.taken(shelves[1], owner) + d_kernel
        return list(map(loops.replaced, shelves, (index, owner), (d_x, d_kernel)))

    first = [loops.shelf(ops.zeros_like(blocks)), loops.shelf(ops.zeros_like(kernels, wide))]
    d_blocks, d_kernels = loops.repeat(visit, first, ops.arange(ops.shape(blocks)[0]), owners)
    return [loops.stacked(d_blocks), ops.cast(loops.stacked(d_kernels), kernels.dtype)]
