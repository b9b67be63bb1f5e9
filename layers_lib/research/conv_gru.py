"""The Neural GPU's convolutional GRU."""

from typing import Any

import keras
from keras import ops

from layers_lib._core.arguments import boolean, real_number
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.layout import LayerWithLayout
from layers_lib._core.masks import zeroed
from layers_lib._core.replicas import mean_to_add
from layers_lib._core.shapes import Shape
from layers_lib._core.windows import Padding, Sizes, check_same_rank, checked_sizes
from layers_lib.blocks._parts import Block, size_keeping_padding
from layers_lib.sequence.shift import shift

_SATURATION = 0.9


@keras.saving.register_keras_serializable(package="layers_lib")
class ConvGRU(Block, LayerWithLayout):
    """One step of the Neural GPU: a GRU with no inputs, whose state is a sequence or an image.

    `y = g * x + (1 - g) * dropout(tanh(candidate(r * x)))`

    The gates are `r = squash(reset(x))` and `g = squash(update(x))`, with `squash(v) = clip(1.2 *
    sigmoid(v) - 0.1, 0, 1)`. Call the layer on its own outputs for each further step. The weights
    are those of the convolutions `reset`, `update` and `candidate`, whose biases start at 1, 1, 0.

    With `diagonal`, `squash(v) = clip((v + 1) / 2, 0, 1)` and the biases start at 0.5, 0.7 and 0.
    The `x` of `g * x` then moves along the last spatial axis: the last third of its channels one
    position back, and the third before them one forward. Thirds are rounded down.

    Args:
        kernel_size: As in `Conv`.
        padding: `"same"` or `"causal"`, or one for each axis, as in `Conv`.
        data_format: As in `Conv`.
        dilation_rate: As in `Conv`.
        diagonal: Whether to use diagonal gates.
        saturation_penalty: With `diagonal`, each call adds a loss: this times the mean of
            `max(abs(v) - 0.9, 0)` over both gates' real positions.
        rate: The probability of dropping in training, as in `Dropout`.
        seed: Makes the sequence of draws repeatable.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        kernel_regularizer: A penalty on each kernel, as in Keras.

    Call arguments:
        inputs: `Float[batch *space channels]`. The state, with 1 to 3 spatial axes.
        mask: `Bool[batch *space]`. Masked positions count as zeros, and the mask is passed on.
        training: Whether to drop.

    Returns:
        `Float[batch *space channels]`, in the layer's compute dtype.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `Conv` would refuse `kernel_size`, `padding`, `dilation_rate` or `inputs`, or
            the padding is `"valid"`.
        ValueError: If `diagonal` is not a boolean, or the last spatial axis is causal with it.
        ValueError: If `saturation_penalty` is negative, or is given without diagonal gates.
        ValueError: If `rate` is not at least 0 and below 1, or `seed` is not a whole number.

    Examples:
        >>> ConvGRU(3, kernel_initializer="zeros")(np.array([[[1.0], [2.0]]]))[0, :, 0]
        [0.77727, 1.55454]
        >>> x = np.array([[[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]]])
        >>> ConvGRU(3, diagonal=True, kernel_initializer="zeros")(x)[0]
        [[0.850, 0.000, 1.700], [1.700, 0.850, 0.000]]

    References:
        Kaiser and Sutskever, 2016, "Neural GPUs Learn Algorithms", arXiv:1511.08228. Freivalds and
        Liepins, 2017, "Improving the Neural GPU Architecture for Algorithm Learning",
        arXiv:1702.08727.
    """

    def __init__(
        self,
        kernel_size: Sizes,
        padding: Padding = "same",
        *,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        diagonal: bool = False,
        saturation_penalty: float = 0.0,
        rate: float = 0.0,
        seed: int | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            rate, seed, kernel_initializer, kernel_regularizer, data_format=data_format, **kwargs
        )
        self.kernel_size = checked_sizes("kernel_size", kernel_size)
        self.padding = size_keeping_padding(padding)
        self.dilation_rate = checked_sizes("dilation_rate", dilation_rate)
        self.diagonal = boolean("diagonal", diagonal)
        self.saturation_penalty = real_number("saturation_penalty", saturation_penalty, minimum=0)
        check_same_rank(*self._geometry())
        if self.diagonal and keras.tree.flatten(self.padding)[-1] == "causal":
            raise ValueError(
                "`diagonal` gates move the state both ways along the last spatial axis, so its "
                f"`padding` must be 'same'. Received: padding={padding!r}"
            )
        if self.saturation_penalty and not self.diagonal:
            raise ValueError(
                "`saturation_penalty` needs `diagonal=True`. "
                f"Received: saturation_penalty={saturation_penalty!r}"
            )

    def _geometry(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in ("kernel_size", "padding", "dilation_rate")]

    def build(self, input_shape: Shape) -> None:
        shape = self._layout.shape_to_last(input_shape)

        def conv(name: str, bias: float) -> Any:
            start = keras.initializers.Constant(bias)
            options = {**dict(self._geometry()), "bias_initializer": start}
            return self._conv(name, shape, shape[-1], **options)

        self.reset = conv("reset", 0.5 if self.diagonal else 1.0)
        self.update = conv("update", 0.7 if self.diagonal else 1.0)
        self.candidate = conv("candidate", 0.0)
        self.dropout.build(shape)
        self.input_spec = self._layout.input_spec(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        x = zeroed(self._layout.to_last(ops.cast(inputs, self.compute_dtype)), mask)
        raw = [self.reset(x), self.update(x)]
        reset, update = (
            ops.clip((v + 1) / 2 if self.diagonal else 1.2 * ops.sigmoid(v) - 0.1, 0, 1)
            for v in raw
        )
        if self.saturation_penalty:
            self.add_loss(self.saturation_penalty * _saturation(ops.concatenate(raw, -1), mask))
        candidate = self.dropout(ops.tanh(self.candidate(reset * x)), training=training)
        carried = _moved(x) if self.diagonal else x
        return self._layout.from_last(update * carried + (1 - update) * candidate)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        own = {"diagonal": self.diagonal, "saturation_penalty": self.saturation_penalty}
        return super().get_config() | dict(self._geometry()) | own


def _saturation(gates: Any, mask: Any) -> Any:
    excess = ops.relu(ops.abs(ops.cast(gates, wide_dtype(gates.dtype))) - _SATURATION)
    total, count = (ops.sum(zeroed(x, mask)) for x in (excess, ops.ones_like(excess)))
    return mean_to_add(total, count)


def _moved(x: Any) -> Any:
    third = x.shape[-1] // 3
    if not third:
        return x
    still, forward, back = x[..., : -2 * third], x[..., -2 * third : -third], x[..., -third:]
    return ops.concatenate([still, shift(forward, 1, axis=-2), shift(back, -1, axis=-2)], -1)
