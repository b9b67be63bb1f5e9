"""Flax's own layers, mapped onto this library's specs. See findings.md."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx

from layers_conform import Adapter

default_layer_norm = Adapter(
    nnx.LayerNorm,
    arguments={"center": "use_bias", "scale": "use_scale", "axis": None},
    sizes={"num_features": "depth"},
    weights={"gamma": "scale", "beta": "bias"},
    cases={"mask": None},
)

# By default Flax takes `mean(x**2) - mean(x)**2`, which fails `hard_inputs`.
layer_norm = default_layer_norm.changed(
    implementation=functools.partial(nnx.LayerNorm, use_fast_variance=False)
)

rms_norm = Adapter(
    nnx.RMSNorm,
    arguments={"scale": "use_scale", "axis": None},
    sizes={"num_features": "depth"},
    weights={"gamma": "scale"},
    cases={"mask": None},
)

group_norm = Adapter(
    functools.partial(nnx.GroupNorm, use_fast_variance=False),
    arguments={"groups": "num_groups", "center": "use_bias", "scale": "use_scale", "axis": None},
    sizes={"num_features": "channels"},
    weights={"gamma": "scale", "beta": "bias"},
    cases={"groups": 2, "mask": None},
)

attention = Adapter(
    nnx.dot_product_attention,
    arguments={"attention_mask": "mask"}
    | dict.fromkeys(["causal", "window", "segments", "scale", "soft_cap"]),
    cases={"value_depth": lambda depth: depth},
)


unmasked_attention = attention.changed(cases={**attention.cases, "attention_mask": None})


class Block(nnx.Module):
    """The reference for `Checkpointed`. It has state, which a replay must not update again."""

    def __init__(self, depth: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(depth, depth, rngs=rngs)
        self.norm = nnx.BatchNorm(depth, use_fast_variance=False, rngs=rngs)

    def __call__(self, x: Any) -> Any:
        return jnp.tanh(self.norm(self.linear(x)))


class Checkpointed(Block):
    def __call__(self, x: Any) -> Any:
        return nnx.remat(Block.__call__)(self, x)
