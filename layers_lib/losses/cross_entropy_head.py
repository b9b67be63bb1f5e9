"""The output layer that brings `chunked_cross_entropy` to `fit`."""

import warnings
from typing import Any, Self

import keras
import tensorflow as tf

from layers_lib import _private
from layers_lib._arguments import boolean, whole_number
from layers_lib._tensors import wide_dtype
from layers_lib.losses.chunked_cross_entropy import checked_options, losses_and_counted


@keras.saving.register_keras_serializable(package="layers_lib")
class CrossEntropyHead(keras.Layer):
    """Turns hidden states into a loss over a large vocabulary, or into logits.

    Given `labels`, it returns their `chunked_cross_entropy` and passes its mean to `add_loss`.
    Ignored and masked positions stay out of that mean. So make the labels an input of the model,
    and compile it with no loss. Without `labels` it returns all the logits, for generation.
    Like any added loss, the mean is over one batch, and `sample_weight` does not reach it.

    The weights are `table` (Glorot uniform), unless it is tied, then `bias` (zeros).

    Args:
        vocabulary_size: The number of words.
        embedding: A `keras.layers.Embedding` whose table the head uses in place of its own. The
            two are still tied after the model is saved and loaded.
        use_bias: Whether to add a bias to the logits.
        label_smoothing: As in `chunked_cross_entropy`.
        ignore_class: As in `chunked_cross_entropy`.
        convention: As in `chunked_cross_entropy`.
        subtract_entropy: As in `chunked_cross_entropy`.
        chunk_size: As in `chunked_cross_entropy`.

    Call arguments:
        inputs: `Float[batch *positions depth]`. The hidden states.
        labels: `Num[batch *positions]`. Each position's word.
        mask: `Bool[batch *positions]`. Masked positions get a loss of 0. The mask is passed on.

    Returns:
        `Float[batch *rest]`, in at least float32: each position's nats if there are `labels`, and
        otherwise its logits, on a last axis of `vocabulary_size`.

    Raises:
        ValueError: If an option is out of range: `vocabulary_size`, `label_smoothing`,
            `ignore_class`, `convention` or `chunk_size`.
        ValueError: If `embedding` is not an embedding of this vocabulary and the inputs' depth.
        ValueError: If `mask` does not match the leading axes of `labels`.
        InvalidArgumentError: If an entry of `labels` is neither a word nor `ignore_class`. Under
            XLA its loss is NaN.

    Examples:
        >>> CrossEntropyHead(4)(np.zeros((1, 2, 8)), labels=np.array([[3, 0]]))
        [[1.386, 1.386]]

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
            and embedding.quantization_mode is None
        ):
            raise ValueError(
                "`embedding` must be an unquantized `keras.layers.Embedding` whose `input_dim` is "
                f"`vocabulary_size`, {self.vocabulary_size}. Received: embedding={embedding!r}"
            )
        self.embedding = embedding
        if embedding is not None:
            _private.keep_shared(embedding)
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

    def call(self, inputs: Any, labels: Any = None, mask: Any = None) -> Any:
        table = self.own_table if self.embedding is None else self.embedding.embeddings
        dtype = wide_dtype(self.compute_dtype)
        hidden, table = (tf.cast(tf.convert_to_tensor(x), dtype) for x in (inputs, table))
        bias = None if self.bias is None else tf.cast(self.bias.value, dtype)
        if labels is None:
            logits = tf.tensordot(hidden, table, [[-1], [-1]])
            return logits if bias is None else logits + bias
        mask = _private.get_mask(inputs) if mask is None else mask
        losses, counted = losses_and_counted(
            labels, hidden, table, bias, mask, name="labels", **self._options
        )
        count = tf.reduce_sum(tf.cast(counted, tf.int32))
        self.add_loss(tf.reduce_sum(losses) / tf.cast(tf.maximum(count, 1), dtype))
        return losses

    def compute_output_spec(self, inputs: Any, labels: Any = None, mask: Any = None) -> Any:
        words = (self.vocabulary_size,) if labels is None else ()
        return keras.KerasTensor((*inputs.shape[:-1], *words), wide_dtype(self.compute_dtype).name)

    def compute_output_shape(self, inputs_shape: Any, labels_shape: Any = None) -> Any:
        return (*inputs_shape[:-1], *((self.vocabulary_size,) if labels_shape is None else ()))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "vocabulary_size": self.vocabulary_size,
            "embedding": keras.saving.serialize_keras_object(self.embedding),
            "use_bias": self.use_bias,
            **self._options,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        embedding = keras.saving.deserialize_keras_object(config["embedding"])
        if embedding is not None and not _private.is_saving_or_loading():
            warnings.warn(
                "This CrossEntropyHead gets its own copy of `embedding`: a config or a clone "
                "cannot keep two layers tied. Use `model.save` and `load_model`, which do.",
                stacklevel=2,
            )
        return cls(**config | {"embedding": embedding})
