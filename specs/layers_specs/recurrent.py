"""The spec of the simple recurrent unit."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Shape, Weight, Weights, choice, spec
from layers_specs.convolution._shared import (
    KERNEL_AND_BIAS_KEYWORDS,
    Decoder,
    activate,
    kernel_and_bias,
    sigmoid,
)


@spec(
    cases={
        "units": choice(None, 2, 3.0),
        "time": st.integers(1, 7),
        "activation": choice("tanh", None),
        "use_bias": choice(True, False),
        **KERNEL_AND_BIAS_KEYWORDS,
    },
    raises={
        "`units` is not": [{"units": 0}, {"units": 1.5}],
        "`activation` is unknown": [{"activation": "rlu"}, {"use_bias": "no"}],
        "`inputs` is not": ["SRU()(np.ones((2, 3)))", "SRU()(np.ones((2, 0, 3)))"],
        "`mask` has another shape": "SRU()(np.ones((2, 4, 1)), mask=np.ones((1, 4), bool))",
        "looks at other steps": (
            "SRU(activation=keras.layers.Softmax(1)).initial_state(1, step_shape=[1])"
        ),
        "`step_shape`, `x` or `state`": [
            "SRU().initial_state(1)",
            "(u := SRU()).step(np.ones((2, 1, 3)), u.initial_state(1, step_shape=[3]))",
            "(u := SRU()).step(np.ones((1, 3)), u.initial_state(1, step_shape=[3]))",
        ],
    },
    causal=True,
)
class SRU(Decoder):
    """A recurrent layer whose only matrix product is done for all the steps at once.

    `candidate, f, r = split(x @ kernel + bias)`, and the gates `f` and `r` go through a sigmoid:

    - `c[t] = f[t] * c[t - 1] + (1 - f[t]) * candidate[t]`, starting from zeros
    - `y[t] = r[t] * activation(c[t]) + (1 - r[t]) * x[t]`

    If `units` differs from the inputs' depth, the product has a fourth part, which stands in for
    `x` in the last line. The cell `c` is kept in at least float32. The weights are `kernel`, then
    `bias`.

    Args:
        units: The depth of the outputs. `None` means that of the inputs.
        activation: A Keras activation, by name or as a function.
        use_bias: Whether to add `bias`.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.

    Call arguments:
        inputs: `Float[batch time depth]`. Only the depth must be known.
        mask: `Bool[batch time]`. A masked step leaves the cell as it is, and its input counts as
            zeros. The mask is passed on.

    Returns:
        `Float[batch time new_depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None)` returns a cell of zeros,
            `[batch, units]`. Giving `step_shape`, which is `(depth,)`, builds an unbuilt layer.
        step: `step(x, state, *, mask=None)` runs one or more steps from any cell, and returns
            `(y, state)`. Gradients flow through both states.

    Raises:
        ValueError: If `units` is not a positive whole number.
        ValueError: If `activation` is unknown, or `use_bias` is not a boolean.
        ValueError: If `inputs` is not a batch of sequences of known depth and one or more steps.
        ValueError: If `mask` has another shape than documented.
        ValueError: In decoding, if `step_shape`, `x` or `state` has another shape than documented.
        ValueError: In decoding, if `activation` looks at other steps.

    Examples:
        >>> halves = SRU(activation=None, kernel_initializer="zeros", bias_initializer="zeros")
        >>> halves(np.array([[[2.0], [4.0]]]))[0, :, 0]
        [1.000, 2.000]
        >>> SRU(activation=None, kernel_initializer="ones")(np.array([[[1.0], [0.0]]]))[0, :, 0]
        [0.46555, 0.06724]

    References:
        Lei and Zhang, 2017, "Training RNNs as Fast as CNNs", arXiv:1709.02755v1.
    """

    units: int | None = None
    _: KW_ONLY
    activation: Any = "tanh"
    use_bias: bool = True
    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None

    def _parts(self, depth: int) -> int:
        return 3 if self.units in (None, depth) else 4

    def weights(self, input_shape: Shape) -> list[Weight]:
        depth = input_shape[-1]
        return kernel_and_bias(self, (depth, self._parts(depth) * int(self.units or depth)))

    def call(self, inputs: Array, weights: Weights, mask: Array | None) -> Array:
        real = np.ones(inputs.shape[:2], bool) if mask is None else mask
        cell, outputs = np.zeros(()), []
        for t in range(inputs.shape[1]):
            x = np.where(real[:, t, None], inputs[:, t], 0)
            product = x @ weights["kernel"] + weights.get("bias", 0)
            candidate, f, r, *projected = np.split(product, self._parts(x.shape[-1]), -1)
            cell = np.where(real[:, t, None], sigmoid(f) * cell + sigmoid(-f) * candidate, cell)
            highway = projected[0] if projected else x
            outputs.append(sigmoid(r) * activate(cell, self.activation) + sigmoid(-r) * highway)
        return np.stack(outputs, 1)
