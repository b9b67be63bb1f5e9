"""The output layer that brings `chunked_cross_entropy` to `fit`."""

from typing import Any, Self

import keras
from keras import ops

from layers_lib._backends.private_keras.sharing import keep_shared
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, whole_number
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import mask_of
from layers_lib._core.replicas import mean_to_add
from layers_lib._core.tensors import as_tensor
from layers_lib.losses import _projections, _tying
from layers_lib.losses._weighting import weights_like
from layers_lib.losses.chunked_cross_entropy import checked_options


@keras.saving.register_keras_serializable(package="layers_lib")
class CrossEntropyHead(keras.Layer):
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

    def __init__(
        self,
        vocabulary_size: int,
        *,
        embedding: keras.layers.Embedding | None = None,
        use_bias: bool = False,
        label_smoothing: float = 0.0,
        ignore_class: int | None = None,
        convention: str = "keras",
        subtract_entropy: bool = False,
        chunk_size: int = 512,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)  # Labels must not pass through 16 bits.
        self.vocabulary_size = whole_number("vocabulary_size", vocabulary_size, minimum=1)
        if embedding is not None and not (
            isinstance(embedding, keras.layers.Embedding)
            and embedding.input_dim == self.vocabulary_size
        ):
            raise ValueError(
                "`embedding` must be a `keras.layers.Embedding` whose `input_dim` is "
                f"`vocabulary_size`, {self.vocabulary_size}. Received: embedding={embedding!r}"
            )
        self.embedding = embedding
        if embedding is not None:
            keep_shared(embedding)
        self.use_bias = boolean("use_bias", use_bias)
        self._options = checked_options(
            label_smoothing, ignore_class, convention, subtract_entropy, chunk_size
        )
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        depth = input_shape[-1]
        if depth is None or (self.embedding is not None and depth != self.embedding.output_dim):
            raise ValueError(
                "The last axis of `inputs` must be known, and be the `output_dim` of `embedding` "
                f"if there is one. Received: inputs of shape {input_shape}"
            )
        if self.embedding is None:
            shape = (self.vocabulary_size, depth)
            self.own_table = self.add_weight(shape, "glorot_uniform", name="table", autocast=False)
        elif not self.embedding.built:
            self.embedding.build(None)
        self.input_spec = keras.InputSpec(axes={-1: depth})
        self.bias = None
        if self.use_bias:
            words = (self.vocabulary_size,)
            self.bias = self.add_weight(words, "zeros", name="bias", autocast=False)

    def call(
        self,
        inputs: Any,
        labels: Any = None,
        mask: Any = None,
        *,
        sample_weight: Any = None,
        training: bool | None = None,
    ) -> Any:
        ragged.refuse(inputs)
        dtype = wide_dtype(self.compute_dtype)
        bias = None if self.bias is None else ops.cast(self.bias.value, dtype)
        projection = (
            _projections.Table(as_tensor(self.own_table, dtype), bias)
            if self.embedding is None
            else _projections.projection_of(self.embedding, bias, dtype)
        )
        if labels is None:
            if sample_weight is not None:
                raise ValueError("`sample_weight` weights a loss. Pass `labels` too, or neither.")
            return projection.logits(as_tensor(inputs))
        mask = mask_of(inputs, mask)

        def weights_of(counted: Any) -> Any:
            return weights_like(ops.cast(counted, dtype), sample_weight, counted)

        options = self._options | {"expected_weights": weights_of if training else None}
        losses, counted = projection.losses(labels, as_tensor(inputs), mask, options)
        weights = weights_like(losses, sample_weight, counted)
        if sample_weight is not None:
            losses = ops.where((weights == 0) & ~ops.isfinite(losses), 0, losses) * weights
        self.add_loss(mean_to_add(ops.sum(losses), ops.sum(weights)))
        return losses

    def compute_output_spec(
        self,
        inputs: Any,
        labels: Any = None,
        mask: Any = None,
        *,
        sample_weight: Any = None,
        training: bool | None = None,
    ) -> Any:
        words = (self.vocabulary_size,) if labels is None else ()
        return keras.KerasTensor((*inputs.shape[:-1], *words), wide_dtype(self.compute_dtype))

    def compute_output_shape(self, inputs_shape: Any, labels_shape: Any = None) -> Any:
        return (*inputs_shape[:-1], *((self.vocabulary_size,) if labels_shape is None else ()))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "vocabulary_size": self.vocabulary_size,
            **_tying.tie_config(self, CrossEntropyHead),
            "use_bias": self.use_bias,
            **self._options,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        embedding = _tying.tied_embedding(config["embedding"], config.pop("embedding_path", []))
        return cls(**config | {"embedding": embedding})
