"""The spec of the simple recurrent unit."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Result, Shape, Weight, Weights, choice, spec
from layers_specs.convolution._shared import (
    KERNEL_AND_BIAS_KEYWORDS,
    Decoder,
    activate,
    kernel_and_bias,
    sigmoid,
)


def _stepping(x: Shape) -> Callable[..., Any]:
    return lambda SRU: (layer := SRU()).step(np.ones(x), layer.initial_state(1, step_shape=[3]))


@spec(
    cases={
        "units": choice(None, 2, 3.0),
        "time": st.integers(1, 7),
        "activation": choice("tanh", None),
        "use_bias": choice(True, False),
        "go_backwards": choice(False, True),
        "zero_output_for_mask": choice(False, True),
        "width": lambda units, depth: int(units or depth),
        **KERNEL_AND_BIAS_KEYWORDS,
    },
    raises={
        "`units` is not": [{"units": 0}, {"units": 1.5}],
        "`activation` is unknown": [{"activation": "rlu"}, {"use_bias": "no"}],
        "`go_backwards` or": [{"go_backwards": "no"}, {"zero_output_for_mask": None}],
        "`inputs` is not": [
            lambda SRU: SRU()(np.ones((2, 3))),
            lambda SRU: SRU()(np.ones((2, 0, 3))),
        ],
        "`mask` or `initial_state`": [
            lambda SRU: SRU()(np.ones((2, 4, 1)), mask=np.ones((1, 4), bool)),
            lambda SRU: SRU()(np.ones((2, 4, 1)), initial_state=np.ones((1, 1))),
            lambda SRU: SRU()(np.ones((2, 4, 1)), initial_state=[np.ones((2, 1))] * 2),
        ],
        "looks at other steps": [
            lambda SRU, kit: SRU(activation=kit.layers.Softmax(1)).initial_state(1, step_shape=[1]),
            lambda SRU: SRU(go_backwards=True).initial_state(1, step_shape=[1]),
        ],
        "`step_shape`, `x` or `state`": [
            lambda SRU: SRU().initial_state(1),
            _stepping((2, 1, 3)),
            _stepping((1, 3)),
        ],
    },
    accepts={
        "It goes inside": lambda SRU, kit: kit.layers.Bidirectional(SRU(2))(
            np.ones((1, 3, 2)), mask=np.ones((1, 3), bool)
        ),
    },
    # Reversed, padding comes first, where `masks` does not look for it. An example covers it.
    takes_mask=lambda go_backwards: not go_backwards,
    causal=lambda go_backwards, initial_state: not go_backwards and initial_state is None,
)
class SRU(Decoder):
    """A recurrent layer whose only matrix product is done for all the steps at once.

    `candidate, f, r = split(x @ kernel + bias)`, and the gates `f` and `r` go through a sigmoid:

    - `c[t] = f[t] * c[t - 1] + (1 - f[t]) * candidate[t]`, starting from `initial_state`
    - `y[t] = r[t] * activation(c[t]) + (1 - r[t]) * x[t]`

    If `units` differs from the inputs' depth, the product has a fourth part, which stands in for
    `x` in the last line. The cell `c` is kept in at least float32. The weights are `kernel`, then
    `bias`.

    It goes inside `keras.layers.Bidirectional` as a Keras layer with `return_sequences=True` does.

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
        go_backwards: Whether to reverse the steps first. As in Keras, the outputs stay reversed.
            So does their mask.
        zero_output_for_mask: Whether masked steps give zeros. `Bidirectional` turns it on.

    Call arguments:
        inputs: `Float[batch time depth]`. Only the depth must be known.
        mask: `Bool[batch time]`. A masked step leaves the cell as it is, and its input counts as
            zeros. The mask is passed on.
        initial_state: `Float[batch width]`, or a list of one. The cell before the first step, as
            wide as the outputs. By default zeros.

    Returns:
        `Float[batch time new_depth]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` returns a
            cell of zeros, `[batch, units]`. Giving `step_shape`, which is `(depth,)`, builds an
            unbuilt layer.
        step: `step(x, state, *, mask=None)` runs one or more steps from any cell, and returns
            `(y, state)`. Gradients flow through both states.

    Raises:
        ValueError: If `units` is not a positive whole number.
        ValueError: If `activation` is unknown, or `use_bias` is not a boolean.
        ValueError: If `go_backwards` or `zero_output_for_mask` is not a boolean.
        ValueError: If `inputs` is not a batch of sequences of known depth and one or more steps.
        ValueError: If `mask` or `initial_state` has another shape than documented.
        ValueError: In decoding, if `step_shape`, `x` or `state` has another shape than documented.
        ValueError: In decoding, if `activation` looks at other steps, or with `go_backwards`.

    Examples:
        >>> halves = SRU(activation=None, kernel_initializer="zeros", bias_initializer="zeros")
        >>> halves(np.array([[[2.0], [4.0]]]))[0, :, 0]
        [1.000, 2.000]
        >>> SRU(activation=None, kernel_initializer="ones")(np.array([[[1.0], [0.0]]]))[0, :, 0]
        [0.46555, 0.06724]
        >>> back = SRU(activation=None, kernel_initializer="ones", go_backwards=True)
        >>> back(np.array([[[0.0], [1.0], [9.0]]]), mask=np.array([[True, True, False]]))[0, :, 0]
        [0.00000, 0.46555, 0.06724]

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
    go_backwards: bool = False
    zero_output_for_mask: bool = False

    def _parts(self, depth: int) -> int:
        return 3 if self.units in (None, depth) else 4

    def weights(self, input_shape: Shape) -> list[Weight]:
        depth = input_shape[-1]
        return kernel_and_bias(self, (depth, self._parts(depth) * int(self.units or depth)))

    def call(
        self,
        inputs: Array,
        weights: Weights,
        mask: Array | None,
        initial_state: Array | None = None,
    ) -> Result:
        real = np.ones(inputs.shape[:2], bool) if mask is None else mask
        cell, outputs = np.zeros(()) if initial_state is None else initial_state, []
        order = sorted(range(inputs.shape[1]), reverse=self.go_backwards)
        for t in order:
            x = np.where(real[:, t, None], inputs[:, t], 0)
            product = x @ weights["kernel"] + weights.get("bias", 0)
            candidate, f, r, *projected = np.split(product, self._parts(x.shape[-1]), -1)
            cell = np.where(real[:, t, None], sigmoid(f) * cell + sigmoid(-f) * candidate, cell)
            highway = projected[0] if projected else x
            y = sigmoid(r) * activate(cell, self.activation) + sigmoid(-r) * highway
            outputs.append(np.where(real[:, t, None], y, 0) if self.zero_output_for_mask else y)
        return Result(np.stack(outputs, 1), mask=None if mask is None else mask[:, order])
