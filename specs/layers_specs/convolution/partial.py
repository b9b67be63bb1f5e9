"""The spec of the partial convolution."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Layer, Result, Shape, Weight, Weights, choice, spec
from layers_specs._layout import DATA_FORMATS
from layers_specs.convolution._shared import (
    KERNEL_AND_BIAS_KEYWORDS,
    PADDINGS,
    Padding,
    Sizes,
    activate,
    keeps_alignment,
    kernel_and_bias,
    one_or_per_axis,
    per_axis,
    room_for,
    steps_causally,
)
from layers_specs.convolution.conv import Conv


def _holes(rng: np.random.Generator, shape: Shape) -> Array:
    return (rng.random(shape) < 0.6).astype(np.float32)


def _on(*shapes: Shape, **keywords: Any) -> Callable[..., Any]:
    """A trigger that calls the layer on a list of inputs of `shapes`."""
    return lambda PartialConv: PartialConv(1, 3)([np.ones(shape) for shape in shapes], **keywords)


@spec(
    cases={
        "rank": choice(2, 1, 3),
        "filters": choice(2, 1),
        "kernel_size": lambda rank: one_or_per_axis(st.integers(1, 3), rank),
        "strides": lambda rank: one_or_per_axis(choice(1, 2), rank),
        "padding": lambda rank: one_or_per_axis(PADDINGS, rank),
        "dilation_rate": lambda rank: one_or_per_axis(choice(1, 2), rank),
        "space": lambda rank, kernel_size, strides, padding, dilation_rate: room_for(
            rank, [kernel_size], strides, padding, [dilation_rate]
        ),
        "use_bias": choice(True, False),
        "activation": choice(None, "sigmoid"),
        "inputs": [None, _holes],
        **KERNEL_AND_BIAS_KEYWORDS,
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "`Conv` would refuse": [
            lambda PartialConv: PartialConv(0, 3),
            lambda PartialConv: PartialConv(1, (3, 3), strides=(1, 1, 1)),
            lambda PartialConv: PartialConv(1, 3, padding="full"),
            lambda PartialConv: PartialConv(1, 3, use_bias="no"),
            lambda PartialConv: PartialConv(1, 3, activation="rlu"),
        ],
        "`inputs` is not a list": [
            lambda PartialConv: PartialConv(1, 3)(np.ones((2, 4, 1))),
            _on((2, 4, 1)),
            _on((2, 4), (2, 4)),
            _on((2, 4, 3), (2, 4, 2)),
            _on((2, 4, 3), (1, 4, 1)),
            _on((2, 4, 3), (2, 1)),
        ],
        "`mask` has another shape": _on((2, 4, 1), (2, 4, 1), mask=np.ones((1, 4))),
    },
    takes_mask=keeps_alignment,
    causal=steps_causally,
)
class PartialConv(Layer):
    """Convolves the known part of an image, and scales each window up to make good its holes.

    `y = activation(convolve(x * known) * size / count + bias)`

    Here `size` is the number of values in a window, and `count` is how many of them are known.
    Padding is never known, so borders are renormalized too. Holes are left out, whatever they hold.
    A window with no known value gives 0 and stays a hole, and every other becomes known.

    The weights are `kernel`, then `bias`, interchangeable with those of `Conv`.

    Args:
        filters: The number of output channels.
        kernel_size: As in `Conv`.
        strides: As in `Conv`.
        padding: As in `Conv`.
        data_format: As in `Conv`. It holds for `x` and `known` alike.
        use_bias: Whether to add `bias`.
        dilation_rate: As in `Conv`.
        activation: A Keras activation, by name or as a callable.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.

    Call arguments:
        inputs: `[Float[batch *space channels], Num[batch *space #channels]]`. `x`, then `known`,
            which is 0 or false at the holes and anything else elsewhere. It may leave out the
            channel axis.
        mask: `Bool[batch *space]`. The Keras mask of `x`. Masked positions are holes too, and the
            mask is passed on as in `Conv`.

    Returns:
        `[Float[batch *new_space {filters}], Float[batch *new_space 1]]`. `y`, then the new `known`,
        in ones and zeros. Both are in the layer's compute dtype.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `Conv` would refuse one of the arguments.
        ValueError: If `inputs` is not a list of two tensors of those shapes, with 1 to 3 spatial
            axes.
        ValueError: If `mask` has another shape than documented, or `Conv` refuses it.

    Examples:
        >>> conv = PartialConv(1, 3, padding="valid", kernel_initializer="ones")
        >>> ones, one_hole = np.ones((1, 3, 3, 1)), np.arange(9).reshape(1, 3, 3, 1) != 4
        >>> both = lambda x, known: [y[0, 0, 0, 0] for y in conv([x, known])]
        >>> both(ones, ones), both(ones, one_hole)
        ([9.000, 1.000], [9.000, 1.000])
        >>> both(np.nan * ones, 0 * ones)
        [0.000, 0.000]
        >>> PartialConv(1, 3, kernel_initializer="ones")([ones, ones])[0][0, 0, :, 0]
        [9.000, 9.000, 9.000]

    References:
        Liu et al., 2018, "Image Inpainting for Irregular Holes Using Partial Convolutions",
        arXiv:1804.07723, and "Partial Convolution based Padding", arXiv:1811.11718.
    """

    filters: int
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Padding = "same"
    _: KW_ONLY
    data_format: str | None = None
    use_bias: bool = True
    dilation_rate: Sizes = 1
    activation: Any = None
    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None

    def weights(self, input_shape: list[Shape]) -> list[Weight]:
        sizes = per_axis(self.kernel_size, len(input_shape[0]) - 2)
        return kernel_and_bias(self, (*sizes, input_shape[0][-1], self.filters))

    def call(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Result:
        x, known = inputs[0], np.broadcast_to(inputs[1] != 0, inputs[0].shape)
        conv = Conv(1, self.kernel_size, self.strides, self.padding)
        conv.dilation_rate = self.dilation_rate
        ones = np.ones_like(weights["kernel"][..., :1])
        count = conv.run({"kernel": ones}, inputs=1.0 * known, mask=mask).outputs
        total = conv.run({"kernel": weights["kernel"]}, inputs=np.where(known, x, 0), mask=mask)
        y = total.outputs * ones.size / np.maximum(count, 1) + weights.get("bias", 0)
        y = np.where(count > 0, activate(y, self.activation), 0)
        return Result([y, 1.0 * (count > 0)], mask=total.mask)
