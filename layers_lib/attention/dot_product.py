"""Dot-product attention."""

import dataclasses
from typing import Any

from keras import ops

from layers_lib._backends.private_keras.calls import in_symbolic_scope
from layers_lib._core.arguments import real_number
from layers_lib._core.dtypes import float_dtype, wide_dtype
from layers_lib._core.shapes import can_be_equal, shape_of, sizes_agree
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, nan_unless
from layers_lib.attention._arguments import (
    checked_plane,
    checked_rule,
    checked_segments,
    mask_plane,
    unless_misfit,
)
from layers_lib.attention._averaging import averaged

_MISFIT = (
    "`query`, `key` and `value` must be [batch, steps, heads, depth], of one batch and with known "
    "depths. `key` needs the depth of `query`, and the steps and heads of `value`, and "
    "those heads must divide the query's. Received shapes:"
)


@accepts_keras_tensors
def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    attention_mask: Any = None,
    bias: Any = None,
    causal: bool = False,
    window: int | None = None,
    segments: Any = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Any:
    """Averages the values that each query may see, without holding all the scores.

    `y = softmax(cap(scale * query @ key.T) + bias) @ value`, over the visible keys.

    It visits the scores a tile at a time, once more for the gradient, and skips the tiles that
    `causal` and `window` hide. The softmax and all sums are in at least float32.

    Neighbouring query heads share a key head. The last query lines up with the last key. A query
    that sees no key gives 0. A key or value that no query sees changes nothing, even if it is NaN.

    Args:
        query: `Float[batch queries heads depth]`.
        key: `Float[batch keys key_heads depth]`. `heads` is a multiple of `key_heads`.
        value: `Float[batch keys key_heads value_depth]`.
        attention_mask: `Bool[#batch #heads #queries #keys]`. True where a query may see a key. It
            is never expanded along its axes of size 1.
        bias: `Float[#batch #heads #queries #keys]`. Added to the scores, and not expanded either.
            `-inf` hides a key.
        causal: Whether a query sees no key after its own place.
        window: If given, a query sees only the keys that are fewer than this many steps away.
        segments: `Int[batch queries]`. The document of each step, where several are packed in a
            row. A query sees only the keys of its own.
        scale: By default `1 / sqrt(depth)`.
        soft_cap: If given, `cap(s)` is `soft_cap * tanh(s / soft_cap)`. Otherwise it is `s`.

    Returns:
        `Float[batch queries heads value_depth]`, in the dtype of `query`.

    Raises:
        ValueError: If `causal`, `window`, `scale` or `soft_cap` is out of range.
        ValueError: If the shapes of `query`, `key` and `value` do not fit together.
        ValueError: If `attention_mask` or `bias` does not have four axes that broadcast.
        ValueError: If `attention_mask` holds floats, which may be meant as a bias.
        ValueError: If `segments` is not an integer for each query, or keys are not as many.

    Examples:
        >>> zeros, values = np.zeros((1, 3, 1, 1)), np.array([1.0, 2.0, 3.0]).reshape(1, 3, 1, 1)
        >>> dot_product_attention(zeros, zeros, values, causal=True, window=2)[0, :, 0, 0]
        [1.000, 1.500, 2.500]
        >>> dot_product_attention(zeros[:, :1], zeros, values, causal=True)[0, :, 0, 0]
        [2.000]
        >>> dot_product_attention(zeros, zeros, values, segments=[[0, 0, 1]])[0, :, 0, 0]
        [1.500, 1.500, 3.000]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762. Rabe and Staats, 2021,
        "Self-attention Does Not Need O(n^2) Memory", arXiv:2112.05682. Dao et al., 2022,
        "FlashAttention", arXiv:2205.14135. Ainslie et al., 2023, "GQA", arXiv:2305.13245.
    """
    rule = checked_rule(causal, window, soft_cap)
    query, key, value = tensors = [as_tensor(x) for x in (query, key, value)]
    _check_shapes(*map(shape_of, tensors))
    scale = query.shape[3] ** -0.5 if scale is None else real_number("scale", scale)
    wide = wide_dtype(*(float_dtype(x.dtype) for x in tensors))
    biases = [] if bias is None else [checked_plane("bias", as_tensor(bias, wide), query, key)]
    planes = [] if attention_mask is None else [mask_plane(attention_mask, query, key)]
    if segments is not None:
        segments = checked_segments(segments, query, key)
        planes[:0] = segments[:, None, :, None], segments[:, None, None]
        rule = dataclasses.replace(rule, is_packed=True)
    if in_symbolic_scope():
        return ops.zeros([*ops.shape(query)[:3], value.shape[3]], float_dtype(query.dtype))
    q, k, v = (ops.cast(x, wide) for x in tensors)
    outputs = unless_misfit(
        averaged(rule, [q * scale, k, v, *biases], planes), key, biases + planes
    )
    fits = sizes_agree(ops.shape(key)[:3], ops.shape(value)[:3], _MISFIT)
    return ops.cast(
        outputs if fits is True else nan_unless(fits, outputs), float_dtype(query.dtype)
    )


def _check_shapes(query: Any, key: Any, value: Any) -> None:
    """To infer shapes, Keras on PyTorch puts a prime in place of an unknown number of heads."""
    if not (
        all(len(shape or ()) == 4 and shape[3] and shape[2] != 0 for shape in (query, key, value))
        and can_be_equal(query[::3], key[::3])
        and can_be_equal(key[:3], value[:3])
        and (in_symbolic_scope() or None in (query[2], key[2]) or query[2] % key[2] == 0)
    ):
        raise ValueError(f"{_MISFIT} {query}, {key} and {value}")
