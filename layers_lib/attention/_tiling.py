"""Cuts the scores of attention into tiles, and lists those that a query may see into."""

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from layers_lib._core.shapes import greater, is_unknowable, lesser

SIDE = 256


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis of `length` entries as `count` blocks of `size`. Each may be a tensor."""

    length: Any
    count: Any
    size: Any

    @classmethod
    def of(cls, length: Any, longest: Any) -> "Cut":
        count = greater(-(-length // longest), 1)
        return cls(length, count, greater(-(-length // count), 1))

    def broadcast(self, length: Any) -> "Cut":
        """The cut of an axis that has either this one's length or 1."""
        if isinstance(length, int) and length == 1:
            return Cut(1, 1, 1)
        if isinstance(length, int):
            return self
        return Cut(length, *(greater(lesser(n, length), 1) for n in (self.count, self.size)))

    @property
    def spare(self) -> Any:
        return self.count * self.size - self.length

    @property
    def is_exact(self) -> bool:
        return isinstance(self.spare, int) and not self.spare

    def padded(self, x: Any, axis: int) -> Any:
        margins = [[0, self.spare if each == axis else 0] for each in range(x.ndim)]
        return x if self.is_exact else ops.pad(x, margins)

    def blocks(self, x: Any) -> Any:
        """`[batch, length, heads, depth]` as `[count, batch, heads, size, depth]`."""
        batch, _, heads, depth = ops.shape(x)
        x = ops.reshape(self.padded(x, 1), [batch, self.count, self.size, heads, depth])
        return ops.transpose(x, [1, 0, 3, 2, 4])

    def joined(self, blocks: Any) -> Any:
        _, batch, heads, _, depth = ops.shape(blocks)
        x = ops.transpose(blocks, [1, 0, 3, 2, 4])
        x = ops.reshape(x, [batch, self.count * self.size, heads, depth])
        return x if self.is_exact else x[:, : self.length]


def is_one_tile(queries: Any, keys: Any) -> bool:
    if isinstance(queries, int) and isinstance(keys, int):
        return queries * keys <= SIDE**2
    return is_unknowable(queries, keys)


@dataclasses.dataclass(frozen=True)
class Grid:
    """The tiles of a plane: a `[batch, heads, queries, keys]` tensor, or one that broadcasts."""

    rows: Cut
    columns: Cut

    @classmethod
    def of(cls, query: Any, key: Any) -> "Grid":
        rows = Cut.of(ops.shape(query)[1], SIDE)
        return cls(rows, Cut.of(ops.shape(key)[1], SIDE**2 // rows.size))

    def broadcast(self, plane: Any) -> "Grid":
        queries, keys = ops.shape(plane)[2:]
        return Grid(self.rows.broadcast(queries), self.columns.broadcast(keys))

    def index(self, row: Any, column: Any) -> Any:
        """Where a tile stands in `tiles`."""
        across = self.columns.count
        return lesser(row, self.rows.count - 1) * across + lesser(column, across - 1)

    def tiles(self, plane: Any) -> Any:
        rows, columns, (batch, heads, _, _) = self.rows, self.columns, ops.shape(plane)
        plane = columns.padded(rows.padded(plane, 2), 3)
        sizes = [batch * heads, rows.count, rows.size, columns.count, columns.size]
        plane = ops.transpose(ops.reshape(plane, sizes), [1, 3, 0, 2, 4])
        return ops.reshape(plane, [rows.count * columns.count, batch, heads, *sizes[2::2]])

    def joined(self, tiles: Any) -> Any:
        rows, columns, (_, batch, heads, _, _) = self.rows, self.columns, ops.shape(tiles)
        sizes = [rows.count, columns.count, batch * heads, rows.size, columns.size]
        plane = ops.transpose(ops.reshape(tiles, sizes), [2, 0, 3, 1, 4])
        sizes = [batch, heads, rows.count * rows.size, columns.count * columns.size]
        return ops.reshape(plane, sizes)[:, :, : rows.length, : columns.length]

    def in_reach(self, causal: bool, window: int | None) -> tuple[Any, Any]:
        """Returns the row and the column of each tile that is not hidden whole, row by row."""
        rows, columns = self.rows, self.columns
        library = np if isinstance(rows.length + columns.length, int) else ops
        place = library.arange(rows.count) * rows.size + (columns.length - rows.length)
        reach = rows.length + columns.length if window is None else window - 1
        ends = place - reach, place + rows.size - 1 + (0 if causal else reach)
        first, last = (library.clip(end // columns.size, 0, columns.count - 1) for end in ends)
        stops = library.cumsum(last - first + 1)
        order = library.arange(stops[-1])
        row = library.searchsorted(stops, order, side="right")
        return row, order + library.take(last + 1 - stops, row)
