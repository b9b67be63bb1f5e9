"""The spec of DropConnect."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Probe, Result, Shape, Weight, Weights, choice, spec
from layers_specs._kernels import SHOWING_CASES, inner_weights, refusals, run_with, shown_kernel
from layers_specs.convolution._shared import Decoder
from layers_specs.regularization.dropout import Noise


@spec(
    cases={
        **SHOWING_CASES,
        "rate": choice(0.5, 0.25, 0),
        "kernels": choice(None, ["kernel"]),
        "seed": choice(None, 7, 0.0),
    },
    raises={
        **refusals(0.5),
        "`rate` is not": [{"rate": -0.1}, {"rate": 1}, {"seed": 0.5}],
        "`kernels` is not": [{"kernels": "kernel"}, {"kernels": ()}, {"kernels": ("bias",)}],
    },
    takes_mask=lambda training: not training,  # A mask would hide the taps from the probe.
    causal=True,
)
class DropConnect(Decoder):
    """Sets random entries of a layer's kernels to zero in training.

    Each entry is dropped with probability `rate`, and the others are divided by `1 - rate`. One
    draw serves the whole batch and every step of a sequence. It is fresh at each call and on each
    replica. At inference the kernels are used as they are. The weights are those of `layer`.

    Args:
        layer: A layer that `WeightNorm` takes. Its dtype policy is the wrapper's.
        rate: The probability of dropping.
        kernels: The names of the kernels to drop from, or `None` for all. AWD-LSTM uses
            `["recurrent_kernel"]`.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch time channels]`, or whatever else `layer` takes. Other keywords are
            passed on.
        mask: `Bool[batch time]`. Passed to `layer`.
        training: Whether to drop. Passed to `layer`.

    Returns:
        `Float[batch time filters]`, or whatever else `layer` returns.

    Methods:
        fold: `fold()` returns a plain copy of `layer`, for inference.
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, through the `step` of `layer`.

    Raises:
        TypeError: If `layer` is none of those.
        ValueError: If it is given another `dtype` than the wrapped layer's.
        ValueError: If `layer` is quantized to integers or has LoRA. Do either after `fold`.
        ValueError: If `rate` is not at least 0 and below 1, or `seed` is not a whole number.
        ValueError: If `kernels` is not a list of names of the layer's kernels.
        ValueError: In decoding, if `layer` has no `step`.

    Examples:
        >>> layer = DropConnect(Conv(50, 1, kernel_initializer="ones"), 0.5, seed=0)
        >>> np.unique(keras.ops.convert_to_numpy(layer(np.ones((1, 1, 1)), training=True)))
        [0.000, 2.000]
        >>> np.unique(keras.ops.convert_to_numpy(layer(np.ones((1, 1, 1)))))
        [1.000]

    References:
        Wan, Zeiler, Zhang, LeCun and Fergus, 2013, "Regularization of Neural Networks using
        DropConnect", ICML. Merity, Keskar and Socher, 2017, "Regularizing and Optimizing LSTM
        Language Models", arXiv:1708.02182.
    """

    layer: Any
    rate: float
    _: KW_ONLY
    kernels: Sequence[str] | None = None
    seed: int | None = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        return inner_weights(self.layer, input_shape)

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape, weights: Weights) -> Noise:
        return {"kept": np.asarray(rng.random(weights["layer/kernel"].shape) >= self.rate)}

    def recover_noise(self, probe: Probe, inputs: Array) -> Noise:
        return {"kept": shown_kernel(probe, inputs, self.layer.kernel_size)}

    def call(
        self, inputs: Array, weights: Weights, mask: Array | None, noise: Noise | None
    ) -> Result:
        kernel = weights["layer/kernel"]
        kernel = kernel if noise is None else kernel * noise["kept"] / (1 - self.rate)
        return run_with(self.layer, weights, {"kernel": kernel}, inputs, mask)
