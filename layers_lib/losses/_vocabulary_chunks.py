"""Cross entropy of `hidden @ table.T + bias`, a chunk of the vocabulary at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from layers_lib._backends import backend
from layers_lib._core.dtypes import dtype_of
from layers_lib._core.tensors import largest, product
from layers_lib.losses._foresight import located, with_foresight

# `finish(products, *bias)` returns the logits, each from its own product and its word's bias.
Finish = Callable[..., Any]


def soft_capped(logits: Any, soft_cap: float | None) -> Any:
    return logits if soft_cap is None else ops.tanh(logits / soft_cap) * soft_cap


def cross_entropy_in_chunks(
    labels: Any,
    hidden: Any,
    table: Any,
    bias: Any,
    *,
    on: Any,
    off: Any,
    size: int,
    finish: Finish | None,
    weights: Any = None,
) -> Any:
    """Returns each token's loss against a target of `off` everywhere plus `on` at its label.

    Args:
        labels: `[tokens]`, int32 and in range.
        hidden: `[tokens, depth]`.
        table: `[vocabulary, depth]`, of known depth and the dtype of `hidden`.
        bias: `[vocabulary]` or `None`.
        on: With `off`, makes a target that sums to 1.
        off: See `on`. `None` means 0.
        size: The number of words in a chunk.
        finish: Makes logits of the products and the bias. `None` adds them.
        weights: `[tokens]`, if the caller expects the gradient of `sum(weights * losses)`, or of a
            multiple of it. That one then comes sooner. Any other is still right.
    """
    if table.shape[1] == 1:
        # XLA would multiply, and subtract the top from the unrounded product: a huge logit is NaN.
        hidden, table = (ops.pad(x, [[0, 0], [0, 1]]) for x in (hidden, table))
    tensors = [hidden, table, *([] if bias is None else [bias])]
    constants = [labels, on, *([] if off is None else [off])]
    passes = _Passes(size, finish)

    def plain(tensors: Sequence[Any], constants: Sequence[Any]) -> Any:
        both = backend.gradients.with_gradient(passes.forward, passes.backward, tensors, constants)
        return ops.log(both[0]) - both[1]

    if weights is None or finish is not None or table.shape[0] is None:
        return plain(tensors, constants)
    return with_foresight(plain, passes.backward, tensors, constants, weights)


@dataclasses.dataclass(frozen=True)
class _Passes:
    """`sum(exp(logit - top))` and `sum(target * (logit - top))` for each token, and their gradient.

    The loss is the same for any `top`, so holding it constant is exact at every order, and the
    backward pass needs nothing else from the forward one.
    """

    size: int
    finish: Finish | None

    def _terms(self, start: Any, size: Any, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Returns rows of the table, and then their products and any bias."""
        hidden, table, *bias = tensors
        # JAX wants indices of one dtype.
        rows = ops.slice(table, [start, 0 * start], [size, table.shape[1]])
        products = product(hidden, rows, transpose_b=True)
        return rows, [products, *(ops.slice(each, [start], [size]) for each in bias)]

    def forward(self, tensors: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, list[Any]]:
        labels, on, *off = constants
        table = tensors[1]

        def visit(state: Any, start: Any, size: Any) -> Any:
            old_top, total, picked, gaps = state
            logits = (self.finish or _added)(*self._terms(start, size, tensors)[1])
            top = ops.maximum(old_top, largest(logits, 1))
            place, inside = located(labels, start, size)
            found = ops.take_along_axis(logits, place[:, None], 1)[:, 0]
            shifted = logits - top[:, None]
            total = total * ops.exp(old_top - top) + ops.sum(ops.exp(shifted), 1)
            if off:
                rise = ops.where(ops.greater(start, 0), top - old_top, 0)
                gaps = gaps + (ops.sum(shifted, 1) - ops.cast(start, top.dtype) * rise)
            return (top, total, ops.where(inside, found, picked), gaps), []

        zeros = ops.zeros_like(labels, dtype_of(table))
        # A finite floor keeps a chunk of banned words, whose logits are -inf, from making NaN.
        first = (zeros + float(np.finfo(dtype_of(table)).min), zeros, zeros, zeros)
        words = ops.shape(table)[0]
        top, total, picked, gaps = backend.loops.fold(visit, first, words, self.size)[0]
        gap = on * (picked - top)
        return ops.stack([total, gap + off[0] * gaps if off else gap]), [top]

    def backward(
        self, tensors: Sequence[Any], constants: Sequence[Any], saved: Sequence[Any], d_both: Any
    ) -> list[Any]:
        (hidden, *weights), (labels, on, *off), (top,) = tensors, constants, saved
        d_total, d_gap = d_both[0], d_both[1]
        tokens = ops.arange(ops.shape(labels)[0], dtype="int32")

        def visit(d_hidden: Any, start: Any, size: Any) -> Any:
            rows, terms = self._terms(start, size, tensors)
            if self.finish is None:
                logits, pull = _added(*terms), lambda d: [d, *(ops.sum(d, 0) for _ in terms[1:])]
            else:
                logits, pull = backend.gradients.vjp(self.finish, *terms)
            # The target is subtracted before any sum over tokens, where it would cancel badly.
            d_logits = ops.exp(logits - top[:, None]) * d_total[:, None]
            if off:
                d_logits = d_logits + off[0] * d_gap[:, None]
            place, inside = located(labels, start, size)
            at_label = ops.where(inside, on * d_gap, 0)
            d_logits = ops.scatter_update(d_logits, ops.stack([tokens, place], 1), at_label, "add")
            d_products, *d_bias = pull(d_logits)
            d_rows = product(d_products, hidden, transpose_a=True)
            return d_hidden + d_products @ rows, [d_rows, *d_bias]

        words = ops.shape(weights[0])[0]
        d_hidden, others = backend.loops.fold(
            visit, ops.zeros_like(hidden), words, self.size, weights
        )
        return [d_hidden, *others]


def _added(products: Any, *bias: Any) -> Any:
    return sum(bias, products)
