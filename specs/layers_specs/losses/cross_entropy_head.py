"""The spec of the output layer for a large vocabulary."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Kit, Layer, Shape, Weight, Weights, choice, spec
from layers_specs.losses._smoothed_targets import (
    BAD_CHUNKED_OPTIONS,
    CHUNKED_CASES,
    constant,
    nats,
    some_labels,
)


def _head_labels(
    rng: np.random.Generator, shape: Shape, vocabulary_size: int, ignore_class: Any
) -> Array:
    return some_labels(rng, shape, vocabulary_size, ignore_class)


def _head_weights(rng: np.random.Generator, shape: Shape, labels: Any, weighted: bool) -> Any:
    if labels is None or not weighted:
        return None
    return rng.uniform(0.1, 2, shape) * (rng.random(shape) < 0.8)


def _tie_to_an_embedding_that_mixes_positions(CrossEntropyHead: Any, kit: Kit) -> None:
    stock: Any = kit.layers.ReversibleEmbedding

    class Mixing(stock):
        def call(self, inputs: Any, reverse: bool = False) -> Any:
            return super().call(kit.ops.cumsum(inputs, 1) if reverse else inputs, reverse)

    CrossEntropyHead(5, embedding=Mixing(5, 2))(np.ones((1, 3, 2)), np.ones((1, 3)))


def _head_given(**keywords: Any) -> Callable[..., Any]:
    return lambda target: target(3)(np.ones((2, 5, 4)), np.ones((2, 5)), **keywords)


@spec(
    cases={
        "vocabulary_size": st.integers(1, 9),
        "use_bias": choice(False, True),
        "labels": _head_labels,
        "weighted": choice(False, True),
        "sample_weight": _head_weights,
        **CHUNKED_CASES,
    },
    raises={
        "an option is out of range": [{"vocabulary_size": 0, "labels": None}, *BAD_CHUNKED_OPTIONS],
        "is not an embedding": [
            lambda CrossEntropyHead, kit: CrossEntropyHead(5, embedding=kit.layers.Dense(5)),
            lambda CrossEntropyHead, kit: CrossEntropyHead(5, embedding=kit.layers.Embedding(6, 2)),
            lambda CrossEntropyHead, kit: CrossEntropyHead(5, embedding=kit.layers.Embedding(5, 2))(
                np.ones((1, 3))
            ),
        ],
        "does not match the leading axes": [
            _head_given(mask=np.ones(5)),
            _head_given(sample_weight=np.ones(5)),
        ],
        "is given without": lambda CrossEntropyHead: CrossEntropyHead(3)(
            np.ones((2, 4)), sample_weight=np.ones(2)
        ),
        "cannot stay tied": lambda CrossEntropyHead, kit: CrossEntropyHead.from_config(
            CrossEntropyHead(5, embedding=kit.layers.Embedding(5, 2)).get_config()
        ),
        "each position by itself": _tie_to_an_embedding_that_mixes_positions,
        "neither a word nor": {"vocabulary_size": 4, "labels": constant(4)},
    },
    wide_output=True,
)
class CrossEntropyHead(Layer):
    """Turns hidden states into a loss over a large vocabulary, or into logits.

    `loss = sum(sample_weight * nats) / sum(sample_weight)`

    Given `labels`, it returns their weighted `chunked_cross_entropy` and passes this mean to
    `add_loss`. So make the labels and any weights inputs of the model, and compile it with no
    loss. The sums are over the whole batch, however replicas share it, without ignored and masked
    positions. If no weight is left, the loss is 0. Without `labels` it returns all the logits, for
    generation.

    A tied head follows its embedding as it is now, with LoRA and quantized. If the embedding can be
    called with `reverse=True`, as a `ReversibleEmbedding` can, the logits and their gradients are
    those of that call, with its own output table, soft cap and precision. The bias comes after.

    The weights are `table` (Glorot uniform), unless it is tied, then `bias` (zeros).

    Args:
        vocabulary_size: The number of words.
        embedding: A `keras.layers.Embedding` that the head uses in place of its own table. The two
            are still tied after the model is saved and loaded, pickled or deep-copied, also if a
            backbone makes the embedding for itself.
        use_bias: Whether to add a bias to the logits.
        label_smoothing: As in `chunked_cross_entropy`.
        ignore_class: As in `chunked_cross_entropy`.
        convention: As in `chunked_cross_entropy`.
        subtract_entropy: As in `chunked_cross_entropy`.
        chunk_size: As in `chunked_cross_entropy`. A reverse call that is quantized or overridden
            runs on chunks of the positions instead: as many as of the words, up to 64.

    Call arguments:
        inputs: `Float[batch *positions depth]`. The hidden states.
        labels: `Num[batch *positions]`. Each position's word.
        mask: `Bool[batch *positions]`. Masked positions get a loss of 0. The mask is passed on.
        sample_weight: `Float[batch *positions]`, or only its leading axes. `None` means 1. The
            argument of `fit` with this name does not reach the head.
        training: It changes only speed and rounding. In training, the forward pass may find the
            mean's gradient too, on chunks of the positions, which spares one large product.

    Returns:
        `Float[batch *rest]`, in at least float32: each position's weighted nats if there are
        `labels`, and otherwise its logits, on a last axis of `vocabulary_size`.

    Raises:
        ValueError: If an option is out of range: `vocabulary_size`, `label_smoothing`,
            `ignore_class`, `convention` or `chunk_size`.
        ValueError: If `embedding` is not an embedding of this vocabulary and the inputs' depth.
        ValueError: If `mask` or `sample_weight` does not match the leading axes of `labels`.
        ValueError: If `sample_weight` is given without `labels`.
        ValueError: If the head cannot stay tied to `embedding`: in `clone_model`, `from_config`,
            JSON or a legacy `.h5` file.
        InvalidArgumentError: If the reverse call of `embedding` does not treat each position by
            itself, without noise. Under XLA the loss is NaN.
        InvalidArgumentError: If an entry of `labels` is neither a word nor `ignore_class`. Under
            XLA its loss is NaN.

    Examples:
        >>> CrossEntropyHead(4)(np.zeros((1, 2, 8)), labels=np.array([[3, 0]]))
        [[1.386, 1.386]]
        >>> labels, weights = np.array([[3, 0]]), np.array([[2.0, 0.0]])
        >>> CrossEntropyHead(4)(np.zeros((1, 2, 8)), labels=labels, sample_weight=weights)
        [[2.773, 0.000]]

    References:
        Press and Wolf, 2017, "Using the Output Embedding to Improve Language Models",
        arXiv:1608.05859.
    """

    vocabulary_size: int
    _: dataclasses.KW_ONLY
    embedding: Any = None
    use_bias: bool = False
    label_smoothing: float = 0.0
    ignore_class: int | None = None
    convention: str = "keras"
    subtract_entropy: bool = False
    chunk_size: int = 512

    def weights(self, input_shape: Shape) -> list[Weight]:
        table = Weight("table", (self.vocabulary_size, input_shape[-1]), "glorot_uniform")
        return [table, *([Weight("bias", table.shape[:1], "zeros")] if self.use_bias else [])]

    def call(
        self,
        inputs: Array,
        weights: Weights,
        mask: Array | None,
        labels: Array | None = None,
        *,
        sample_weight: Array | None = None,
    ) -> Array:
        logits = inputs @ weights["table"].T + weights.get("bias", 0)
        if labels is None:
            return logits
        shares = self._shares(labels, mask, sample_weight)
        return np.where(shares != 0, shares * nats(labels, logits, vars(self)), 0.0)

    def added_loss(
        self, outputs: Array, labels: Array | None, mask: Array | None, sample_weight: Array | None
    ) -> Any:
        if labels is None:
            return 0.0
        total = self._shares(labels, mask, sample_weight).sum()
        return outputs.sum() / total if total else 0.0

    def _shares(self, labels: Array, mask: Array | None, sample_weight: Array | None) -> Array:
        counts = (labels != self.ignore_class) & (True if mask is None else mask)
        return np.asarray(counts if sample_weight is None else (counts.T * sample_weight.T).T)
