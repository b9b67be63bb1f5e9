"""The weighted average that the references of dot-product attention share."""

import numpy as np

from layers_specs import Array


def in_reach(queries: int, keys: int, causal: bool, window: int | None) -> Array:
    """Which keys each query may see, going by their places alone."""
    behind = (np.arange(queries) + keys - queries)[:, None] - np.arange(keys)
    return np.asarray(((behind >= 0) | (not causal)) & (abs(behind) < (window or np.inf)))


def average(
    query: Array,
    key: Array,
    value: Array,
    visible: Array,
    *,
    soft_cap: float | None,
    bias: Array | float = 0.0,
    dropout: Array | float = 1.0,
) -> Array:
    """`query` is scaled. `visible`, `bias` and `dropout` broadcast to the scores."""
    batch, queries, heads, _ = query.shape
    shape = batch, heads, queries, key.shape[1]
    visible, bias, dropout = (np.broadcast_to(each, shape) for each in (visible, bias, dropout))
    outputs = np.zeros((batch, queries, heads, value.shape[-1]))
    for head in range(heads):
        shared = head // (heads // key.shape[2])
        seen = visible[:, head] & ~np.isneginf(bias[:, head])
        scores = query[:, :, head] @ key[:, :, shared].mT
        scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
        scores = np.where(seen, scores + bias[:, head], -np.inf)
        odds = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
        shares = odds / np.maximum(odds.sum(-1, keepdims=True), 1e-300) * dropout[:, head]
        outputs[:, :, head] = shares @ np.where(seen.any(1)[..., None], value[:, :, shared], 0)
    return outputs
