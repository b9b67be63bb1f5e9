"""Dropout of elements or of whole slices."""

from collections.abc import Sequence
from typing import Any

import keras

from layers_lib._core import noise, ragged
from layers_lib._core.arguments import boolean
from layers_lib._core.dtypes import dtype_of, is_float
from layers_lib._core.seeds import seed_generator


@keras.saving.register_keras_serializable(package="layers_lib")
class Dropout(keras.layers.Layer):
    """Sets random elements, or whole slices, to zero in training.

    Each element is dropped with probability `rate`, and the others are divided by `1 - rate`.
    Elements that differ only along `shared_axes` are dropped together. On `[batch time depth]`:

    - `shared_axes=-1` is word dropout: it drops whole embedding vectors.
    - `shared_axes=1` is variational or spatial dropout: it drops a channel at every step.
    - `shared_axes=(1, 2)` drops whole examples. On a residual branch, that is stochastic depth.

    The draw is fresh at each call and, unlike that of Keras's `Dropout`, on each replica. The
    draw and the division are done in at least float32, so a 16-bit policy does not round `rate`.
    At inference the layer does nothing.

    Args:
        rate: The probability of dropping.
        shared_axes: The axis or axes along which one draw is shared. Their sizes may be unknown.
        rescale: Whether to divide by `1 - rate`, which keeps the expected value. Without it, the
            layer also takes integers, such as token ids.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch *positions depth]`, or any other rank. It may be ragged, and then so
            are the outputs.
        mask: `Bool[batch *positions]`. Passed on: a dropped word is still a real position.
        training: Whether to drop.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype. Integers keep theirs.

    Raises:
        ValueError: If `rate` is not from 0 to 1, or is 1 with `rescale`.
        ValueError: If `shared_axes` holds anything but axes of the inputs.
        ValueError: If `rescale` is not a boolean, or `seed` is not a whole number.
        ValueError: If `inputs` are not floats and `rescale` is set.

    Examples:
        >>> Dropout(0.5)(np.array([[1.0, 2.0]]))
        [[1.000, 2.000]]
        >>> word_dropout = Dropout(0.5, shared_axes=-1, seed=0)
        >>> words = word_dropout(np.ones((1, 50, 3)), training=True)
        >>> np.unique(words[0], axis=0)
        [[0.000, 0.000, 0.000], [2.000, 2.000, 2.000]]
        >>> np.unique(Dropout(0.5, rescale=False, seed=0)(np.full((1, 50), 257), training=True))
        [0, 257]

    References:
        Srivastava et al., 2014, "Dropout: A Simple Way to Prevent Neural Networks from
        Overfitting", JMLR 15. Iyyer et al., 2015, "Deep Unordered Composition Rivals Syntactic
        Methods for Text Classification", ACL.
    """

    def __init__(
        self,
        rate: float,
        *,
        shared_axes: int | Sequence[int] = (),
        rescale: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.rescale = boolean("rescale", rescale)
        self.rate = noise.checked_rate(rate, rescaled=self.rescale)
        self.shared_axes = noise.checked_axes(shared_axes)
        self.seed = noise.checked_seed(seed)
        self.seed_generator = seed_generator(self.seed)
        self.supports_masking = True

    def build(self, input_shape: Sequence[int | None]) -> None:
        noise.require_axes(self.shared_axes, input_shape)

    def call(self, inputs: Any, training: bool = False) -> Any:
        if self.rescale and not is_float(inputs):
            raise ValueError(
                "`inputs` must be floats to be divided by `1 - rate`. Cast them, or pass "
                f"`rescale=False` to drop token ids. Received: inputs of dtype {dtype_of(inputs)!r}"
            )
        if not training or self.rate == 0:
            return inputs
        x, _, restore = ragged.as_dense(inputs, axes=self.shared_axes)
        shape = noise.shared_shape(x, self.shared_axes)
        outputs = noise.without(x, noise.coins(shape, self.rate, self.seed_generator))
        return restore(noise.rescaled(outputs, self.rate) if self.rescale else outputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, inputs: Any, training: bool = False) -> Any:
        # Keras would declare the compute dtype, for integers too.
        dtype = self.compute_dtype if is_float(inputs) else inputs.dtype
        return keras.KerasTensor(inputs.shape, dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "rate": self.rate,
            "shared_axes": self.shared_axes,
            "rescale": self.rescale,
            "seed": self.seed,
        }
