"""Losses from a function that cannot be split by words, a chunk of the positions at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from layers_lib._backends import backend, specialized


@specialized("position_chunks")
def losses_in_chunks(
    score: Callable[[Any, Any, Sequence[Any]], Any],
    labels: Any,
    hidden: Any,
    weights: Sequence[Any],
    *,
    chunks: int,
    dtype: Any,
) -> Any:
    """Returns `score(labels, hidden, weights)`, and runs each chunk again for its gradient.

    Args:
        score: Returns a loss for each row of `hidden`, from that row alone.
        labels: `[tokens]`.
        hidden: `[tokens, depth]`, of known depth.
        weights: The other tensors in which the losses are differentiable.
        chunks: The largest number of chunks.
        dtype: That of the losses.
    """
    tokens, depth = hidden.shape

    def visit(state: Any, start: Any, size: int) -> Any:
        chunk = (
            ops.slice(labels, [start], [size]),
            ops.slice(hidden, [start, 0 * start], [size, depth]),
        )
        return state, [backend.recomputation.call_recomputed(score, *chunk, weights)]

    return backend.loops.fold(visit, [], tokens, max(-(-tokens // chunks), 1))[1][0]
