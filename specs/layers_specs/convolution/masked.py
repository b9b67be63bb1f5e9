"""The spec of PixelCNN's masked convolution."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Result, Shape, Weight, Weights, choice, spec
from layers_specs._layout import DATA_FORMATS
from layers_specs.convolution._shared import (
    KERNEL_AND_BIAS_KEYWORDS,
    Decoder,
    Sizes,
    kernel_and_bias,
    one_or_per_axis,
    per_axis,
)
from layers_specs.convolution.conv import Conv


@spec(
    cases={
        "rank": choice(2, 1, 3),
        "space": lambda rank: st.tuples(*[st.integers(1, 7 - rank)] * rank),
        "colors": choice(1, 3, 2.0),
        "channels": lambda colors: choice(int(colors), 2 * int(colors)),
        "filters": lambda colors: choice(2 * int(colors), int(colors)),
        "kernel_size": lambda rank: one_or_per_axis(choice(3, 1, 5 if rank < 3 else 3), rank),
        "mask_type": choice("B", "A", "a"),
        "use_bias": choice(True, False),
        "activation": choice(None, "tanh"),
        **KERNEL_AND_BIAS_KEYWORDS,
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "is not a positive whole number": [
            lambda MaskedConv: MaskedConv(0, 3),
            lambda MaskedConv: MaskedConv(1, 3, colors=0),
        ],
        "`kernel_size` is not odd": [
            lambda MaskedConv: MaskedConv(1, 2),
            lambda MaskedConv: MaskedConv(1, (3, 4)),
        ],
        "`mask_type` or `activation`": [{"mask_type": "C"}, {"activation": "rlu"}, {"use_bias": 2}],
        "`colors` does not divide": [
            lambda MaskedConv: MaskedConv(4, 3, colors=3),
            lambda MaskedConv: MaskedConv(3, 3, colors=3)(np.ones((1, 2, 2, 4))),
        ],
        "`inputs` does not have": [
            lambda MaskedConv: MaskedConv(1, 3)(np.ones((2, 3))),
            lambda MaskedConv: MaskedConv(1, (3, 3))(np.ones((1, 4, 1))),
        ],
        "`mask` has another shape": lambda MaskedConv: MaskedConv(1, 3)(
            np.ones((2, 4, 1)), mask=np.ones((1, 4))
        ),
    },
    causal=True,
)
class MaskedConv(Decoder):
    """Convolves so that each output sees only what comes before it in raster order.

    It is a `Conv` with `"same"` padding whose kernel counts as zero at every tap after the centre,
    with the last spatial axis running fastest. The channels and the filters are each split into
    `colors` consecutive groups. At the centre tap, a filter sees the earlier colours, and with
    `mask_type="B"` its own as well. A network that begins with type A and goes on with type B never
    sees the value that it predicts.

    Concatenating or normalizing channels mixes the colours up. The weights are `kernel`, at its
    full size, then `bias`. Hidden entries get no gradient, and the rows below the centre cost
    nothing.

    Args:
        filters: The number of output channels.
        kernel_size: The odd number of taps: one for all spatial axes, or a tuple with one for each.
        mask_type: `"A"` or `"B"`.
        colors: The number of values at one position that are predicted in turn.
        data_format: As in `Conv`.
        use_bias: Whether to add `bias`.
        activation: A Keras activation, by name or as a callable.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.

    Call arguments:
        inputs: `Float[batch *space channels]`. Only the number of channels must be known.
        mask: `Bool[batch *space]`. Masked inputs count as zeros, and the mask is passed on.

    Returns:
        `Float[batch *space {filters}]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding row by row, as in `Conv`.
        step: `step(x, state, *, mask=None)` returns `(y, state)` for the next rows. To sample a
            row, step from one state again as each of its values is filled in.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `filters` or `colors` is not a positive whole number.
        ValueError: If an entry of `kernel_size` is not odd.
        ValueError: If `mask_type` or `activation` is unknown, or `use_bias` is not a boolean.
        ValueError: If `colors` does not divide both `filters` and the number of channels.
        ValueError: If `inputs` does not have 1 to 3 spatial axes, as many as a tuple `kernel_size`.
        ValueError: If `mask` has another shape than documented.

    Examples:
        >>> pixel = np.array([[[[1.0, 10.0, 100.0]]]])
        >>> MaskedConv(3, 1, mask_type="A", colors=3, kernel_initializer="ones")(pixel)[0, 0, 0]
        [0.000, 1.000, 11.000]
        >>> MaskedConv(3, 1, mask_type="B", colors=3, kernel_initializer="ones")(pixel)[0, 0, 0]
        [1.000, 11.000, 111.000]
        >>> image = np.ones((1, 2, 3, 1))
        >>> MaskedConv(1, 3, mask_type="A", kernel_initializer="ones")(image)[..., 0]
        [[[0.000, 1.000, 1.000], [2.000, 4.000, 3.000]]]

    References:
        van den Oord, Kalchbrenner and Kavukcuoglu, 2016, "Pixel Recurrent Neural Networks",
        arXiv:1601.06759.
    """

    filters: int
    kernel_size: Sizes
    _: KW_ONLY
    mask_type: str = "B"
    colors: int = 1
    data_format: str | None = None
    use_bias: bool = True
    activation: Any = None
    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        sizes = per_axis(self.kernel_size, len(input_shape) - 2)
        return kernel_and_bias(self, (*sizes, input_shape[-1], self.filters))

    def call(self, inputs: Array, weights: Weights, mask: Array | None) -> Result:
        kernel = weights["kernel"].copy()
        *sizes, channels, filters = kernel.shape
        centre = [size // 2 for size in sizes]
        for *tap, channel, unit in np.ndindex(*kernel.shape):
            read = [*tap, channel * self.colors // channels]
            own = [*centre, unit * self.colors // filters]
            if read > own or (read == own and self.mask_type.upper() == "A"):
                kernel[*tap, channel, unit] = 0
        conv = Conv(self.filters, self.kernel_size, activation=self.activation)
        return conv.run({**weights, "kernel": kernel}, inputs=inputs, mask=mask)
