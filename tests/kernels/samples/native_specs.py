"""Specs written for modules that are not Keras's."""

import numpy as np

from layers_specs import Layer, Weight, choice, spec


@spec(
    cases={
        "filters": choice(1, 3),
        "kernel_size": choice(2, 3),
        "time": choice(4, 6),
        "use_bias": choice(True, False),
    }
)
class ValidConv(Layer):
    """Correlates the steps with a kernel, without padding.

    Args:
        filters: The number of outputs.
        kernel_size: The number of steps that each sees.
        use_bias: Whether to add a bias.

    Call arguments:
        inputs: `Float[batch time depth]`.

    Returns:
        `Float[batch steps filters]`.
    """

    filters: int
    kernel_size: int
    use_bias: bool = True

    def weights(self, input_shape):
        kernel = Weight("kernel", (self.kernel_size, input_shape[-1], self.filters), "ones")
        return [kernel, Weight("bias", (self.filters,), "zeros")][: 1 + self.use_bias]

    def call(self, inputs, weights):
        windows = np.lib.stride_tricks.sliding_window_view(inputs, self.kernel_size, 1)
        return np.einsum("btdk,kdf->btf", windows, weights["kernel"]) + weights.get("bias", 0)


@spec(
    cases={"decay": choice(0.5, 0.25), "time": choice(3, 5)},
    raises={"`decay` is not": {"decay": 2.0}},
    causal=True,
)
class DecayingSum(Layer):
    """Adds each real step to what is left of the sum so far.

    Args:
        decay: The share of the sum that one step keeps.

    Call arguments:
        inputs: `Float[batch time 2]`.
        mask: `Bool[batch time]`. Masked steps are left out.

    Methods:
        initial_state: `initial_state(batch_size)`.
        step: `step(x, state, mask=None)`.

    Returns:
        `Float[batch time 2]`.

    Raises:
        ValueError: If `decay` is not from 0 to 1.

    Examples:
        >>> DecayingSum(0.5)([[[2.0, 0.0], [1.0, 1.0]]])
        [[[2.0, 0.0], [2.0, 1.0]]]
    """

    decay: float = 0.5

    def call(self, inputs, mask):
        total, outputs = 0 * inputs[:, 0], 0 * inputs
        for time in range(inputs.shape[1]):
            real = True if mask is None else mask[:, time, None]
            outputs[:, time] = total = np.where(real, self.decay * total + inputs[:, time], total)
        return outputs
