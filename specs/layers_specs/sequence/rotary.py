"""The spec of rotary positions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from layers_specs import Array, Hard, choice, spec

_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_SCALINGS = choice(
    None,
    {"rope_type": "linear", "factor": 2.5},
    _LLAMA3,
    _YARN,
    _YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 0.7},
    _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
)


def _stretch(pair: int, width: int, base: float, scaling: Mapping[str, Any]) -> float:
    """From 0 for a pair that keeps its frequency, to 1 for one that is slowed by `factor`."""
    if scaling["rope_type"] == "linear":
        return 1.0
    context = scaling["original_max_position_embeddings"]
    if scaling["rope_type"] == "llama3":
        turns = context * base ** (-2 * pair / width) / math.tau
        limits = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return float(np.interp(turns, limits, [1, 0]))
    first, last = (
        width / 2 * math.log(context / math.tau / scaling.get(name, usual), base)
        for name, usual in (("beta_fast", 32), ("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return min(max((pair - first) / (last - first or 1e-3), 0), 1)


def _gain(scaling: Mapping[str, Any]) -> float:
    if scaling["rope_type"] != "yarn":
        return 1.0
    tenth = math.log(scaling["factor"]) / 10
    ratio = (1 + tenth * scaling.get("mscale", 1)) / (1 + tenth * scaling.get("mscale_all_dim", 0))
    return float(scaling.get("attention_factor", ratio))


@spec(
    cases={
        "heads": choice((2,), (), (1,)),
        "fraction": choice(1.0, 0.5),
        "depth": choice(4, 8),
        "positions": lambda placed, rng, shape: rng.integers(-3, 12, shape) if placed else None,
        "placed": choice(False, True),
        "base": choice(10000.0, 10),
        "layout": choice("halves", "interleaved", "Halves"),
        "scaling": _SCALINGS,
    },
    raises={
        "is out of range": [{"base": 1}, {"layout": "pairs"}, {"fraction": 0}, {"fraction": 1.5}],
        "`scaling` has": [
            {"scaling": {"rope_type": "dynamic", "factor": 2}},
            {"scaling": {"rope_type": "linear"}},
            {"scaling": {"rope_type": "linear", "factor": 2, "rope_theta": 100}},
            {"scaling": _LLAMA3 | {"high_freq_factor": 1.0}},
            {"scaling": _YARN | {"mscale": 2.0}},
        ],
        "too few axes": [
            lambda target: target(np.ones((2, 4))),
            lambda target: target(np.ones((1, 2, 3))),
        ],
        "`positions` is not": [
            lambda target: target(np.ones((1, 2, 4)), np.array([[0, 1, 2]])),
            lambda target: target(np.ones((2, 2, 4)), np.array([0, 1])),
            lambda target: target(np.ones((1, 2, 4)), np.array([[0.5, 1]])),
        ],
    },
    hard={
        "at any position that fits 32 bits": Hard(
            {"positions": lambda rng, shape: rng.integers(-(2**31), 2**31, shape)}, atol=1e-5
        )
    },
)
def rotary_embedding(
    x: Array,
    positions: Array | None = None,
    *,
    base: float = 10000.0,
    layout: str = "halves",
    fraction: float = 1.0,
    scaling: Mapping[str, Any] | None = None,
) -> Array:
    """Turns pairs of features by angles that grow with the position.

    `(a, b) -> (a * cos(t) - b * sin(t), a * sin(t) + b * cos(t))`, where pair `i` of the `width`
    features that turn has `t = position * base ** (-2 * i / width)`.

    The arithmetic is in at least float32, and angles are within 1e-6 at any position that fits 32
    bits, without 64-bit mode.

    Args:
        x: `Float[batch time *heads depth]`. Queries or keys.
        positions: `Int[#batch time]`. By default 0, 1, 2 and so on.
        base: About the longest wavelength, over `2 * pi`. Hugging Face calls it `rope_theta`.
        layout: `"halves"` pairs feature `i` with `i + width / 2`, as Hugging Face's Llama does.
            `"interleaved"` pairs `2 * i` with `2 * i + 1`, as the paper and GPT-J do.
        fraction: Only the first `width = int(fraction * depth)` features turn.
        scaling: Stretches the context, given as in a Hugging Face config. `rope_type` is
            `"linear"`, with a `factor` that divides every frequency; `"llama3"`, with also
            `low_freq_factor`, `high_freq_factor` and `original_max_position_embeddings`; or
            `"yarn"`, with `factor` and that last key. YaRN also lengthens the turned features, and
            may have `beta_fast`, `beta_slow`, `truncate`, and `attention_factor` or both `mscale`
            and `mscale_all_dim`.

    Returns:
        `Float[batch time *heads depth]`, in the dtype of `x`.

    Raises:
        ValueError: If `base`, `layout` or `fraction` is out of range.
        ValueError: If `scaling` has a key that it does not use, lacks one or has a bad value.
        ValueError: If `x` has too few axes, or `fraction` of its depth is not a known even number.
        ValueError: If `positions` is not integers with the batch and the steps of `x`.

    Examples:
        >>> rotary_embedding([[[1.0, 0.0, 0.0, 0.0]]], [[1]])
        [[[0.540, 0.000, 0.841, 0.000]]]
        >>> rotary_embedding([[[1.0, 0.0, 0.0, 0.0]]], [[1]], layout="interleaved")
        [[[0.540, 0.841, 0.000, 0.000]]]

    References:
        Su et al., 2021, "RoFormer", arXiv:2104.09864. Chen et al., 2023, "Extending Context Window
        of Large Language Models via Positional Interpolation", arXiv:2306.15595. Peng et al., 2023,
        "YaRN", arXiv:2309.00071. Grattafiori et al., 2024, "The Llama 3 Herd of Models",
        arXiv:2407.21783.
    """
    width, y = int(fraction * x.shape[-1]), x.astype(float)
    places = np.arange(x.shape[1])[None] if positions is None else positions
    places = places.reshape(places.shape + (1,) * (x.ndim - 3))
    for i in range(width // 2):
        frequency, gain = base ** (-2 * i / width), 1.0
        if scaling:
            slowed = _stretch(i, width, base, scaling)
            frequency, gain = frequency * (1 - slowed + slowed / scaling["factor"]), _gain(scaling)
        a, b = (i, i + width // 2) if layout.lower() == "halves" else (2 * i, 2 * i + 1)
        turned = gain * (x[..., a] + 1j * x[..., b]) * np.exp(1j * places * frequency)
        y[..., a], y[..., b] = turned.real, turned.imag
    return y
