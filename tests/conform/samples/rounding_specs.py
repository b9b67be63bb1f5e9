"""Specs on which rounding, or the error of finite differences, could pass for a fault."""

import numpy as np

from layers_specs import Layer, Weight, choice, spec


@spec(target="rounding_layers:Fourier", causal=True, cases={"time": choice(3, 6, 9)})
class CausalConv(Layer):
    """Sums each step and the two before it, each through its own matrix.

    Call arguments:
        inputs: `Float[batch time depth]`.

    Returns:
        `Float[batch time 2]`.
    """

    def weights(self, input_shape):
        return [Weight("kernel", (3, input_shape[-1], 2), "glorot_uniform")]

    def call(self, inputs, weights):
        padded, time = np.pad(inputs, [(0, 0), (2, 0), (0, 0)]), inputs.shape[1]
        return sum(padded[:, k : k + time] @ weights["kernel"][k] for k in range(3))
