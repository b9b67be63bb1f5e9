"""The spec of the residual connection."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Kit, Probe, Shape, Weight, Weights, choice, spec
from layers_specs.blocks._parts import weights_of
from layers_specs.convolution._shared import Decoder
from layers_specs.convolution.conv import Conv
from layers_specs.normalization.group_normalization import InstanceNorm
from layers_specs.normalization.layer_normalization import LayerNorm
from layers_specs.normalization.rms_normalization import RMSNorm
from layers_specs.regularization.dropout import Dropout, Noise, first_shared

_CAUSAL = Conv(3, 2, padding="causal", activation="sigmoid")


def _normalize_ragged_rows(Residual: Any, kit: Kit) -> None:
    outputs = Residual(kit.layers.ReLU())(kit.ragged([[[1.0, 3.0]], [], [[2.0, 0.0]]]))
    np.testing.assert_allclose(outputs.values, [[1, 4], [3, 0]], 1e-5)


@spec(
    cases={
        "depth": 3,
        "layer": choice(_CAUSAL, Conv(3, 3, activation="sigmoid")),
        "norm": lambda norm_first: choice(
            "layer", None, "rms", LayerNorm(epsilon=0.5, center=False), *["Instance"] * norm_first
        ),
        "norm_first": choice(True, False),
        "rezero": choice(False, True),
        # Dropout cannot be read off through a norm that comes after it.
        "rate": lambda norm, norm_first: choice(0.0, 0.5) if norm_first or not norm else 0.0,
        "shared_axes": choice((), 1, (1, 2)),
        "seed": choice(None, 7, 0.0),
    },
    raises={
        "`layer` is not a Keras layer": lambda Residual: Residual(np.tanh),
        "`norm` is not": {"norm": "lair"},
        "is not a boolean": [{"norm_first": "no"}, {"rezero": 2}],
        "`Dropout` would refuse": [{"rate": 1}, {"shared_axes": 3}, {"seed": 0.5}],
        "does not return one tensor": [
            lambda Residual, Conv: Residual(Conv(1, 1))(np.ones((2, 4, 3))),
            lambda Residual, Conv: Residual(Conv(3, 2, strides=4))(np.ones((2, 4, 3))),
            lambda Residual, kit: Residual(kit.layers.GRU(3, return_state=True))(
                np.ones((2, 4, 3))
            ),
        ],
        "In decoding": [
            lambda Residual, kit: Residual(kit.layers.Dense(1)).initial_state(1, step_shape=[1]),
            lambda Residual, Conv: Residual(Conv(1, 1), norm="instance").initial_state(
                1, step_shape=[1]
            ),
        ],
    },
    accepts={"Ragged inputs work": _normalize_ragged_rows},
    causal=lambda layer, norm: layer is _CAUSAL and norm != "Instance",
)
class Residual(Decoder):
    """Adds a layer's outputs to its inputs, with a norm before the layer or after the sum.

    `y = x + gate * dropout(layer(norm(x)))`, or `y = norm(x + gate * dropout(layer(x)))`

    An attention layer, whose call takes a `query` and a `value`, attends to its own inputs unless a
    `value` is given. `build` knows of no other keywords, so if you call it yourself and they affect
    the weights of `layer`, build that first. The weights are `gate` if there is one, the norm's,
    then those of `layer`.

    Args:
        layer: Any layer that keeps the shape of its inputs.
        norm: A name, a layer to copy or `None`, as in `ConvBlock`. Around one of our
            channels-first layers it is as in a channels-first block. Otherwise a name means the
            last axis.
        norm_first: Whether the norm comes before `layer`. Otherwise it comes after the sum.
        rezero: Whether `gate` is a trained number that starts at 0. Otherwise it is 1.
        rate: The probability of dropping in training, as in `Dropout`.
        shared_axes: As in `Dropout`. Sharing all but the batch axis gives stochastic depth.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch time depth]`, or any other rank. Other keywords are passed to `layer`.
            Ragged inputs work if `layer` and the norm take them.
        mask: `Bool[batch time]`. The norm and `layer` both get it, and it is passed on.
        training: Whether to drop. Passed to the norm and to `layer`.

    Returns:
        `Float[batch time depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding, as in `Conv`. The state is that of `layer`.
        step: `step(x, state, *, mask=None, **call_keywords)` returns `(y, state)`, with no dropout.
            `layer` gets the keywords that it takes.

    Raises:
        TypeError: If `layer` is not a Keras layer.
        ValueError: If `norm` is not a known name, a layer or `None`.
        ValueError: If `norm_first` or `rezero` is not a boolean.
        ValueError: If `Dropout` would refuse `rate`, `shared_axes` or `seed`.
        ValueError: If `layer` does not return one tensor of the shape that it was given.
        ValueError: In decoding, if `layer` has no `step`, or `norm` looks at other steps.

    Examples:
        >>> x, total = np.array([[[1.0, 3.0]]]), Conv(2, 1, kernel_initializer="ones")
        >>> Residual(total, norm=None)(x)
        [[[5.000, 7.000]]]
        >>> Residual(total, norm_first=False)(x)
        [[[-1.000, 1.000]]]
        >>> Residual(total, norm=None, rezero=True)(x)
        [[[1.000, 3.000]]]

    References:
        Xiong et al., 2020, "On Layer Normalization in the Transformer Architecture",
        arXiv:2002.04745. Bachlechner et al., 2020, "ReZero is All You Need", arXiv:2003.04887.
    """

    layer: Any
    _: KW_ONLY
    norm: Any = "layer"
    norm_first: bool = True
    rezero: bool = False
    rate: float = 0.0
    shared_axes: int | Sequence[int] = ()
    seed: int | None = None

    def _norm(self) -> Any:
        named = {"layer": LayerNorm(), "rms": RMSNorm(), "instance": InstanceNorm()}
        return named[self.norm.lower()] if isinstance(self.norm, str) else self.norm

    def weights(self, input_shape: Shape) -> list[Weight]:
        gate = [Weight("gate", (), "zeros")] if self.rezero else []
        norm = weights_of("norm", self._norm(), input_shape) if self.norm else []
        return gate + norm + weights_of("layer", self.layer, input_shape)

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape) -> Noise:
        dropout = Dropout(self.rate, shared_axes=self.shared_axes)
        return dropout.draw_noise(rng, input_shape) if self.rate else {}

    def recover_noise(self, probe: Probe, inputs: Array) -> Noise:
        if not self.rate:
            return {}
        return {"kept": first_shared(probe(np.zeros_like(inputs))[0] != 0, self.shared_axes)}

    def call(
        self, inputs: Array, weights: Weights, mask: Array | None, noise: Noise | None
    ) -> Array:
        def run(part: Any, name: str, x: Array) -> Array:
            return part.run(weights, under=name, inputs=x, mask=mask).outputs if part else x

        x = run(self._norm(), "norm", inputs) if self.norm_first else inputs
        branch = Dropout(self.rate).call(run(self.layer, "layer", x), noise or None)
        y = inputs + weights.get("gate", 1) * branch
        return y if self.norm_first else run(self._norm(), "norm", y)
