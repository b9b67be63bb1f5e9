"""Cross entropy of `hidden @ table.T + bias`, a chunk of the vocabulary at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# `visit(state, start, size)` returns the new state, and pieces with a row for each word.
Visit = Callable[[Any, Any, Any], tuple[Any, list[Any]]]


def _loop(
    visit: Visit, state: Any, chunks: Any, size: Any, specs: Sequence[tf.TensorSpec]
) -> tuple[Any, list[Any]]:
    def body(index: Any, state: Any, arrays: list[Any]) -> Any:
        state, pieces = visit(state, index * size, size)
        return index + 1, state, [a.write(index, p) for a, p in zip(arrays, pieces, strict=True)]

    def new_array(spec: tf.TensorSpec) -> Any:
        if isinstance(chunks, int):
            return tf.TensorArray(spec.dtype, chunks, element_shape=[size, *spec.shape])
        # There may be no chunks, and an empty array of an unknown shape cannot be stacked.
        spare = tf.zeros([size, *spec.shape], spec.dtype)
        return tf.TensorArray(spec.dtype, chunks + 1).write(chunks, spare)

    _, state, arrays = tf.while_loop(
        lambda index, *_: index < chunks,
        body,
        (0, state, [new_array(spec) for spec in specs]),
        parallel_iterations=1,  # More would hold more logits at once.
        maximum_iterations=chunks,
    )
    joined = [tf.reshape(a.stack(), [-1, *s.shape]) for a, s in zip(arrays, specs, strict=True)]
    return state, joined if isinstance(chunks, int) else [x[: chunks * size] for x in joined]


def _fold(
    visit: Visit, state: Any, count: Any, size: Any, specs: Sequence[tf.TensorSpec] = ()
) -> tuple[Any, list[Any]]:
    """Folds `visit` over `range(count)`, and joins its pieces, whose rows have these `specs`."""
    if isinstance(count, int):
        chunks, rest = divmod(count, size)
        if not chunks:
            return visit(state, 0, count)
        if not rest:
            return _loop(visit, state, chunks, size, specs)
    else:
        size = tf.minimum(size, count)
        chunks = (count - 1) // size
    state, joined = _loop(visit, state, chunks, size, specs)
    state, last = visit(state, chunks * size, count - chunks * size)
    return state, [tf.concat(pair, 0) for pair in zip(joined, last, strict=True)]


def vocabulary_size(table: Any) -> Any:
    """Returns the number of rows of `table`, as an `int` if it is known."""
    return tf.shape(table)[0] if table.shape[0] is None else int(table.shape[0])


def cross_entropy_in_chunks(
    labels: Any, hidden: Any, table: Any, bias: Any, *, on: Any, off: Any, size: int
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
    """
    vocabulary, depth = vocabulary_size(table), table.shape[1]

    def chunk(start: Any, size: Any, hidden: Any, table: Any, *bias: Any) -> tuple[Any, Any]:
        rows = tf.slice(table, [start, 0], [size, depth])
        logits = tf.matmul(hidden, rows, transpose_b=True)
        return rows, (logits + tf.slice(bias[0], [start], [size]) if bias else logits)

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
        top, total, picked, gaps = _fold(visit, first, vocabulary, size)[0]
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
                rows, logits = chunk(start, size, *tensors)
                # The target is subtracted before any sum over tokens, where it would cancel badly.
                d_logits = tf.exp(logits - top[:, None]) * d_total[:, None]
                if off is not None:
                    d_logits += off * d_gap[:, None]
                place, inside = locate(start, size)
                at_label = tf.where(inside, on * d_gap, tf.zeros_like(d_gap))
                d_logits = tf.tensor_scatter_nd_add(
                    d_logits, tf.stack([tokens, place], 1), at_label
                )
                pieces = [tf.matmul(d_logits, hidden, transpose_a=True)]
                pieces += [tf.reduce_sum(d_logits, 0) for _ in bias]
                return d_hidden + tf.matmul(d_logits, rows), pieces

            specs = [tf.TensorSpec(x.shape[1:], x.dtype) for x in (table, *bias)]
            d_hidden, others = _fold(visit, tf.zeros_like(hidden), vocabulary, size, specs)
            return [d_hidden, *others]

        return (total, gap), gradient

    total, gap = total_and_gap(hidden, table, *([] if bias is None else [bias]))
    return tf.math.log(total) - gap
