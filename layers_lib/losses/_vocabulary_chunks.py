"""Cross entropy of `hidden @ table.T + bias`, a chunk of the vocabulary at a time."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from layers_lib import _gradients, _private
from layers_lib.losses._folding import fold

# `finish(products, *bias)` returns the logits, each from its own product and its word's bias.
Finish = Callable[..., Any]


def soft_capped(logits: Any, soft_cap: float | None) -> Any:
    return logits if soft_cap is None else tf.tanh(logits / soft_cap) * soft_cap


def vocabulary_size(table: Any) -> Any:
    """Returns the number of rows of `table`, as an `int` if it is known."""
    return tf.shape(table)[0] if table.shape[0] is None else int(table.shape[0])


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
    """
    vocabulary, depth = vocabulary_size(table), table.shape[1]

    def chunk(start: Any, size: Any, hidden: Any, table: Any, *bias: Any) -> tuple[Any, Any, Any]:
        """Returns rows of the table, their logits, and the backward pass of `finish`."""
        rows = tf.slice(table, [start, 0], [size, depth])
        terms = [tf.matmul(hidden, rows, transpose_b=True)]
        terms += [tf.slice(each, [start], [size]) for each in bias]
        if finish is None:
            logits = terms[0] + terms[1] if bias else terms[0]
            return rows, logits, lambda d: [d, *(tf.reduce_sum(d, 0) for _ in bias)]
        with tf.GradientTape() as tape:
            tape.watch(terms)
            logits = finish(*terms)
        return rows, logits, lambda d: tape.gradient(logits, terms, d)

    def locate(start: Any, size: Any) -> tuple[Any, Any]:
        """Returns a column of the chunk for each token, and whether that is its label."""
        place = tf.clip_by_value(labels - start, 0, size - 1)
        return place, place == labels - start

    def statistics(*tensors: Any) -> tuple[Any, Any, Any]:
        """Returns the top logit, `sum(exp(logit - top))` and `sum(target * (logit - top))`."""

        def visit(state: Any, start: Any, size: Any) -> Any:
            old_top, total, picked, gaps = state
            logits = chunk(start, size, *tensors)[1]
            top = tf.maximum(old_top, tf.reduce_max(logits, 1))
            place, inside = locate(start, size)
            found = tf.gather(logits, place, batch_dims=1)
            shifted = logits - top[:, None]
            total = total * tf.exp(old_top - top) + tf.reduce_sum(tf.exp(shifted), 1)
            if off is not None:
                rise = tf.where(start > 0, top - old_top, tf.zeros_like(top))
                gaps += tf.reduce_sum(shifted, 1) - tf.cast(start, top.dtype) * rise
            return (top, total, tf.where(inside, found, picked), gaps), []

        zeros = tf.zeros_like(labels, table.dtype)
        # A finite floor keeps a chunk of banned words, whose logits are -inf, from making NaN.
        first = (zeros + table.dtype.min, zeros, zeros, zeros)
        top, total, picked, gaps = fold(visit, first, vocabulary, size)[0]
        gap = on * (picked - top)
        return top, total, gap if off is None else gap + off * gaps

    # The loss is the same for any `top`, so holding it constant is exact at every order, and
    # the backward pass needs nothing else from the forward one.
    @tf.custom_gradient
    def total_and_gap(*tensors: Any) -> Any:
        top, total, gap = statistics(*map(tf.stop_gradient, tensors))
        hidden, table, *bias = tensors

        def gradient(d_total: Any, d_gap: Any) -> list[Any]:
            d_total, d_gap = map(tf.convert_to_tensor, (d_total, d_gap))
            tokens = tf.range(tf.size(labels))

            def visit(d_hidden: Any, start: Any, size: Any) -> Any:
                rows, logits, backward = chunk(start, size, *tensors)
                # The target is subtracted before any sum over tokens, where it would cancel badly.
                d_logits = tf.exp(logits - top[:, None]) * d_total[:, None]
                if off is not None:
                    d_logits += off * d_gap[:, None]
                place, inside = locate(start, size)
                at_label = tf.where(inside, on * d_gap, tf.zeros_like(d_gap))
                d_logits = tf.tensor_scatter_nd_add(
                    d_logits, tf.stack([tokens, place], 1), at_label
                )
                d_products, *d_bias = backward(d_logits)
                d_rows = tf.matmul(d_products, hidden, transpose_a=True)
                return d_hidden + tf.matmul(d_products, rows), [d_rows, *d_bias]

            specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in (table, *bias)]
            d_hidden, others = fold(visit, tf.zeros_like(hidden), vocabulary, size, specs)
            return [d_hidden, *others]

        return (total, gap), gradient

    def plain(*tensors: Any) -> Any:
        _, total, gap = statistics(*tensors)
        return tf.math.log(total) - gap

    tensors = [hidden, table, *([] if bias is None else [bias])]
    if _private.has_tangent(tensors):  # Forward mode cannot follow the derived gradient.
        return _gradients.for_tangents(plain, *tensors)
    total, gap = total_and_gap(*tensors)
    return tf.math.log(total) - gap
