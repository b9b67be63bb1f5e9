"""The ways in which a head gets from hidden states to logits, and to their losses.

A product with a table is visited a chunk of the words at a time. Any other reverse call of an
embedding is run as it is, a chunk of the positions at a time.
"""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _private
from layers_lib._tensors import as_tensor, float_dtype
from layers_lib.losses import _targets
from layers_lib.losses._position_chunks import losses_in_chunks
from layers_lib.losses._vocabulary_chunks import Finish, soft_capped
from layers_lib.losses.chunked_cross_entropy import losses_and_counted

Options = Mapping[str, Any]

_MOST_CHUNKS_OF_POSITIONS = 64  # Each reads the whole table.


def projection_of(embedding: Any, bias: Any, dtype: tf.DType) -> "Table | ReverseCall":
    """Returns the projection of `embedding` as it is now. Logits and `bias` have `dtype`."""
    reversible = keras.layers.ReversibleEmbedding
    quantized = embedding.quantization_mode is not None
    if not quantized and getattr(embedding.call, "__func__", None) is reversible.call:
        return StockReverseCall(embedding, bias, dtype)
    takes_reverse = "reverse" in inspect.signature(embedding.call).parameters
    if takes_reverse or isinstance(embedding, reversible):
        return ReverseCall(embedding, bias, dtype)

    def table() -> Any:
        words = embedding.input_dim
        return embedding.quantized_call(tf.range(words)) if quantized else embedding.embeddings

    return Table(tf.cast(_as_read_by(embedding, table), dtype), bias)


def _as_read_by(embedding: Any, read: Any) -> Any:
    """Returns `read()`, with weights in the dtype that a call in the head's place would see."""
    with (
        _private.callers_autocast() as enclosed,
        _private.autocast_to(None if enclosed else embedding.compute_dtype),
    ):
        return as_tensor(read())


@dataclasses.dataclass(frozen=True)
class Table:
    """`finish(hidden @ table.T, bias)`, in the dtype of `table`."""

    table: Any
    bias: Any
    finish: Finish | None = None

    def logits(self, hidden: Any) -> Any:
        logits = tf.tensordot(tf.cast(hidden, self.table.dtype), self.table, [[-1], [-1]])
        return logits if self.bias is None else logits + self.bias

    def losses(self, labels: Any, hidden: Any, mask: Any, options: Options) -> tuple[Any, Any]:
        """Returns each position's loss, and whether it counts."""
        tensors = tf.cast(hidden, self.table.dtype), self.table, self.bias
        return losses_and_counted(
            labels, *tensors, mask, finish=self.finish, name="labels", **options
        )


@dataclasses.dataclass(frozen=True)
class ReverseCall:
    """`embedding(hidden, reverse=True) + bias`, in `dtype`."""

    embedding: Any
    bias: Any
    dtype: tf.DType

    def logits(self, hidden: Any) -> Any:
        logits = tf.cast(self._reverse(hidden), self.dtype)
        return logits if self.bias is None else logits + self.bias

    def _reverse(self, hidden: Any) -> Any:
        unmasked = tf.identity(tf.cast(hidden, float_dtype(hidden.dtype)))
        with _private.callers_autocast():
            return self.embedding(unmasked, reverse=True)

    def losses(self, labels: Any, hidden: Any, mask: Any, options: Options) -> tuple[Any, Any]:
        """Returns each position's loss, and whether it counts."""
        words, depth = self.embedding.input_dim, self.embedding.output_dim
        labels, hidden = as_tensor(labels), tf.cast(hidden, float_dtype(hidden.dtype))
        wide = tf.cast(hidden, self.dtype)
        targets = _targets.read_targets("labels", labels, wide, words, mask, options)
        # Even NaN at an ignored position must not reach a gradient. Zeros might be normalized.
        hidden = tf.where(targets.counted[..., None], hidden, tf.ones((), hidden.dtype))

        with _private.autocast_to(None):
            state = [(variable, as_tensor(variable)) for variable in self.embedding.variables]
        trained = [(variable, value) for variable, value in state if variable.trainable]
        variables, biases = [v for v, _ in trained], [] if self.bias is None else [self.bias]
        context = _private.CallContext()

        def score(ids: Any, rows: Any, weights: Sequence[Any]) -> Any:
            mapping = [*state, *zip(variables, weights, strict=False)]
            with context.restored(), keras.StatelessScope(mapping):
                logits = tf.cast(self._reverse_rows(rows, hidden.shape.rank), self.dtype)
            return targets.cross_entropy(ids, sum(weights[len(variables) :], logits))

        losses = losses_in_chunks(
            score,
            tf.reshape(targets.ids, [-1]),
            tf.reshape(hidden, [-1, depth]),
            [*(value for _, value in trained), *biases],
            chunks=min(math.ceil(words / options["chunk_size"]), _MOST_CHUNKS_OF_POSITIONS),
            dtype=self.dtype,
        )
        losses *= self._one_if_chunks_are_right(hidden, state)
        losses = targets.finished(tf.reshape(losses, tf.shape(targets.ids)))
        return tf.ensure_shape(losses, labels.shape.merge_with(hidden.shape[:-1])), targets.counted

    def _reverse_rows(self, rows: Any, rank: int) -> Any:
        """Returns the logits of a matrix of hidden states, given as examples of this `rank`."""
        count = rows.shape[0] or tf.shape(rows)[0]
        logits = self._reverse(tf.reshape(rows, [count, *[1] * (rank - 2), rows.shape[1]]))
        return tf.reshape(logits, [count, self.embedding.input_dim])

    def _one_if_chunks_are_right(self, hidden: Any, state: Sequence[tuple[Any, Any]]) -> Any:
        """Tries a small batch whole, and a part of it as a chunk. Under XLA, NaN is the error."""
        shape = [2, *[3] * (hidden.shape.rank - 2), hidden.shape[-1]]
        rows = tf.random.stateless_normal([math.prod(shape[:-1]), shape[-1]], [0, 0])
        # The largest is left out of the chunk, which a scale for the whole tensor would notice.
        rows = tf.cast(tf.concat([4 * rows[:1], rows[1:]], 0), hidden.dtype)
        with _private.stop_recording(), keras.StatelessScope(state, collect_losses=True) as scope:
            whole = self._reverse(tf.reshape(rows, shape))
            part = self._reverse_rows(rows[:0:-1], hidden.shape.rank)
        if scope.losses:
            raise ValueError(self._refusal("adds a loss"))
        whole = tf.reshape(whole, [-1, self.embedding.input_dim])[:0:-1]
        dtypes = (hidden.dtype, part.dtype, tf.as_dtype(self.embedding.compute_dtype))
        rounding = 2**-5 if any(dtype.size == 2 for dtype in dtypes) else 2**-9
        whole, part = (tf.cast(x, tf.float32) for x in (whole, part))
        scale = tf.reduce_max(tf.where(tf.math.is_finite(whole), tf.abs(whole), 0.0))
        right = ~tf.reduce_any(tf.abs(whole - part) > rounding * scale)
        message = self._refusal("mixes positions or draws noise")
        checks = (
            []
            if _private.in_xla_context()
            else [tf.raw_ops.Assert(condition=right, data=[message])]
        )
        with tf.control_dependencies(checks):
            return tf.cast(tf.where(right, 1.0, math.nan), self.dtype)

    def _refusal(self, fault: str) -> str:
        return (
            f"The reverse call of `embedding` {fault}, so it cannot be run in chunks. Move that to "
            "a layer before the head, or give the head's logits to `CrossEntropyLoss`. Received: "
            f"embedding={self.embedding.name!r}"
        )


class StockReverseCall(ReverseCall):
    """The unquantized call of Keras's `ReversibleEmbedding`: a product and a soft cap."""

    def losses(self, labels: Any, hidden: Any, mask: Any, options: Options) -> tuple[Any, Any]:
        embedding, soft_cap = self.embedding, self.embedding.logit_soft_cap
        if embedding.tie_weights:
            table = _as_read_by(embedding, lambda: embedding.embeddings)
        else:
            table = tf.transpose(_as_read_by(embedding, lambda: embedding.reverse_embeddings))
        names = float_dtype(hidden.dtype).name, table.dtype.name
        product = tf.as_dtype(embedding.reverse_dtype or keras.backend.result_type(*names))
        rounded = product if product.size < self.dtype.size else self.dtype

        def finish(products: Any, *bias: Any) -> Any:
            return sum(bias, tf.cast(soft_capped(tf.cast(products, rounded), soft_cap), self.dtype))

        hidden, table = (tf.cast(tf.cast(x, rounded), self.dtype) for x in (hidden, table))
        plain = soft_cap is None and rounded == self.dtype
        return Table(table, self.bias, None if plain else finish).losses(
            labels, hidden, mask, options
        )
