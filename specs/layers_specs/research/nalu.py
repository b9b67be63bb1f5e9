"""The spec of the neural arithmetic logic unit."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Hard, Layer, Shape, Weight, Weights, choice, spec


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _near_ternary(weights: Weights, path: str) -> Array:
    return np.asarray(np.tanh(weights[f"{path}_sign"]) * _sigmoid(weights[f"{path}_size"]))


@spec(
    cases={
        "units": choice(1, 3, 2.0),
        "multiply": choice(True, False),
        "epsilon": choice(1e-7, 0.1, 1e-30),
        "kernel_initializer": choice("glorot_uniform", "ones"),
        "kernel_regularizer": choice(None, "l2"),
    },
    raises={
        "`units` is not": [lambda NALU: NALU(0), lambda NALU: NALU(1.5)],
        "`epsilon` is not": [lambda NALU: NALU(1, epsilon=0), lambda NALU: NALU(1, epsilon=1e-40)],
        "`multiply` is not": lambda NALU: NALU(1, multiply="no"),
        "`inputs` does not end": [
            lambda NALU: NALU(1)(np.ones(3)),
            lambda NALU: NALU(1)(np.ones((2, 0))),
        ],
    },
    hard={
        "finite on zeros": Hard(
            {
                "multiply": True,
                "epsilon": 1e-30,
                "depth": 8,
                "inputs": lambda rng, shape: rng.normal(size=shape) * rng.integers(0, 2, shape),
            }
        )
    },
    wide_output=True,
)
class NALU(Layer):
    """Learns to add, subtract, multiply and divide its inputs, in a way that extrapolates.

    With `A = tanh(sum_sign) * sigmoid(sum_size)`, which tends to -1, 0 or 1, and `M` made likewise
    of `product_sign` and `product_size`:

    `g = sigmoid(x @ gate_kernel)`

    `y = g * (x @ A) + (1 - g) * exp(min(log(abs(x) + epsilon) @ M, 40))`

    The cap on the exponent keeps outputs and gradients finite on zeros, which the layer may divide
    by. Products ignore their factors' signs. The paper ties `M` to `A`; here each has its own
    weights, as in Tensor2Tensor.

    The weights are `gate_kernel`, `sum_sign`, `sum_size`, `product_sign` and `product_size`, each
    `[depth, units]`.

    Args:
        units: The number of output channels.
        multiply: Without it, the layer is the paper's neural accumulator (NAC): `y = x @ A`, with
            only the two weights of `A`.
        epsilon: Keeps the logarithm of 0 finite.
        kernel_initializer: Gives each weight its first values, as in Keras.
        kernel_regularizer: A penalty on each weight, as in Keras.

    Call arguments:
        inputs: `Float[batch *positions depth]`. It may be ragged, and then so are the outputs.
        mask: `Bool[batch *positions]`. Passed on.

    Returns:
        `Float[batch *positions {units}]`, computed and returned in at least float32: products soon
        leave the range of float16.

    Raises:
        ValueError: If `units` is not a positive whole number.
        ValueError: If `epsilon` is not a number of at least 1e-37, near the least that float32 has.
        ValueError: If `multiply` is not a boolean.
        ValueError: If `inputs` does not end, after a batch axis, in a known number of channels.

    Examples:
        >>> NALU(1, multiply=False, kernel_initializer="ones")(np.array([[2.0, 3.0]]))
        [[2.784]]
        >>> NALU(1, kernel_initializer="zeros")(np.zeros((1, 2)))
        [[0.500]]

    References:
        Trask et al., 2018, "Neural Arithmetic Logic Units", arXiv:1808.00508.
    """

    units: int
    _: KW_ONLY
    multiply: bool = True
    epsilon: float = 1e-7
    kernel_initializer: Any = "glorot_uniform"
    kernel_regularizer: Any = None

    def weights(self, input_shape: Shape) -> list[Weight]:
        names = ["sum_sign", "sum_size"]
        if self.multiply:
            names = ["gate_kernel", *names, "product_sign", "product_size"]
        shape = (input_shape[-1], int(self.units))
        return [
            Weight(name, shape, self.kernel_initializer, regularizer=self.kernel_regularizer)
            for name in names
        ]

    def call(self, inputs: Array, weights: Weights) -> Array:
        sums = np.asarray(inputs @ _near_ternary(weights, "sum"))
        if not self.multiply:
            return sums
        factors = (abs(inputs[..., None]) + self.epsilon) ** _near_ternary(weights, "product")
        products = np.minimum(factors.prod(axis=-2), np.exp(40))
        gate = inputs @ weights["gate_kernel"]
        return np.asarray(_sigmoid(gate) * sums + _sigmoid(-gate) * products)
