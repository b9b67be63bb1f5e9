"""The softmax average of values, and its gradient, a tile of the scores at a time.

Each pass gives, for each query, the sums of `exp(score - top) * value` and of `exp(score - top)`.
Their ratio is the same for any `top`, so holding that constant is exact at every order.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._backends import backend, specialized
from layers_lib._core.dtypes import dtype_of
from layers_lib._core.seeds import uniform
from layers_lib._core.shapes import with_shape
from layers_lib._core.tensors import constant, largest, product
from layers_lib.attention._tiling import Grid, is_one_tile


@dataclasses.dataclass(frozen=True)
class Rule:
    """The options of `dot_product_attention`, and a dropout rate."""

    causal: bool
    window: int | None
    soft_cap: float | None
    rate: float = 0.0
    is_packed: bool = False


@specialized("attention")
def averaged(rule: Rule, tensors: Sequence[Any], constants: Sequence[Any]) -> Any:
    """Returns the attention's outputs.

    Args:
        rule: What the constants mean, and the other options.
        tensors: The scaled queries, the keys, the values and any bias, in one dtype.
        constants: A seed if there is a `rate`; the queries' and the keys' segments if it
            `is_packed`; then any masks. All but the seed are planes, as a bias is.
    """
    query, key, value = tensors[:3]
    if is_one_tile(ops.shape(query)[1], ops.shape(key)[1]):
        parts = [*(ops.swapaxes(x, 1, 2) for x in tensors[:3]), *tensors[3:]]
        seed, planes = _seed_and_planes(rule, query, key, constants)
        tile = _Tile(rule, parts, planes, seed)
        sums, totals = (ops.swapaxes(x, 1, 2) for x in tile.sums(tile.top()))
    else:
        passes = (functools.partial(each, rule) for each in (_forward, _backward))
        both = backend.gradients.with_gradient(*passes, tensors, constants)
        sums, totals = both[..., :-1], both[..., -1:]
    outputs = sums / ops.where(totals == 0, ops.ones((), totals.dtype), totals)
    return with_shape(outputs, [*query.shape[:3], value.shape[3]])


def _seed_and_planes(
    rule: Rule, query: Any, key: Any, constants: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """The first two planes are the places of the queries and of the keys, if they matter."""
    seed, *planes = constants if rule.rate else [None, *constants]
    if rule.causal or rule.window:
        queries, keys = ops.shape(query)[1], ops.shape(key)[1]
        rows = ops.arange(queries, dtype="int32") + ops.cast(keys - queries, "int32")
        planes[:0] = rows[None, None, :, None], ops.arange(keys, dtype="int32")[None, None, None]
    return seed, planes


class _Tile:
    """Some queries against some keys. Tensors are `[batch, heads, steps, depth]`."""

    def __init__(self, rule: Rule, parts: Sequence[Any], planes: Sequence[Any], seed: Any) -> None:
        self.query, self.key, self.value, *self.bias = parts
        self._rule, self._sees_any = rule, None
        visible = _visible(rule, list(planes), self.bias)
        if visible is not None:
            self._forget_the_unseen(visible)
        scores = self._against(self.query, self.key)
        if rule.soft_cap:
            self._tanh = ops.tanh(scores / rule.soft_cap)
            scores = self._tanh * rule.soft_cap
        scores = sum(self.bias, scores)
        if visible is not None:
            scores = ops.where(visible, scores, constant(-math.inf, scores.dtype))
        self.scores = scores
        if rule.rate:
            kept = uniform(ops.shape(scores), seed) >= rule.rate
            self._dropout = ops.cast(kept, scores.dtype) / (1 - rule.rate)

    def _forget_the_unseen(self, visible: Any) -> None:
        """A weight of 0 would not stop a NaN."""
        zero, seen = ops.zeros((), self.query.dtype), ops.any(visible, 2)[..., None]
        if seen.shape[1] != 1:
            (batch, key_heads, keys, _), heads = ops.shape(self.key), ops.shape(self.query)[1]
            seen = ops.broadcast_to(seen, [batch, heads, keys, 1])
            seen = ops.any(ops.reshape(seen, [batch, key_heads, heads // key_heads, keys, 1]), 2)
        self.key, self.value = (ops.where(seen, x, zero) for x in (self.key, self.value))
        self._sees_any = ops.any(visible, 3, keepdims=True)
        self.query = ops.where(self._sees_any, self.query, zero)

    def _grouped(self, x: Any) -> Any:
        """Makes the heads that share a key head into more queries of one head."""
        (batch, heads, steps, depth), key_heads = ops.shape(x), ops.shape(self.key)[1]
        return ops.reshape(x, [batch, key_heads, heads // key_heads * steps, depth])

    def _ungrouped(self, x: Any) -> Any:
        return ops.reshape(x, [*ops.shape(self.query)[:3], ops.shape(x)[3]])

    def _against(self, of_queries: Any, of_keys: Any) -> Any:
        return self._ungrouped(product(self._grouped(of_queries), of_keys, transpose_b=True))

    def _over_keys(self, weights: Any, of_keys: Any) -> Any:
        return self._ungrouped(self._grouped(weights) @ of_keys)

    def _over_queries(self, weights: Any, of_queries: Any) -> Any:
        return product(self._grouped(weights), self._grouped(of_queries), transpose_a=True)

    def _dropped(self, weights: Any) -> Any:
        return weights * self._dropout if self._rule.rate else weights

    def top(self) -> Any:
        """Each query's highest score. It is finite even if all are hidden."""
        highest = ops.stop_gradient(largest(self.scores, 3, keepdims=True))
        return ops.maximum(highest, _lowest(highest))

    def sums(self, top: Any) -> tuple[Any, Any]:
        odds = ops.exp(self.scores - top)
        sums = self._over_keys(self._dropped(odds), self.value), ops.sum(odds, 3, keepdims=True)
        if self._sees_any is None:
            return sums
        zero = ops.zeros((), odds.dtype)  # LiteRT makes -inf finite, and gives such queries odds.
        return ops.where(self._sees_any, sums[0], zero), ops.where(self._sees_any, sums[1], zero)

    def gradients(self, top: Any, d_sums: Any, d_totals: Any) -> list[Any]:
        odds = ops.exp(self.scores - top)
        d_scores = odds * (self._dropped(self._against(d_sums, self.value)) + d_totals)
        spread = functools.partial(ops.broadcast_to, shape=ops.shape(d_scores))
        d_bias = [backend.gradients.vjp(spread, bias)[1](d_scores)[0] for bias in self.bias]
        if self._rule.soft_cap:
            d_scores = d_scores * (1 - ops.square(self._tanh))
        return [
            self._over_keys(d_scores, self.key),
            self._over_queries(d_scores, self.query),
            self._over_queries(self._dropped(odds), d_sums),
            *d_bias,
        ]


def _visible(rule: Rule, planes: list[Any], bias: Sequence[Any]) -> Any:
    conditions = [each != -math.inf for each in bias]
    if rule.causal or rule.window:
        behind = planes.pop(0) - planes.pop(0)
        conditions += [behind >= 0] if rule.causal else []
        conditions += [ops.abs(behind) < rule.window] if rule.window else []
    if rule.is_packed:
        conditions.append(planes.pop(0) == planes.pop(0))
    return functools.reduce(operator.and_, conditions + planes) if conditions + planes else None


def _lowest(like: Any) -> Any:
    return constant(np.finfo(dtype_of(like)).min, like.dtype)


def _tiles(
    rule: Rule, tensors: Sequence[Any], constants: Sequence[Any]
) -> tuple[Grid, list[Any], Callable[[Any, Any], tuple[_Tile, list[Any]]]]:
    """Returns the grid, `tensors` in blocks, and what gives a tile and the index of its blocks."""
    query, key, value, *bias = tensors
    grid = Grid.of(query, key)
    seed, planes = _seed_and_planes(rule, query, key, constants)
    for axis, cut in ((2, grid.rows), (3, grid.columns)):
        if not cut.is_exact:  # Once padded, it hides the padding.
            planes.append(ops.ones([cut.length if a == axis else 1 for a in range(4)], "bool"))
    grids = [grid.broadcast(plane) for plane in (*bias, *planes)]
    stacks = [grid.rows.blocks(query), grid.columns.blocks(key), grid.columns.blocks(value)]
    stacks += map(Grid.tiles, grids, (*bias, *planes))

    def tile_at(row: Any, column: Any) -> tuple[_Tile, list[Any]]:
        indices = [row, column, column, *(each.index(row, column) for each in grids)]
        parts = list(map(backend.loops.taken, stacks, indices))
        own = None if seed is None else ops.stack([seed[0], seed[1] // 2 + grid.index(row, column)])
        return _Tile(rule, parts[: len(tensors)], parts[len(tensors) :], own), indices

    return grid, stacks[: len(tensors)], tile_at


def _forward(rule: Rule, tensors: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, list[Any]]:
    loops, (grid, stacks, tile_at) = backend.loops, _tiles(rule, tensors, constants)

    def visit(shelves: list[Any], row: Any, column: Any) -> list[Any]:
        tile = tile_at(row, column)[0]
        old_top, *old = (loops.taken(shelf, row) for shelf in shelves)
        top = ops.maximum(old_top, tile.top())
        fading = ops.exp(old_top - top)
        new = [top, *(x * fading + y for x, y in zip(old, tile.sums(top), strict=True))]
        return [loops.replaced(shelf, row, x) for shelf, x in zip(shelves, new, strict=True)]

    queries, dtype = ops.shape(stacks[0])[:4], stacks[0].dtype
    zeros, sums = (ops.zeros([*queries, depth], dtype) for depth in (1, tensors[2].shape[3]))
    first = [loops.shelf(x) for x in (zeros + _lowest(zeros), sums, zeros)]
    last = loops.repeat(visit, first, *grid.in_reach(rule.causal, rule.window))
    top, sums, totals = map(loops.stacked, last)
    return grid.rows.joined(ops.concatenate([sums, totals], 4)), [top]


def _backward(
    rule: Rule, tensors: Sequence[Any], constants: Sequence[Any], saved: Sequence[Any], d_both: Any
) -> list[Any]:
    loops, (grid, stacks, tile_at) = backend.loops, _tiles(rule, tensors, constants)
    of_rows = [*saved, *map(grid.rows.blocks, (d_both[..., :-1], d_both[..., -1:]))]

    def visit(shelves: list[Any], row: Any, column: Any) -> list[Any]:
        tile, indices = tile_at(row, column)
        gradients = tile.gradients(*(loops.taken(x, row) for x in of_rows))
        return [
            loops.replaced(shelf, index, loops.taken(shelf, index) + gradient)
            for shelf, index, gradient in zip(shelves, indices, gradients, strict=False)
        ]

    first = [loops.shelf(ops.zeros_like(stack)) for stack in stacks]
    last = loops.repeat(visit, first, *grid.in_reach(rule.causal, rule.window))
    cuts: list[Any] = [grid.rows, grid.columns, grid.columns, *map(grid.broadcast, tensors[3:])]
    return [cut.joined(loops.stacked(shelf)) for cut, shelf in zip(cuts, last, strict=True)]
