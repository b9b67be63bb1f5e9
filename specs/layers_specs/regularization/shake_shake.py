"""The spec of shake-shake."""

from dataclasses import KW_ONLY

import numpy as np

from layers_specs import Array, Layer, Probe, Result, Shape, choice, spec

Noise = dict[str, Array]


def _scaled(x: Array, per_example: Array) -> Array:
    return np.einsum("b...,b->b...", x, per_example)


def _first_of_each_example(x: Array) -> Array:
    return x[(slice(None),) + (0,) * (x.ndim - 1)]


@spec(
    cases={
        "branches": choice(2, 3, 4),
        "forward": choice("shake", "even", "Shake"),
        "backward": choice("shake", "even", "keep", "KEEP"),
        "per_example": choice(True, False),
        "seed": choice(None, 7, 0.0),
    },
    raises={
        "`forward` or `backward`": [{"forward": "keep"}, {"backward": "random"}],
        "`per_example` is not": [{"per_example": "false"}, {"seed": 0.5}],
        "`inputs` is not": [
            lambda ShakeShake: ShakeShake()([np.ones((2, 3))]),
            lambda ShakeShake: ShakeShake()(np.ones((2, 3))),
            lambda ShakeShake: ShakeShake()([np.ones(()), np.ones(())]),
            lambda ShakeShake: ShakeShake()([np.ones((2, 3)), np.ones((2, 1))]),
        ],
    },
)
class ShakeShake(Layer):
    """Mixes residual branches with random weights, and their gradients with other random weights.

    In training, `y = sum(alpha[i] * x[i])`, and branch `i` gets `beta[i]` times the gradient of
    `y`. So, unless `beta` is `alpha`, the backward pass is not the derivative of the forward pass.
    Shaken weights are uniform on the simplex: for two branches, `a` and `1 - a` with `a` uniform
    on [0, 1]. They are fresh at each call and on each replica.

    At inference `y` is the plain mean of the branches, with the mean's gradient.

    Args:
        forward: How `alpha` is chosen: `"shake"` draws it, and `"even"` weighs all branches alike.
        backward: How `beta` is chosen: `"shake"` draws it independently of `alpha`, `"even"` weighs
            all branches alike, and `"keep"` uses `alpha`.
        per_example: Whether each example has its own weights. If not, the batch shares them.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `[Float[batch *positions depth]] * branches`. Two or more branches of one shape.
            They may be ragged, in the same rows, and then so are the outputs.
        mask: `[Bool[batch *positions]] * branches`. An output is real where no branch is masked.
        training: Whether to shake.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `forward` or `backward` is not one of its options.
        ValueError: If `per_example` is not a boolean, or `seed` is not a whole number.
        ValueError: If `inputs` is not a list of two or more batches of one shape.

    Examples:
        >>> ShakeShake()([np.array([[0.0, 4.0]]), np.array([[2.0, 0.0]])])
        [[1.000, 2.000]]
        >>> ShakeShake()([np.array([[5.0]])] * 3, training=True)
        [[5.000]]

    References:
        Gastaldi, 2017, "Shake-Shake regularization", arXiv:1705.07485.
    """

    _: KW_ONLY
    forward: str = "shake"
    backward: str = "shake"
    per_example: bool = True
    seed: int | None = None

    def draw_noise(self, rng: np.random.Generator, input_shape: list[Shape]) -> Noise:
        batch, branches = input_shape[0][0], len(input_shape)

        def draw(mode: str) -> Array:
            if mode == "even":
                return np.full((batch, branches), 1 / branches)
            if self.per_example:
                return rng.dirichlet(np.ones(branches), size=batch)
            return np.tile(rng.dirichlet(np.ones(branches)), (batch, 1))

        alpha, backward = draw(self.forward.lower()), self.backward.lower()
        return {"alpha": alpha, "beta": alpha if backward == "keep" else draw(backward)}

    def recover_noise(self, probe: Probe, inputs: list[Array]) -> Noise:
        alpha = []
        for one_hot in np.eye(len(inputs)):
            outputs, gradients = probe([np.full_like(inputs[0], value) for value in one_hot])
            alpha.append(_first_of_each_example(outputs))
        beta = [_first_of_each_example(gradient) for gradient in gradients]
        return {"alpha": np.stack(alpha, axis=1), "beta": np.stack(beta, axis=1)}

    def call(self, inputs: list[Array], mask: list[Array] | None, noise: Noise | None) -> Result:
        if noise is None:
            outputs = np.mean(inputs, axis=0)
        else:
            outputs = sum(_scaled(x, noise["alpha"][:, i]) for i, x in enumerate(inputs))
        return Result(outputs, mask=None if mask is None else np.all(mask, axis=0))

    def gradient(
        self, cotangent: Array, inputs: list[Array], noise: Noise | None
    ) -> dict[str, list[Array]]:
        if noise is None:
            return {"inputs": [cotangent / len(inputs) for _ in inputs]}
        return {"inputs": [_scaled(cotangent, beta) for beta in noise["beta"].T]}
