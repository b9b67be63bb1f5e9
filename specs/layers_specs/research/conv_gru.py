"""The spec of the Neural GPU's convolutional GRU."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Layer, Probe, Shape, Weight, Weights, choice, spec
from layers_specs._layout import DATA_FORMATS
from layers_specs.blocks._parts import PART_KEYWORDS, part_keywords, weights_of
from layers_specs.convolution._shared import Padding, Sizes, one_or_per_axis, sigmoid
from layers_specs.convolution.conv import Conv
from layers_specs.regularization.dropout import Dropout, Noise


@spec(
    cases={
        "rank": choice(1, 2),
        "space": lambda rank: st.tuples(*[st.integers(1, 4)] * rank),
        "channels": choice(3, 4, 1),
        "kernel_size": lambda rank: one_or_per_axis(st.integers(1, 3), rank),
        "diagonal": choice(False, True),
        "padding": lambda diagonal: "same" if diagonal else choice("same", "causal"),
        "dilation_rate": choice(1, 2),
        "saturation_penalty": lambda diagonal: choice(0.0, 0.5) if diagonal else 0.0,
        "rate": choice(0.0, 0.5),
        **PART_KEYWORDS,
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "`Conv` would refuse": [
            lambda ConvGRU: ConvGRU(0),
            lambda ConvGRU: ConvGRU(3, padding="valid"),
            lambda ConvGRU: ConvGRU(3, dilation_rate=0),
            lambda ConvGRU: ConvGRU(3)(np.ones((2, 3))),
        ],
        "`diagonal` is not": [
            lambda ConvGRU: ConvGRU(3, diagonal=2),
            lambda ConvGRU: ConvGRU(3, "causal", diagonal=True),
        ],
        "`saturation_penalty` is negative": [
            lambda ConvGRU: ConvGRU(3, diagonal=True, saturation_penalty=-1),
            lambda ConvGRU: ConvGRU(3, saturation_penalty=1),
        ],
        "`rate` is not": [lambda ConvGRU: ConvGRU(3, rate=1), {"seed": 0.5}],
    },
    takes_mask=lambda rate, training: not (rate and training),
    causal=lambda padding: padding == "causal",
)
class ConvGRU(Layer):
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

    kernel_size: Sizes
    padding: Padding = "same"
    _: KW_ONLY
    data_format: str | None = None
    dilation_rate: Sizes = 1
    diagonal: bool = False
    saturation_penalty: float = 0.0
    rate: float = 0.0
    seed: int | None = None
    kernel_initializer: Any = "glorot_uniform"
    kernel_regularizer: Any = None

    def _conv(self, channels: int, bias: float = 0.0) -> Conv:
        keywords: dict[str, Any] = {
            "dilation_rate": self.dilation_rate,
            "bias_initializer": bias or "zeros",
        }
        keywords |= part_keywords(self)
        return Conv(channels, self.kernel_size, 1, self.padding, **keywords)

    def weights(self, input_shape: Shape) -> list[Weight]:
        biases = (0.5, 0.7, 0.0) if self.diagonal else (1.0, 1.0, 0.0)
        return [
            weight
            for name, bias in zip(("reset", "update", "candidate"), biases, strict=True)
            for weight in weights_of(name, self._conv(input_shape[-1], bias), input_shape)
        ]

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape) -> Noise:
        return Dropout(self.rate).draw_noise(rng, input_shape) if self.rate else {}

    def recover_noise(self, probe: Probe, inputs: Array, weights: Weights) -> Noise:
        """A shut gate hides the noise, so it probes at many sizes and both signs: some open it."""
        if not self.rate:
            return {}
        lead = np.zeros(inputs.shape)
        for x in (inputs, np.full_like(inputs, 4.0), np.full_like(inputs, -4.0), 0 * inputs):
            lead += self._lead_of_kept(probe, x, weights)
        for size in (64.0, -64.0, 1024.0, -1024.0):
            lead += self._lead_of_kept(probe, np.full_like(inputs, size), weights)
        return {"kept": lead > 0}

    def _lead_of_kept(self, probe: Probe, x: Array, weights: Weights) -> Array:
        found = np.asarray(probe(x)[0], float)
        dropped, kept = (self.call(x, weights, None, {"kept": np.array(k)}) for k in (0, 1))
        return np.nan_to_num((abs(found - dropped) - abs(found - kept)) / (1 + abs(found)) ** 2)

    def call(
        self, inputs: Array, weights: Weights, mask: Array | None, noise: Noise | None
    ) -> Array:
        x = inputs if mask is None else np.where(mask[..., None], inputs, 0)

        def convolved(name: str, values: Array) -> Any:
            return self._conv(x.shape[-1]).run(weights, under=name, inputs=values).outputs

        def gate(name: str) -> Array:
            v = convolved(name, x)
            return np.asarray(
                np.clip((v + 1) / 2 if self.diagonal else 1.2 * sigmoid(v) - 0.1, 0, 1)
            )

        candidate = np.tanh(convolved("candidate", gate("reset") * x))
        carried, third = x.copy(), x.shape[-1] // 3
        if self.diagonal and third:
            carried[..., -2 * third :] = 0
            carried[..., 1:, -2 * third : -third] = x[..., :-1, -2 * third : -third]
            carried[..., :-1, -third:] = x[..., 1:, -third:]
        g = gate("update")
        return g * carried + (1 - g) * Dropout(self.rate).call(candidate, noise or None)
