"""The spec of PixelCNN++'s gated residual block."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Probe, Result, Shape, Weight, Weights, choice, spec
from layers_specs._layout import DATA_FORMATS
from layers_specs.blocks._parts import PART_KEYWORDS, Dense, part_keywords, weights_of
from layers_specs.convolution._shared import Decoder, Padding, Sizes, sigmoid
from layers_specs.convolution.conv import Conv
from layers_specs.regularization.dropout import Dropout, Noise, search_kept


def _both_signs(x: Array) -> Array:
    both = np.concatenate([x, -x], -1)
    return np.where(both > 0, both, np.expm1(np.minimum(both, 0)))


def _on(*shapes: Shape) -> Callable[..., Any]:
    """A trigger that calls the block on a list of inputs of `shapes`."""
    return lambda GatedResidualBlock: GatedResidualBlock()([np.ones(shape) for shape in shapes])


def _leave_out_the_condition(GatedResidualBlock: Any) -> None:
    block = GatedResidualBlock()
    block.build([(2, 4, 4, 1), (2, 3)])
    block(np.ones((2, 4, 4, 1)))


@spec(
    cases={
        "rate": choice(0.0, 0.5),
        "channels": choice(2, 1),
        # Dropout can be read off only where each position stands alone.
        "kernel_size": lambda rate: 1 if rate else choice((2, 3), 2, (3, 1)),
        "padding": choice(("causal", "same"), "causal", "Same"),
        "count": choice(1, 2, 3),
        "inputs": lambda count: [None] * count,
        **PART_KEYWORDS,
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "`Conv` would refuse": [lambda target: target(0), lambda target: target(padding="valid")],
        "`rate` is not": [lambda target: target(rate=1), {"seed": 0.5}],
        "`inputs` does not have": [
            lambda target: target()(np.ones((2, 4, 1))),
            _on((2, 4, 4, 1), (2, 4, 1, 1)),
            _on((2, 4, 4, 1), (1, 3)),
            _on((2, 4, 4, 1), (2, 4, 1)),
            _on((2, 4, 4, 1), (2, 3), (2, 3)),
            _on((2, 4, 4, 1), (2, 3), (2, 4, 4, 1)),
            _leave_out_the_condition,
        ],
        "In decoding": lambda target: target(3, "same").initial_state(1, step_shape=[4, 1]),
    },
    takes_mask=lambda rate, training: not (rate and training),
    causal=lambda padding: padding != "Same",
)
class GatedResidualBlock(Decoder):
    """PixelCNN++'s residual block, on convolutions that look only up, or only up and left.

    With `both(v) = elu(concatenate([v, -v]))`:

    - `h = first(both(x)) + dense(both(auxiliary))`
    - `value, gate = split(second(dropout(both(h))) + dense(condition))`
    - `y = x + value * sigmoid(gate)`

    The defaults make the paper's block for the rows above; `GatedResidualBlock(2, "causal")` makes
    the one for the pixels above and to the left. Both see their own position, so `shift` the
    network's inputs first. The weights are those of `first`, the auxiliary's `Dense`, `second`, and
    the condition's `Dense`, which has no bias.

    Args:
        kernel_size: That of both convolutions, as in `Conv`.
        padding: `"same"` or `"causal"`, or one for each axis, as in `Conv`.
        data_format: As in `Conv`. It holds for `x` and `auxiliary` alike.
        rate: The probability of dropping in training, as in `Dropout`.
        seed: Makes the sequence of draws repeatable.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        kernel_regularizer: A penalty on each kernel, as in Keras.

    Call arguments:
        inputs: `[Float[batch height width channels], Float[batch height width a], Float[batch b]]`.
            `x`, then `auxiliary`, such as the other stream or a skip connection, then `condition`,
            such as a class. Either may be left out, and `x` alone needs no list. Any number of
            spatial axes that suits `kernel_size` and `padding` will do.
        mask: `Bool[batch height width]`. The mask of `x`. The convolutions see masked positions as
            zeros, and it is passed on.
        training: Whether to drop.

    Returns:
        `Float[batch height width channels]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding row by row, as in `Conv`. `step_shape` is that of `x`, and builds an unbuilt
            block for `x` alone.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, with no dropout. Its `x` is the
            next rows of `inputs`.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `Conv` would refuse `kernel_size` or `padding`, or the padding is `"valid"`.
        ValueError: If `rate` is not at least 0 and below 1, or `seed` is not a whole number.
        ValueError: If `inputs` does not have those shapes, or has other parts than at the first
            call.
        ValueError: In decoding, if `padding` on axis 1 is not `"causal"`.

    Examples:
        >>> x = np.zeros((1, 2, 2, 1))
        >>> x[0, 1, 0] = 1.0
        >>> GatedResidualBlock(2, "causal", kernel_initializer="ones")(x)[0, :, :, 0]
        [[0.0000, 0.0000], [1.0309, 0.0637]]

    References:
        Salimans, Karpathy, Chen and Kingma, 2017, "PixelCNN++", arXiv:1701.05517.
    """

    kernel_size: Sizes = (2, 3)
    padding: Padding = ("causal", "same")
    _: KW_ONLY
    data_format: str | None = None
    rate: float = 0.0
    seed: int | None = None
    kernel_initializer: Any = "glorot_uniform"
    kernel_regularizer: Any = None

    def _parts(self, channels: int) -> dict[str, Any]:
        keywords = part_keywords(self)
        return {
            "first": Conv(channels, self.kernel_size, 1, self.padding, **keywords),
            "auxiliary": Dense(channels, **keywords),
            "second": Conv(2 * channels, self.kernel_size, 1, self.padding, **keywords),
            "condition": Dense(2 * channels, use_bias=False, **keywords),
        }

    def weights(self, input_shape: Any) -> list[Weight]:
        x, *others = input_shape if isinstance(input_shape, list) else [input_shape]
        shapes = dict.fromkeys(("first", "second"), (*x[:-1], 2 * x[-1]))
        for shape in others:
            shapes |= {"condition": shape} if len(shape) == 2 else {"auxiliary": (2 * shape[-1],)}
        parts = self._parts(x[-1]).items()
        return [w for n, part in parts if n in shapes for w in weights_of(n, part, shapes[n])]

    def draw_noise(self, rng: np.random.Generator, input_shape: list[Shape]) -> Noise:
        *positions, channels = input_shape[0]
        return Dropout(self.rate).draw_noise(rng, (*positions, 2 * channels)) if self.rate else {}

    def recover_noise(self, probe: Probe, inputs: list[Array], weights: Weights) -> Noise:
        def forward(x: list[Array], kept: Array) -> Array:
            return np.asarray(self.call(x, weights, None, {"kept": kept}).outputs)

        depth = 2 * inputs[0].shape[-1]
        return search_kept(lambda x: probe(x)[0], forward, inputs, depth) if self.rate else {}

    def call(
        self, inputs: Any, weights: Weights, mask: Array | None, noise: Noise | None
    ) -> Result:
        x, *others = inputs if isinstance(inputs, list) else [inputs]

        def run(name: str, values: Array) -> Any:
            part = self._parts(x.shape[-1])[name]
            return part.run(weights, under=name, inputs=values, mask=mask).outputs

        h = run("first", _both_signs(x))
        h = h + sum(run("auxiliary", _both_signs(a)) for a in others if a.ndim > 2)
        h = run("second", Dropout(self.rate).call(_both_signs(h), noise or None))
        h = h + sum(run("condition", c[:, None, None]) for c in others if c.ndim == 2)
        value, gate = np.split(h, 2, -1)
        return Result(x + value * sigmoid(gate), mask=mask)
