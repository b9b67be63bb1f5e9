"""Losses from a function that cannot be split by words, a chunk of the positions at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow.loops import fold
from layers_lib._core.dtypes import wide_dtype


def losses_in_chunks(
    score: Callable[[Any, Any, Sequence[Any]], Any],
    labels: Any,
    hidden: Any,
    weights: Sequence[Any],
    *,
    chunks: int,
    dtype: Any,
) -> Any:
    tokens, depth = hidden.shape[0], hidden.shape[1]
    tokens = tf.shape(hidden)[0] if tokens is None else tokens
    size = -(-tokens // chunks)
    size = max(size, 1) if isinstance(size, int) else size

    def chunk(start: Any, size: Any, hidden: Any) -> tuple[Any, Any]:
        return tf.slice(labels, [start], [size]), tf.slice(hidden, [start, 0], [size, depth])

    @tf.custom_gradient
    def losses(hidden: Any, *weights: Any) -> Any:
        fixed = [tf.stop_gradient(x) for x in (hidden, *weights)]

        def forward(state: Any, start: Any, size: Any) -> Any:
            return state, [score(*chunk(start, size, fixed[0]), fixed[1:])]

        def gradient(d_losses: Any) -> list[Any]:
            d_losses = tf.convert_to_tensor(d_losses)

            def backward(sums: list[Any], start: Any, size: Any) -> Any:
                ids, rows = chunk(start, size, hidden)
                sources = [rows, *map(tf.identity, weights)]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    found = score(ids, rows, sources[1:])
                d_found = tf.slice(d_losses, [start], [size])
                gradients = tape.gradient(found, sources, d_found, unconnected_gradients="zero")
                d_rows, *others = map(tf.convert_to_tensor, gradients)
                sums = [x + tf.cast(d, x.dtype) for x, d in zip(sums, others, strict=True)]
                return sums, [d_rows]

            zeros = [tf.zeros(x.shape, wide_dtype(x.dtype)) for x in weights]
            sums, [d_hidden] = fold(backward, zeros, tokens, size, [hidden])
            return [d_hidden, *(tf.cast(d, x.dtype) for d, x in zip(sums, weights, strict=True))]

        return fold(forward, [], tokens, size, [tf.zeros([1], dtype)])[1][0], gradient

    return losses(hidden, *weights)
