"""The frequencies of rotary positions, under each way of stretching the context."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from layers_lib._core.arguments import boolean, option, real_number

_CONTEXT = "original_max_position_embeddings"
_NEEDED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _CONTEXT),
    "yarn": ("factor", _CONTEXT),
}
_OPTIONAL_IN_YARN = ("beta_fast", "beta_slow", "truncate")
_GAINS_IN_YARN = ({"attention_factor"}, {"mscale", "mscale_all_dim"})


def checked_scaling(scaling: Any) -> dict[str, Any]:
    """Returns its entries, without those that are `None`, as a config may have them."""
    if not isinstance(scaling, Mapping):
        raise ValueError(f"`scaling` must be a mapping or None. Received: scaling={scaling!r}")
    given = {key: value for key, value in scaling.items() if value is not None}
    kind = option("scaling['rope_type']", given.pop("rope_type", None), tuple(_NEEDED))
    others = given.keys() - {*_NEEDED[kind], *(_OPTIONAL_IN_YARN if kind == "yarn" else ())}
    if missing := [key for key in _NEEDED[kind] if key not in given]:
        raise ValueError(f"A {kind!r} `scaling` needs {missing}. Received: scaling={scaling!r}")
    if others and not (kind == "yarn" and others in _GAINS_IN_YARN):
        hint = " `rope_theta` is the argument `base`." * ("rope_theta" in others)
        hint += " YaRN takes `attention_factor`, or `mscale` with `mscale_all_dim`." * (
            kind == "yarn"
        )
        raise ValueError(
            f"A {kind!r} `scaling` cannot use {sorted(others)}.{hint} Received: scaling={scaling!r}"
        )
    checked: dict[str, Any] = {"rope_type": kind}
    for key, value in given.items():
        name, least = f"scaling[{key!r}]", 1 if key == "factor" else 1e-6
        checked[key] = (
            boolean(name, value) if key == "truncate" else real_number(name, value, minimum=least)
        )
    if kind == "llama3" and checked["high_freq_factor"] <= checked["low_freq_factor"]:
        raise ValueError(
            "In `scaling`, `high_freq_factor` must be above `low_freq_factor`. "
            f"Received: scaling={scaling!r}"
        )
    return checked


def frequencies_and_gain(width: int, base: float, scaling: Any) -> tuple[Any, float]:
    """Returns each pair's radians for a step, and what its length is multiplied by."""
    pairs = np.arange(width // 2, dtype=np.float64)
    plain = base ** (-2 * pairs / width)
    if scaling is None:
        return plain, 1.0
    factor, gain, slowed = scaling["factor"], 1.0, np.ones_like(plain)
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = (high - scaling[_CONTEXT] * plain / math.tau) / (high - low)
    elif scaling["rope_type"] == "yarn":
        turns = np.array([scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)])
        # The pairs that turn so many times within the context that the model was trained on.
        fast, slow = width * np.log(scaling[_CONTEXT] / (math.tau * turns)) / (2 * math.log(base))
        if scaling.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, width - 1)
        slowed = (pairs - fast) / (1e-3 if slow == fast else slow - fast)
        weights = scaling.get("mscale", 1), scaling.get("mscale_all_dim", 0)
        above, below = (1 + 0.1 * weight * math.log(factor) for weight in weights)
        gain = scaling.get("attention_factor", above / below)
    slowed = slowed.clip(0, 1)
    return plain * (1 - slowed + slowed / factor), gain
