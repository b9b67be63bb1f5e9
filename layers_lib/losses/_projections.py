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
import numpy as np
from keras import ops

from layers_lib._backends import backend
from layers_lib._backends.private_keras.calls import CallContext, autocast_to
from layers_lib._backends.private_keras.scopes import callers_autocast
from layers_lib._core.dtypes import dtype_of, float_dtype
from layers_lib._core.masks import alias
from layers_lib._core.shapes import merged_shape, with_checked_shape
from layers_lib._core.tensors import as_tensor, largest, nan_unless, passed
from layers_lib.losses._position_chunks import losses_in_chunks
from layers_lib.losses._targets import read_targets
from layers_lib.losses._vocabulary_chunks import Finish, soft_capped
from layers_lib.losses.chunked_cross_entropy import losses_and_counted

Options = Mapping[str, Any]

_MOST_CHUNKS_OF_POSITIONS = 64  # Each reads the whole table.


def projection_of(embedding: Any, bias: Any, dtype: str) -> "Table | ReverseCall":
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
        return (
            embedding.quantized_call(ops.arange(words, dtype="int32"))
            if quantized
            else embedding.embeddings
        )

    return Table(ops.cast(_as_read_by(embedding, table), dtype), bias)


def _as_read_by(embedding: Any, read: Any) -> Any:
    """Returns `read()`, with weights in the dtype that a call in the head's place would see."""
    with (
        callers_autocast() as enclosed,
        autocast_to(None if enclosed else embedding.compute_dtype),
    ):
        return as_tensor(read())


@dataclasses.dataclass(frozen=True)
class Table:
    """`finish(hidden @ table.T, bias)`, in the dtype of `table`."""

    table: Any
    bias: Any
    finish: Finish | None = None

    def logits(self, hidden: Any) -> Any:
        logits = ops.tensordot(ops.cast(hidden, self.table.dtype), self.table, [[-1], [-1]])
        return logits if self.bias is None else logits + self.bias

    def losses(self, labels: Any, hidden: Any, mask: Any, options: Options) -> tuple[Any, Any]:
        """Returns each position's loss, and whether it counts."""
        tensors = ops.cast(hidden, self.table.dtype), self.table, self.bias
        return losses_and_counted(
            labels, *tensors, mask, finish=self.finish, name="labels", **options
        )


@dataclasses.dataclass(frozen=True)
class ReverseCall:
    """`embedding(hidden, reverse=True) + bias`, in `dtype`."""

    embedding: Any
    bias: Any
    dtype: str

    def logits(self, hidden: Any) -> Any:
        logits = ops.cast(self._reverse(hidden), self.dtype)
        return logits if self.bias is None else logits + self.bias

    def _reverse(self, hidden: Any) -> Any:
        unmasked = alias(ops.cast(hidden, float_dtype(hidden.dtype)))
        with callers_autocast():
            return self.embedding(unmasked, reverse=True)

    def losses(self, labels: Any, hidden: Any, mask: Any, options: Options) -> tuple[Any, Any]:
        """Returns each position's loss, and whether it counts."""
        words, depth = self.embedding.input_dim, self.embedding.output_dim
        labels, hidden = as_tensor(labels), ops.cast(hidden, float_dtype(hidden.dtype))
        wide = ops.cast(hidden, self.dtype)
        targets = read_targets("labels", labels, wide, words, mask, options)
        # Even NaN at an ignored position must not reach a gradient. Zeros might be normalized.
        hidden = ops.where(targets.counted[..., None], hidden, ops.ones((), hidden.dtype))

        with autocast_to(None):
            state = [(variable, as_tensor(variable)) for variable in self.embedding.variables]
        trained = [(variable, value) for variable, value in state if variable.trainable]
        variables, biases = [v for v, _ in trained], [] if self.bias is None else [self.bias]
        context = CallContext()

        def score(ids: Any, rows: Any, weights: Sequence[Any]) -> Any:
            mapping = [*state, *zip(variables, weights, strict=False)]
            with context.restored(), keras.StatelessScope(mapping):
                logits = ops.cast(self._reverse_rows(rows, hidden.ndim), self.dtype)
            return targets.cross_entropy(ids, sum(weights[len(variables) :], logits))

        losses = losses_in_chunks(
            score,
            ops.reshape(targets.ids, [-1]),
            ops.reshape(hidden, [-1, depth]),
            [*(value for _, value in trained), *biases],
            chunks=min(math.ceil(words / options["chunk_size"]), _MOST_CHUNKS_OF_POSITIONS),
            dtype=self.dtype,
        )
        losses = losses * self._one_if_chunks_are_right(hidden, state)
        losses = targets.finished(ops.reshape(losses, ops.shape(targets.ids)))
        return with_checked_shape(
            losses, merged_shape(labels.shape, hidden.shape[:-1])
        ), targets.counted

    def _reverse_rows(self, rows: Any, rank: int) -> Any:
        """Returns the logits of a matrix of hidden states, given as examples of this `rank`."""
        count = ops.shape(rows)[0]
        logits = self._reverse(ops.reshape(rows, [count, *[1] * (rank - 2), rows.shape[1]]))
        return ops.reshape(logits, [count, self.embedding.input_dim])

    def _one_if_chunks_are_right(self, hidden: Any, state: Sequence[tuple[Any, Any]]) -> Any:
        """Tries a small batch whole, and a part as a chunk. When compiled, NaN is the error."""
        shape = [2, *[3] * (hidden.ndim - 2), hidden.shape[-1]]
        rows = np.random.default_rng(0).normal(size=[math.prod(shape[:-1]), shape[-1]])
        rows[0] *= 4  # The chunk leaves it out, which a scale for the whole tensor would notice.
        with (
            backend.gradients.unrecorded(),
            keras.StatelessScope(state, collect_losses=True) as scope,
        ):
            whole = self._reverse(as_tensor(rows.reshape(shape), dtype_of(hidden)))
            part = self._reverse_rows(as_tensor(rows[:0:-1].copy(), dtype_of(hidden)), hidden.ndim)
        if scope.losses:
            raise ValueError(self._refusal("adds a loss"))
        whole = ops.flip(ops.reshape(whole, [-1, self.embedding.input_dim])[1:], 0)
        dtypes = (dtype_of(hidden), dtype_of(part), self.embedding.compute_dtype)
        rounding = 2**-5 if any(dtype.endswith("16") for dtype in dtypes) else 2**-9
        whole, part = (ops.cast(x, "float32") for x in (whole, part))
        scale = largest(ops.where(ops.isfinite(whole), ops.abs(whole), 0.0))
        right = ~ops.any(ops.abs(whole - part) > rounding * scale)
        right = passed(right, self._refusal("mixes positions or draws noise"))
        return nan_unless(right, ops.ones((), self.dtype))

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
            table = ops.transpose(_as_read_by(embedding, lambda: embedding.reverse_embeddings))
        names = float_dtype(hidden.dtype), dtype_of(table)
        own = float_dtype(embedding.reverse_dtype or keras.backend.result_type(*names))
        rounded = own if int(own[-2:]) < int(self.dtype[-2:]) else self.dtype

        def finish(products: Any, *bias: Any) -> Any:
            return sum(
                bias, ops.cast(soft_capped(ops.cast(products, rounded), soft_cap), self.dtype)
            )

        hidden, table = (ops.cast(ops.cast(x, rounded), self.dtype) for x in (hidden, table))
        plain = soft_cap is None and rounded == self.dtype
        return Table(table, self.bias, None if plain else finish).losses(
            labels, hidden, mask, options
        )
