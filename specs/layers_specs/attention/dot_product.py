"""The spec of dot-product attention."""

import numpy as np

from layers_specs import Array, Hard, Shape, choice, spec
from layers_specs.attention._average import average, in_reach

_X = np.ones((2, 3, 2, 4))


def _some_hidden(rng: np.random.Generator, shape: Shape) -> Array:
    return np.where(rng.random(shape) < 0.5, -np.inf, rng.normal(size=shape))


@spec(
    cases={
        "key_heads": choice(1, 2),
        "heads": lambda key_heads: choice(key_heads, 2 * key_heads),
        "packed": choice(False, False, True),
        "square": choice(True, False),
        "keys": lambda packed, square, queries: queries if packed or square else choice(1, 3, 5),
        "segments": lambda packed, rng, shape: rng.integers(0, 2, shape) if packed else None,
        "causal": choice(False, True),
        "window": choice(None, None, 2, 3.0, 100),
        "scale": choice(None, 0.5),
        "soft_cap": choice(None, None, 1.5),
    },
    raises={
        "is out of range": [{"causal": "no"}, {"window": 0}, {"scale": np.nan}, {"soft_cap": 0}],
        "do not fit together": [
            lambda target: target(_X[0], _X[0], _X[0]),
            lambda target: target(_X, _X[:1], _X[:1]),
            lambda target: target(_X, _X[..., :2], _X),
            lambda target: target(_X, _X, _X[:, :2]),
            lambda target: target(np.ones((2, 3, 3, 4)), _X, _X),
        ],
        "does not have four axes": [
            lambda target: target(_X, _X, _X, attention_mask=np.ones((2, 3, 3), bool)),
            lambda target: target(_X, _X, _X, bias=np.ones((1, 1, 3, 2))),
        ],
        "holds floats": lambda target: target(_X, _X, _X, attention_mask=np.zeros((1, 1, 3, 3))),
        "`segments` is not": [
            lambda target: target(_X, _X, _X, segments=np.zeros((2, 2), int)),
            lambda target: target(_X, _X[:, :2], _X[:, :2], segments=np.zeros((2, 3), int)),
        ],
    },
    hard={"`-inf` hides a key": Hard({"bias": _some_hidden})},
    causal=lambda causal, queries, keys: causal and queries == keys,
)
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    attention_mask: Array | None = None,
    bias: Array | None = None,
    causal: bool = False,
    window: int | None = None,
    segments: Array | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Array:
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
    visible = in_reach(query.shape[1], key.shape[1], causal, window)
    if attention_mask is not None:
        visible = visible & (attention_mask != 0)
    if segments is not None:
        visible = visible & (segments[:, None, :, None] == segments[:, None, None])
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    return average(scaled, key, value, visible, soft_cap=soft_cap, bias=0 if bias is None else bias)
