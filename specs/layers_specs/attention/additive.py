"""The spec of additive attention."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Layer, Result, Shape, Weight, Weights, choice, spec
from layers_specs.normalization.layer_normalization import layer_norm


def _on(*shapes: Shape, **keywords: Any) -> Callable[..., Any]:
    """A trigger that calls the layer on a list of inputs of `shapes`."""
    return lambda AdditiveAttention: AdditiveAttention(2)(
        [np.ones(shape) for shape in shapes], **keywords
    )


@spec(
    cases={
        "units": choice(3, 4.0),
        "epsilon": choice(1e-3, 1e-6, 0.5),
        "count": choice(2, 3),
        "inputs": lambda count: [None] * count,
    },
    raises={
        "`units` is not": [{"units": 1}, {"units": 2.5}],
        "`epsilon` is not": [{"epsilon": 0}, {"epsilon": float("inf")}],
        "`inputs` is not a list": [
            lambda AdditiveAttention: AdditiveAttention(2)(np.ones((2, 3, 4))),
            _on((2, 3, 4)),
            _on(*[(2, 3, 4)] * 4),
            _on((2, 4), (2, 3, 4)),
            _on((1, 3, 4), (2, 3, 4)),
            _on((2, 3, 4), (2, 3, 4), (2, 1, 4)),
        ],
        "`mask` or `attention_mask`": [
            _on((2, 3, 4), (2, 5, 4), mask=[None, np.ones((2, 3), bool)]),
            _on((2, 3, 4), (2, 3, 4), mask=np.ones((2, 3), bool)),
            _on((2, 2, 4), (2, 5, 4), attention_mask=np.ones((2, 5), bool)),
            _on((2, 3, 4), (2, 5, 4), attention_mask=np.ones((2, 5, 3), bool)),
        ],
    },
)
class AdditiveAttention(Layer):
    """Averages values with weights from a small network on layer-normalized queries and keys.

    `score[i, j] = scale . tanh(q[i] + k[j] + bias)` and `y[i] = sum(softmax(score[i]) * value)`,
    where `q = layer_norm(query @ query_kernel, query_gamma)`, and `k` is made likewise from `key`.

    The softmax is over the values that a query may see, in at least float32. A query that may see
    none gives zeros. `keras.layers.AdditiveAttention` has neither the projections nor the norms.
    The weights are `query_kernel`, `key_kernel`, `query_gamma`, `key_gamma`, `bias` and `scale`.

    Args:
        units: The depth of the projections.
        epsilon: Added to the variance of each projection.

    Call arguments:
        inputs: `[Float[batch queries a], Float[batch values depth], Float[batch values b]]`. The
            query, the value and the key. Without a key, the value serves as one. Each may be
            ragged. The outputs then have the query's rows, and the scores of padding are 0.
        attention_mask: `Bool[#batch #queries values]`. Which values each query may see.
        mask: `[Bool[batch queries], Bool[batch values], Bool[batch values]]`. The inputs' masks. No
            query sees a masked value or key, and the query's mask is passed on.
        return_attention_scores: Whether to return the softmax too, `[batch, queries, values]`.

    Returns:
        `Float[batch queries depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `units` is not a whole number of at least 2: one unit normalizes to zero.
        ValueError: If `epsilon` is not a positive number.
        ValueError: If `inputs` is not a list of two or three tensors of those shapes.
        ValueError: If `mask` or `attention_mask` has another shape.

    Examples:
        >>> query, key = np.ones((1, 1, 2)), np.ones((1, 3, 2))
        >>> value = np.array([[[1.0], [3.0], [8.0]]])
        >>> AdditiveAttention(4)([query, value, key])
        [[[4.000]]]
        >>> first_two = np.array([[[True, True, False]]])
        >>> AdditiveAttention(4)([query, value, key], attention_mask=first_two)
        [[[2.000]]]

    References:
        Bahdanau, Cho and Bengio, 2015, "Neural Machine Translation by Jointly Learning to Align
        and Translate", arXiv:1409.0473.
        Ba, Kiros and Hinton, 2016, "Layer Normalization", arXiv:1607.06450.
    """

    units: int
    _: KW_ONLY
    epsilon: float = 1e-6

    def weights(self, input_shape: list[Shape]) -> list[Weight]:
        units = int(self.units)
        return [
            Weight("query_kernel", (input_shape[0][-1], units), "glorot_uniform"),
            Weight("key_kernel", (input_shape[-1][-1], units), "glorot_uniform"),
            Weight("query_gamma", (units,), "ones"),
            Weight("key_gamma", (units,), "ones"),
            Weight("bias", (units,), "zeros"),
            Weight("scale", (units,), "glorot_uniform"),
        ]

    def call(
        self,
        inputs: list[Array],
        weights: Weights,
        mask: list[Array] | None,
        attention_mask: Array | None = None,
    ) -> Result:
        query, value, key = inputs[0], inputs[1], inputs[-1]
        q = layer_norm(
            query @ weights["query_kernel"], weights["query_gamma"], epsilon=self.epsilon
        )
        k = layer_norm(key @ weights["key_kernel"], weights["key_gamma"], epsilon=self.epsilon)
        scores = np.tanh(q[:, :, None] + k[:, None, :] + weights["bias"]) @ weights["scale"]
        odds = np.exp(scores) * (1 if attention_mask is None else attention_mask)
        for real in mask[1 : len(inputs)] if mask else ():
            odds = odds * real[:, None, :]
        total = odds.sum(-1, keepdims=True)
        return Result(odds / np.where(total > 0, total, 1) @ value, mask=mask[0] if mask else None)
