"""Additive attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.arguments import real_number, whole_number
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import checked_mask, mask_of, zeroed
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import can_be_equal, is_list_of_shapes, shape_of
from layers_lib._core.tensors import as_tensor
from layers_lib.normalization.layer_normalization import layer_norm


@keras.saving.register_keras_serializable(package="layers_lib")
class AdditiveAttention(keras.layers.Layer):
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

    def __init__(self, units: int, *, epsilon: float = 1e-6, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = whole_number("units", units, minimum=2)
        self.epsilon = real_number("epsilon", epsilon)
        if self.epsilon <= 0:
            raise ValueError(
                f"`epsilon` must be positive, or zeros give NaN. Received: epsilon={epsilon!r}"
            )

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)
        query_depth, key_depth = input_shape[0][-1], input_shape[-1][-1]
        self.query_kernel = self._add("query_kernel", "glorot_uniform", query_depth)
        self.key_kernel = self._add("key_kernel", "glorot_uniform", key_depth)
        self.query_gamma = self._add("query_gamma", "ones")
        self.key_gamma = self._add("key_gamma", "ones")
        self.bias = self._add("bias", "zeros")
        self.scale = self._add("scale", "glorot_uniform")

    def _add(self, name: str, initializer: str, *depth: int) -> Any:
        shape = (*depth, self.units)
        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)

    def call(
        self,
        inputs: Sequence[Any],
        attention_mask: Any = None,
        mask: Any = None,
        return_attention_scores: bool = False,
    ) -> Any:
        batch, queries, _ = self.compute_output_shape([shape_of(x) for x in inputs])
        given = _masks_of(inputs, mask_of(inputs, mask))
        if is_ragged(inputs[1:]):  # Padding would hide a key that has no value.
            inputs = [inputs[0], ragged.in_the_same_rows(inputs[1], inputs[2:]), *inputs[2:]]
        dense, masks, restores = zip(*map(ragged.as_dense, inputs, given), strict=True)
        query, value, *own_key = (
            zeroed(ops.cast(x, self.compute_dtype), real)
            for x, real in zip(dense, masks, strict=True)
        )
        q = self._projected(query, self.query_kernel, self.query_gamma, self.bias)
        k = self._projected(own_key[0] if own_key else value, self.key_kernel, self.key_gamma)
        hidden = ops.tanh(ops.expand_dims(q, 2) + ops.expand_dims(k, 1))
        scores = ops.sum(ops.cast(hidden, self.variable_dtype) * as_tensor(self.scale), -1)

        seen = [ops.expand_dims(real, 1) for real in masks[1:] if real is not None]
        if attention_mask is not None:
            seen.append(
                _checked_attention_mask(attention_mask, (batch, queries, shape_of(value)[1]))
            )
        scores = ops.cast(scores, wide_dtype(scores.dtype))
        attention = ops.cast(_softmax(scores, seen), self.compute_dtype)
        outputs = restores[0](attention @ value)
        return (outputs, restores[0](attention)) if return_attention_scores else outputs

    def _projected(self, x: Any, kernel: Any, gamma: Any, beta: Any = None) -> Any:
        # The norm magnifies the rounding of a projection whose units are close together.
        wide = wide_dtype(x.dtype)
        projection = ops.cast(x, wide) @ ops.cast(kernel, wide)
        return ops.cast(layer_norm(projection, gamma, beta, epsilon=self.epsilon), x.dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return _masks_of(inputs, previous_mask)[0]

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if not _fit_together(input_shape):
            raise ValueError(
                "`inputs` must be `[query, value]` or `[query, value, key]`, each of shape "
                "`[batch, positions, a known depth]`, with one key for each value. "
                f"Received: inputs of shape {input_shape}"
            )
        return (*input_shape[0][:2], input_shape[1][2])

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # Traces `call`, since the shape alone does not say whether the scores are wanted.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "epsilon": self.epsilon}


def _fit_together(shapes: Any) -> bool:
    if not is_list_of_shapes(shapes) or len(shapes) not in (2, 3):
        return False
    if any(len(shape) != 3 or shape[2] is None for shape in shapes):
        return False
    batches, lengths = {s[0] for s in shapes}, {s[1] for s in shapes[1:]}
    return len(batches - {None}) < 2 and len(lengths - {None}) < 2


def _masks_of(inputs: Sequence[Any], mask: Any) -> list[Any]:
    if mask is None:
        return [None] * len(inputs)
    if not isinstance(mask, list | tuple) or len(mask) > len(inputs):
        raise ValueError(
            "`mask` must be a list with a mask or `None` for each of `inputs`, as in "
            f"`mask=[None, value_mask]`. Received: mask={mask!r}"
        )
    masks = [*mask, *[None] * (len(inputs) - len(mask))]
    return [None if m is None else checked_mask(m, x) for m, x in zip(masks, inputs, strict=True)]


def _checked_attention_mask(mask: Any, full: tuple[int | None, ...]) -> Any:
    mask = as_tensor(mask, "bool")
    if mask.ndim == 3:
        *rows, values = shape_of(mask)
        if can_be_equal([*(None if size == 1 else size for size in rows), values], full):
            return mask
    raise ValueError(
        f"`attention_mask` must have the shape `[batch, queries, values]`, {full}, or 1 in place "
        f"of either of the first two. Received: attention_mask of shape {shape_of(mask)}"
    )


def _softmax(scores: Any, conditions: Sequence[Any]) -> Any:
    """The softmax over the entries that meet all `conditions`, and zero elsewhere."""
    if not conditions:
        return ops.softmax(scores)
    seen = functools.reduce(ops.logical_and, conditions)
    zero = ops.zeros((), scores.dtype)
    hidden = ops.where(ops.any(seen, -1, keepdims=True), zero - math.inf, zero)
    return ops.where(seen, ops.softmax(ops.where(seen, scores, hidden)), zero)
