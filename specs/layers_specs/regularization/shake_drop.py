"""The spec of ShakeDrop."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Layer, Probe, Result, Shape, choice, spec
from layers_specs.regularization.dropout import Noise, first_shared, shared_shape


def not_a_pair(*arguments: Any) -> list[Callable[..., Any]]:
    """Triggers for a layer, made from `arguments`, that takes two batches of one shape."""
    return [
        lambda target: target(*arguments)([np.ones((2, 3))]),
        lambda target: target(*arguments)([np.ones((2, 3))] * 3),
        lambda target: target(*arguments)(np.ones((2, 3))),
        lambda target: target(*arguments)([np.ones(()), np.ones(())]),
        lambda target: target(*arguments)([np.ones((2, 3)), np.ones((2, 1))]),
    ]


@spec(
    cases={"rate": choice(0.5, 0.25, 1, 0), "seed": choice(None, 7, 0.0)},
    raises={
        "`rate` is not": [{"rate": -0.1}, {"rate": 1.5}, {"seed": 0.5}],
        "`inputs` is not": not_a_pair(0.5),
    },
)
class ShakeDrop(Layer):
    """Adds a residual branch to its shortcut, and now and then shakes it in both passes.

    In training, `y = shortcut + alpha * branch`, and `branch` gets `beta` times the gradient of
    `y`. An example's branch survives with probability `1 - rate`: `alpha` and `beta` are then 1.
    Otherwise `alpha` is uniform on [-1, 1] and `beta`, independently, on [0, 1], so the backward
    pass is not the derivative of the forward pass. The draws are fresh for each example, at each
    call and on each replica.

    At inference `y = shortcut + (1 - rate) * branch`, the expected value, with its own gradient.

    Args:
        rate: The probability of shaking. The paper raises it linearly with depth, to 0.5 in the
            last block.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `[Float[batch *positions depth], Float[batch *positions depth]]`. The shortcut, then
            the branch. They may be ragged, in the same rows, and then so are the outputs.
        mask: `[Bool[batch *positions], Bool[batch *positions]]`. An output is real where neither
            input is masked.
        training: Whether to shake.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `rate` is not from 0 to 1, or `seed` is not a whole number.
        ValueError: If `inputs` is not a list of two batches of one shape.

    Examples:
        >>> ShakeDrop(0.25)([np.array([[1.0]]), np.array([[2.0]])])
        [[2.500]]
        >>> shortcut, branch = np.full((50, 1), 1.0), np.full((50, 1), 2.0)
        >>> np.median(ShakeDrop(0.25, seed=0)([shortcut, branch], training=True))
        3.000

    References:
        Yamada, Iwamura, Akiba and Kise, 2018, "ShakeDrop Regularization for Deep Residual
        Learning", arXiv:1802.02375.
    """

    rate: float
    _: KW_ONLY
    seed: int | None = None

    def draw_noise(self, rng: np.random.Generator, input_shape: list[Shape]) -> Noise:
        shape = shared_shape(input_shape[0], range(1, len(input_shape[0])))
        survives = rng.binomial(1, 1 - self.rate, shape)
        alpha, beta = rng.uniform(-1, 1, shape), rng.uniform(0, 1, shape)
        return {"alpha": np.where(survives, 1, alpha), "beta": np.where(survives, 1, beta)}

    def recover_noise(self, probe: Probe, inputs: list[Array]) -> Noise:
        alpha, (_, beta) = probe([np.zeros_like(inputs[0]), np.ones_like(inputs[1])])
        within = range(1, alpha.ndim)
        return {"alpha": first_shared(alpha, within), "beta": first_shared(beta, within)}

    def call(self, inputs: list[Array], mask: list[Array] | None, noise: Noise | None) -> Result:
        shortcut, branch = inputs
        alpha = 1 - self.rate if noise is None else noise["alpha"]
        return Result(shortcut + alpha * branch, mask=None if mask is None else np.all(mask, 0))

    def gradient(self, cotangent: Array, noise: Noise | None) -> dict[str, list[Array]]:
        beta = 1 - self.rate if noise is None else noise["beta"]
        return {"inputs": [cotangent, beta * cotangent]}
