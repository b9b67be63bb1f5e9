"""The gradient of a weighted sum of cross entropies, found in the forward pass.

A backward pass has to compute the logits again, which makes four large products where three would
do. But the cotangent of a mean is known in advance, up to a factor. So the forward pass takes a few
tokens at a time through the whole vocabulary, and on to their gradient. The backward pass looks at
the cotangent that really came, and does the work again only if that is another.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._backends import backend, specialized
from layers_lib._core.dtypes import dtype_of
from layers_lib._core.tensors import exact_sum, largest, product

_MOST_TOKENS = 256
FEWEST_LOGITS = 2**18  # Or a small vocabulary would make many tiny chunks.
# The table is cut into slabs, so that adding to its gradient needs no second copy of that.
_MOST_SLABS, SMALLEST_SLAB = 16, 2**16
_ROUNDINGS = 8  # By which a cotangent may differ from the foreseen one.


def with_foresight(
    plain: Callable[..., Any],
    plain_backward: Callable[..., list[Any]],
    tensors: Sequence[Any],
    constants: Sequence[Any],
    weights: Any,
) -> Any:
    """Returns the losses of `plain`, expecting a multiple of `weights` as their cotangent.

    The other arguments are those of `_vocabulary_chunks`, with its backward pass.
    """

    def backward(tensors: Any, constants: Any, saved: Sequence[Any], d_losses: Any) -> Any:
        top, total, foreseen, *gradients = saved
        factor, fits = _factor_between(foreseen, d_losses)
        d_both = ops.stack([d_losses / total, -d_losses])
        return ops.cond(
            fits,
            lambda: [factor * gradient for gradient in gradients],
            lambda: plain_backward(tensors, constants[:-1], [top], d_both),
        )

    return backend.gradients.with_early_gradient(
        lambda tensors, constants: plain(tensors, constants[:-1]),
        _forward,
        backward,
        tensors,
        [*constants, ops.stop_gradient(weights)],
    )


def _forward(tensors: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, list[Any]]:
    (hidden, *wholes), (labels, *shares, weights) = tensors, constants
    words, depth = wholes[0].shape
    weights = weights / largest(ops.abs(weights))  # Their scale could underflow a gradient.
    width = math.ceil(max(SMALLEST_SLAB / depth, words / _MOST_SLABS))
    slabs = {at: [x[at : at + width] for x in wholes] for at in range(0, words, width)}

    def visit(sums: list[list[Any]], start: Any, size: Any) -> Any:
        rows = ops.slice(hidden, [start, 0 * start], [size, depth])
        ids, factors = (ops.slice(x, [start], [size]) for x in (labels, weights))
        return _some_tokens(rows, ids, factors, slabs, sums, *shares)

    sums, (top, total, gap, d_hidden) = backend.loops.fold(
        visit,
        [[ops.zeros_like(x) for x in slab] for slab in slabs.values()],
        ops.shape(hidden)[0],
        max(tokens_at_a_time(depth), FEWEST_LOGITS // words),
        [weights, weights, weights, hidden],
    )
    joined = [ops.concatenate(list(pieces)) for pieces in zip(*sums, strict=True)]
    return ops.log(total) - gap, [top, total, weights, d_hidden, *joined]


@specialized("in_place")
def tokens_at_a_time(depth: int) -> int:
    """With as many as the table is deep, their logits take the room of the table's gradient."""
    return min(depth, _MOST_TOKENS)


def _some_tokens(
    hidden: Any,
    labels: Any,
    weights: Any,
    slabs: dict[int, list[Any]],
    sums: list[list[Any]],
    on: Any,
    off: Any = None,
) -> tuple[list[list[Any]], list[Any]]:
    """Returns `sums` plus the slabs' gradients, and each token's top, total, gap and gradient."""
    places = [located(labels, start, slab[0].shape[0]) for start, slab in slabs.items()]
    logits = [sum(bias, product(hidden, rows, transpose_b=True)) for rows, *bias in slabs.values()]
    top = functools.reduce(ops.maximum, (largest(each, 1) for each in logits))
    powers, totals, gaps = [], [], []
    for place, inside in places:
        shifted = logits.pop(0) - top[:, None]
        gaps.append(
            on * ops.where(inside, ops.take_along_axis(shifted, place[:, None], 1)[:, 0], 0)
        )
        gaps += [] if off is None else [off * ops.sum(shifted, 1)]
        powers.append(ops.exp(shifted))
        totals.append(ops.sum(powers[-1], 1))
    total = exact_sum(totals)

    # The logits' gradient is `factors * excess`. The factors go on the smaller side of a product.
    factors, tokens = (weights / total)[:, None], ops.arange(ops.shape(labels)[0], dtype="int32")
    weighted, d_hidden, added = hidden * factors, ops.zeros_like(hidden), []
    for (rows, *_), (place, inside), before in zip(slabs.values(), places, sums, strict=True):
        excess = powers.pop(0) if off is None else powers.pop(0) - off * total[:, None]
        at_label = ops.where(inside, -on * total, 0)
        excess = added_at(excess, tokens, place, at_label)
        d_hidden = plus_product(d_hidden, excess, rows)
        d_bias = [old + product(factors, excess, transpose_a=True)[0] for old in before[1:]]
        added.append([plus_product(before[0], excess, weighted, transpose_a=True), *d_bias])
    return added, [top, total, exact_sum(gaps), d_hidden * factors]


# An eager backend does these two in place, so their first arguments must have no other use.


@specialized("in_place")
def added_at(matrix: Any, rows: Any, columns: Any, values: Any) -> Any:
    return ops.scatter_update(matrix, ops.stack([rows, columns], 1), values, "add")


@specialized("in_place")
def plus_product(total: Any, a: Any, b: Any, transpose_a: bool = False) -> Any:
    return total + product(a, b, transpose_a=transpose_a)


def _factor_between(foreseen: Any, actual: Any) -> tuple[Any, Any]:
    """Returns what turns one cotangent into the other, and whether any number does."""
    counts = foreseen != 0
    ratios = actual / ops.where(counts, foreseen, 1)
    factor = largest(ops.where(counts, ratios, -math.inf))
    slack = _ROUNDINGS * float(np.finfo(dtype_of(actual)).eps) * ops.abs(actual)
    return factor, ops.isfinite(factor) & ops.all(ops.abs(actual - factor * foreseen) <= slack)


def located(labels: Any, start: Any, size: Any) -> tuple[Any, Any]:
    """Returns a column of the chunk for each token, and whether that is its label."""
    place = ops.clip(labels - start, 0, size - 1)
    return place, place == labels - start
