"""The spec of the mixture of experts."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Shape, Weight, Weights, choice, spec
from layers_specs.convolution._shared import Decoder, activate


@spec(
    cases={
        "experts": choice(3, 2.0, 5),
        "hidden_units": choice(3, 2.0),
        "top_k": choice(2, 1),
        "renormalize": choice(None, False, True),
        "balance": choice(0.01, 1, 0),
        "activation": choice("silu", "tanh"),
        "gated": choice(True, False),
        "kernel_initializer": "glorot_uniform",  # A router of equal weights has only ties.
        "kernel_regularizer": choice(None, "l2"),
    },
    raises={
        "is out of range": [
            {"experts": 0},
            {"hidden_units": 1.5},
            {"top_k": 6},
            {"renormalize": "no"},
            {"balance": -1},
            {"activation": "slu"},
            {"gated": 2},
        ],
        "`inputs` has no": lambda MixtureOfExperts: MixtureOfExperts(2, 2)(np.ones(3)),
        "`mask` does not": lambda MixtureOfExperts: MixtureOfExperts(2, 2)(
            np.ones((2, 3, 4)), mask=np.ones((2, 1), bool)
        ),
    },
    causal=True,
)
class MixtureOfExperts(Decoder):
    """Sends each position through the few feed-forward blocks that a router chooses for it.

    `y = sum(weight[e] * expert[e](x))` over the `top_k` largest of `p = softmax(x @ router)`.

    No position is dropped, and the cost follows `top_k`, not the number of experts. The router
    computes in at least float32, and of equal experts takes the first. An expert is a dense
    `FeedForward` with no biases. The weights are `router`, `[depth, experts]`, then the experts'
    stacked kernels: `hidden_kernel`, `[experts, depth, hidden_units]` or twice as wide, and
    `output_kernel`, `[experts, hidden_units, depth]`.

    In training it passes `balance * experts * sum(f * mean(p))` to `add_loss`, where `f` is each
    expert's share of all assignments. Both are over the real positions of the whole batch, however
    replicas share it.

    Args:
        experts: Their number.
        hidden_units: The depth inside each.
        top_k: How many each position goes through.
        renormalize: Whether `weight` is `p` divided by its sum over the chosen experts, or `p`
            itself. `None` means yes unless `top_k` is 1, where the router would get no gradient.
        balance: The weight of the loss that evens out the experts' loads.
        activation: A Keras activation, by name, or a function that treats each position alone.
        gated: As in `FeedForward`.
        kernel_initializer: Gives the router and each expert's kernels their first values.
        kernel_regularizer: A penalty on each of the three weights, as in Keras.

    Call arguments:
        inputs: `Float[batch time depth]`, or any other rank from 2.
        mask: `Bool[batch time]`. Masked positions stay out of the loss. It is passed on.
        training: Whether to add the loss.

    Returns:
        `Float[batch time depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` returns an
            empty tuple.
        step: `step(x, state, *, mask=None)` returns `(y, state)`.

    Raises:
        ValueError: If an option is out of range: `experts`, `hidden_units`, `top_k`,
            `renormalize`, `balance`, `activation` or `gated`.
        ValueError: If `inputs` has no known depth, or too few axes.
        ValueError: If `mask` does not have the shape of the positions.

    Examples:
        >>> options = {"activation": "relu", "gated": False, "kernel_initializer": "ones"}
        >>> MixtureOfExperts(4, 3, **options)(np.array([[[2.0]]]))
        [[[6.000]]]
        >>> MixtureOfExperts(4, 3, top_k=1, **options)(np.array([[[2.0]]]))
        [[[1.500]]]

    References:
        Shazeer et al., 2017, "Outrageously Large Neural Networks", arXiv:1701.06538. Fedus, Zoph
        and Shazeer, 2021, "Switch Transformers", arXiv:2101.03961. Gale et al., 2022, "MegaBlocks",
        arXiv:2211.15841.
    """

    experts: int
    hidden_units: int
    _: KW_ONLY
    top_k: int = 2
    renormalize: bool | None = None
    balance: float = 0.01
    activation: Any = "silu"
    gated: bool = True
    kernel_initializer: Any = "glorot_uniform"
    kernel_regularizer: Any = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        depth, experts, units = input_shape[-1], int(self.experts), int(self.hidden_units)
        shapes = {
            "router": (depth, experts),
            "hidden_kernel": (experts, depth, units * (1 + self.gated)),
            "output_kernel": (experts, units, depth),
        }
        start, penalty = self.kernel_initializer, self.kernel_regularizer
        return [
            Weight(name, shape, start, regularizer=penalty, stacked=len(shape) == 3)
            for name, shape in shapes.items()
        ]

    def _route(self, inputs: Array, weights: Weights) -> tuple[Array, Array]:
        """Returns each expert's probability, and whether it is chosen."""
        logits = inputs @ weights["router"]
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        ranks = np.argsort(np.argsort(-logits, axis=-1, kind="stable"), axis=-1)
        return odds / odds.sum(-1, keepdims=True), ranks < self.top_k

    def call(self, inputs: Array, weights: Weights) -> Array:
        probabilities, chosen = self._route(inputs, weights)
        shares = probabilities * chosen
        if self.top_k > 1 if self.renormalize is None else self.renormalize:
            shares = shares / shares.sum(-1, keepdims=True)
        outputs = np.zeros(inputs.shape)
        for e in range(int(self.experts)):
            hidden = inputs @ weights["hidden_kernel"][e]
            value, gate = np.split(hidden, 2, -1) if self.gated else (1, hidden)
            result = value * activate(gate, self.activation) @ weights["output_kernel"][e]
            outputs += shares[..., e, None] * result
        return outputs

    def added_loss(
        self, inputs: Array, weights: Weights, mask: Array | None, training: bool
    ) -> Array:
        real = inputs.reshape(-1, inputs.shape[-1]) if mask is None else inputs[mask != 0]
        if not (training and len(real)):
            return np.zeros(())
        probabilities, chosen = self._route(real, weights)
        loads = chosen.mean(0) / self.top_k
        return np.asarray(self.balance * self.experts * loads @ probabilities.mean(0))
