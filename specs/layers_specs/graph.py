"""The spec of the diffusion convolution on graphs."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Hard, Layer, Result, Shape, Weight, Weights, choice, spec
from layers_specs.convolution._shared import KERNEL_AND_BIAS_KEYWORDS, activate, kernel_and_bias


def _on(*shapes: Shape, **keywords: Any) -> Callable[..., Any]:
    """A trigger that calls the layer on a list of inputs of `shapes`."""
    return lambda DiffusionConv: DiffusionConv(1)([np.ones(shape) for shape in shapes], **keywords)


def _transitions(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


@spec(
    cases={
        "filters": choice(1, 3),
        "steps": choice(2, 1, 3.0),
        "activation": choice(None, "tanh"),
        "use_bias": choice(True, False),
        **KERNEL_AND_BIAS_KEYWORDS,
        "supports": choice(1, 2),
        "one_graph": choice(True, False),
        "graphs": lambda batch, one_graph: () if one_graph else (batch,),
        "inputs": lambda supports: [None] + [_transitions] * supports,
    },
    raises={
        "`filters` or `steps`": [{"filters": 0}, {"steps": 0}, {"steps": 1.5}],
        "`activation` is unknown": [{"activation": "rlu"}, {"use_bias": "no"}],
        "`inputs` is not a list": [
            lambda DiffusionConv: DiffusionConv(1)(np.ones((2, 3, 3))),
            _on((2, 3, 1)),
            _on((3, 1), (3, 3)),
            _on((2, 3, 1), (3, 4)),
            _on((2, 3, 1), (3, 3), (4, 4)),
            _on((2, 3, 1), (4, 3, 3)),
            _on((2, 3, 1), (3,)),
        ],
        "`mask` has another shape": _on((2, 3, 1), (3, 3), mask=np.ones((2, 1), bool)),
    },
    # Large supports would leave the range of float16 within a step or two.
    bounded=["inputs"],
    hard={
        "each node's features": Hard(
            {"inputs": [lambda rng, shape: 1e4 + 1e3 * rng.normal(size=shape), _transitions]}
        )
    },
)
class DiffusionConv(Layer):
    """Mixes each node's features with those that random walks on a graph bring to it.

    `y = activation(x @ W[0] + sum(P[s]**k @ x @ W[s * steps + k]) + bias)`

    The sum is over the supports `P[s]` and the matrix powers `k` from 1 to `steps`. A support is
    used as it is given. For the paper's diffusion along and against the edges of a weighted
    adjacency matrix `A`, pass `A` and its transpose, each with its rows divided by their sums.

    A support may be a sparse tensor, with the same results, under XLA too, where each number of
    edges is compiled anew. LiteRT takes only dense ones. The weights are `kernel`, which is `W`,
    then `bias`.

    Args:
        filters: The depth of the outputs.
        steps: The length of the longest walk.
        activation: Applied last. `None` means none.
        use_bias: Whether to add `bias`.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.

    Call arguments:
        inputs: `[Float[batch nodes depth], Float[*graphs nodes nodes]]`. The features, then one or
            more supports. A support is one matrix, or a batch with one for each example.
        mask: `Bool[batch nodes]`. The features' mask, which is passed on. No walk starts at a
            masked node or passes through one.

    Returns:
        `Float[batch nodes filters]`, in the layer's compute dtype.

    Raises:
        ValueError: If `filters` or `steps` is not a positive whole number.
        ValueError: If `activation` is unknown, or `use_bias` is not a boolean.
        ValueError: If `inputs` is not a list of features and supports of those shapes.
        ValueError: If `mask` has another shape.

    Examples:
        >>> features = np.array([[[1.0], [10.0], [100.0]]])
        >>> cycle = np.array([[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [1.0, 0.0, 0.0]])
        >>> DiffusionConv(1, steps=1, kernel_initializer="ones")([features, cycle])[0, :, 0]
        [11.000, 110.000, 101.000]

    References:
        Li, Yu, Shahabi and Liu, 2018, "Diffusion Convolutional Recurrent Neural Network:
        Data-Driven Traffic Forecasting", arXiv:1707.01926.
    """

    filters: int
    steps: int = 2
    _: KW_ONLY
    activation: Any = None
    use_bias: bool = True
    kernel_initializer: Any = "glorot_uniform"
    bias_initializer: Any = "zeros"
    kernel_regularizer: Any = None
    bias_regularizer: Any = None
    kernel_constraint: Any = None
    bias_constraint: Any = None

    def weights(self, input_shape: list[Shape]) -> list[Weight]:
        features, *supports = input_shape
        walks = 1 + len(supports) * int(self.steps)
        return kernel_and_bias(self, (walks, features[-1], self.filters))

    def call(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Result:
        (x, *supports), kernel, steps = inputs, weights["kernel"], int(self.steps)
        real = np.ones(x.shape[:2], bool) if mask is None else mask
        x = np.where(real[..., None], x, 0)
        y = x @ kernel[0] + weights.get("bias", 0)
        for s, support in enumerate(supports):
            among_real = support * real[:, :, None] * real[:, None, :]
            for k in range(1, steps + 1):
                y = y + np.linalg.matrix_power(among_real, k) @ x @ kernel[s * steps + k]
        return Result(activate(y, self.activation), mask=mask)
