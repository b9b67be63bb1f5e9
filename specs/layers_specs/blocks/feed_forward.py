"""The spec of the feed-forward block."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Layer, Probe, Shape, Weight, Weights, choice, spec
from layers_specs.blocks._parts import PART_KEYWORDS, Dense, part_keywords, weights_of
from layers_specs.convolution._shared import Decoder, Sizes, activate
from layers_specs.convolution.conv import Conv
from layers_specs.regularization.dropout import Dropout, Noise, first_shared, search_kept


@spec(
    cases={
        "hidden_units": choice(3, 2.0),
        "units": choice(None, 2),
        "rate": choice(0.0, 0.5),
        # Dropout can be read off only where each position stands alone, and no unit is dead.
        "activation": lambda rate: choice("tanh", "sigmoid", *([] if rate else ["relu"])),
        "kernel_sizes": lambda rate: choice((1, 1), *([] if rate else [(3, 1), [2, 3], (1, 2)])),
        "shared_axes": choice((), 1),
        "gated": choice(False, True),
        "padding": choice("same", "causal", "Causal"),
        "separable": choice(False, True),
        "use_bias": choice(True, False),
        **PART_KEYWORDS,
    },
    raises={
        "`hidden_units` or `units`": [{"hidden_units": 0}, {"units": 1.5}],
        "`kernel_sizes` is not": [
            lambda FeedForward: FeedForward(2, kernel_sizes=3),
            lambda FeedForward: FeedForward(2, kernel_sizes=(3, 3, 3)),
            lambda FeedForward: FeedForward(2, kernel_sizes=(3, 0)),
        ],
        "`activation` or `padding`": [{"activation": "rlu"}, {"padding": "valid"}],
        "is not a boolean": [{"gated": "no"}, {"separable": 2}, {"use_bias": None}],
        "`Dropout` would refuse": [
            lambda FeedForward: FeedForward(2, rate=1),
            {"seed": 0.5},
            {"shared_axes": 3},
        ],
        "`inputs` has no": [
            lambda FeedForward: FeedForward(2)(np.ones(3)),
            lambda FeedForward: FeedForward(2, kernel_sizes=(3, 1))(np.ones((2, 3))),
        ],
        "In decoding": lambda FeedForward: FeedForward(2, kernel_sizes=(3, 1)).initial_state(
            1, step_shape=[1]
        ),
    },
    causal=lambda padding, kernel_sizes: padding != "same" or kernel_sizes == (1, 1),
)
class FeedForward(Decoder):
    """The Transformer's feed-forward block: dense, gated or convolutional.

    `y = output(dropout(activation(hidden(x))))`

    With `gated`, `hidden` is twice as wide, and its first half is multiplied by the activation of
    its second. That is GLU with `"sigmoid"`, SwiGLU with `"silu"` and GEGLU with `"gelu"`. The
    weights are those of `hidden`, then those of `output`.

    Args:
        hidden_units: The depth between the two.
        units: The depth of the outputs. `None` means that of the inputs.
        activation: A Keras activation, by name or as a callable.
        gated: Whether to use a gated linear unit.
        kernel_sizes: The kernel sizes of `hidden` and `output`. A size of 1 makes a Keras `Dense`,
            and any other, which may be per axis, a `Conv`.
        padding: `"same"` or `"causal"`, for the convolutions.
        separable: Whether the convolutions are depthwise separable.
        use_bias: Whether the two have biases.
        rate: The probability of dropping a hidden unit in training, as in `Dropout`.
        shared_axes: The axis or axes along which one draw is shared, as in `Dropout`.
        seed: Makes the sequence of draws repeatable.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        kernel_regularizer: A penalty on each kernel, as in Keras.

    Call arguments:
        inputs: `Float[batch time depth]`. Dense blocks take any rank from 2, and convolutional ones
            1 to 3 spatial axes. The depth is last, whatever Keras's `image_data_format()`. It may
            be ragged, and then so are the outputs.
        mask: `Bool[batch time]`. The convolutions see masked positions as zeros. It is passed on.
        training: Whether to drop.

    Returns:
        `Float[batch time new_depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`. The state is a tuple with each convolution's.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, with no dropout.

    Raises:
        ValueError: If `hidden_units` or `units` is not a positive whole number.
        ValueError: If `kernel_sizes` is not a pair of sizes.
        ValueError: If `activation` or `padding` is not one of its options.
        ValueError: If `gated`, `separable` or `use_bias` is not a boolean.
        ValueError: If `Dropout` would refuse `rate`, `shared_axes` or `seed`.
        ValueError: If `inputs` has no known depth, or too few axes.
        ValueError: In decoding, if there is a convolution and `padding` is not `"causal"`.

    Examples:
        >>> x = np.array([[[1.0, 2.0], [-4.0, 1.0]]])
        >>> FeedForward(4, kernel_initializer="ones")(x)
        [[[12.000, 12.000], [0.000, 0.000]]]
        >>> FeedForward(4, 1, gated=True, kernel_initializer="ones")(x)
        [[[36.000], [0.000]]]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762. Shazeer, 2020, "GLU
        Variants Improve Transformer", arXiv:2002.05202.
    """

    hidden_units: int
    units: int | None = None
    _: KW_ONLY
    activation: Any = "relu"
    gated: bool = False
    kernel_sizes: Sequence[Sizes] = (1, 1)
    padding: str = "same"
    separable: bool = False
    use_bias: bool = True
    rate: float = 0.0
    shared_axes: int | Sequence[int] = ()
    seed: int | None = None
    kernel_initializer: Any = "glorot_uniform"
    kernel_regularizer: Any = None

    def _parts(self, depth: int) -> list[Layer]:
        widths = int(self.hidden_units) * (1 + self.gated), self.units or depth
        shared = {"use_bias": self.use_bias, **part_keywords(self)}
        return [
            Dense(width, **shared)
            if size == 1
            else Conv(width, size, 1, self.padding, separable=self.separable, **shared)
            for width, size in zip(widths, self.kernel_sizes, strict=True)
        ]

    def _hidden_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], int(self.hidden_units))

    def weights(self, input_shape: Shape) -> list[Weight]:
        hidden, output = self._parts(input_shape[-1])
        first = weights_of("hidden", hidden, input_shape)
        return first + weights_of("output", output, self._hidden_shape(input_shape))

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape) -> Noise:
        shape = self._hidden_shape(input_shape)
        dropout = Dropout(self.rate, shared_axes=self.shared_axes)
        return dropout.draw_noise(rng, shape) if self.rate else {}

    def recover_noise(self, probe: Probe, inputs: Array, weights: Weights) -> Noise:
        def forward(x: Array, kept: Array) -> Array:
            return self.call(x, weights, None, {"kept": kept})

        if not self.rate:
            return {}
        found = search_kept(lambda x: probe(x)[0], forward, inputs, int(self.hidden_units))
        return {"kept": first_shared(found["kept"], self.shared_axes)}

    def call(
        self, inputs: Array, weights: Weights, mask: Array | None, noise: Noise | None
    ) -> Array:
        hidden, output = self._parts(inputs.shape[-1])
        h = hidden.run(weights, under="hidden", inputs=inputs, mask=mask).outputs
        value, gate = np.split(h, 2, -1) if self.gated else (1, h)
        h = Dropout(self.rate).call(value * activate(gate, self.activation), noise or None)
        return np.asarray(output.run(weights, under="output", inputs=h, mask=mask).outputs)
