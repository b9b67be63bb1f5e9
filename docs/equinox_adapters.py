"""Equinox's own layers, mapped onto this library's specs. See findings.md."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.nn._attention import dot_product_attention

from layers_conform import Adapter


def _on_each_position(layer: Any, x: Any) -> Any:
    return jnp.vectorize(layer, signature="(d)->(d)")(x)


layer_norm = Adapter(
    eqx.nn.LayerNorm,
    arguments={"epsilon": "eps", "center": "use_bias", "scale": "use_weight", "axis": None},
    sizes={"shape": "depth"},
    weights={"gamma": "weight", "beta": "bias"},
    call=_on_each_position,
)

rms_norm = Adapter(
    functools.partial(eqx.nn.RMSNorm, use_bias=False),
    arguments={"epsilon": "eps", "scale": "use_weight", "axis": None},
    sizes={"shape": "depth"},
    weights={"gamma": "weight"},
    call=_on_each_position,
)

group_norm = Adapter(
    eqx.nn.GroupNorm,
    arguments={"epsilon": "eps", "axis": None, "center": None, "scale": None},
    sizes={"channels": "channels"},
    weights={"gamma": "weight", "beta": "bias"},
    cases={"groups": 2},
    call=lambda layer, x: jnp.moveaxis(jax.vmap(layer)(jnp.moveaxis(x, -1, 1)), 1, -1),
)


def _turn(x: Any, *, base: float) -> Any:
    return jax.vmap(eqx.nn.RotaryPositionalEmbedding(x.shape[-1], base))(x)


rotary = Adapter(
    _turn,
    arguments=dict.fromkeys(["positions", "layout", "fraction", "scaling"]),
    cases={"heads": ()},
)


rotary_of_one_base = rotary.changed(cases={**rotary.cases, "base": 10000.0})


def _attend(query: Any, key: Any, value: Any) -> Any:
    """What `MultiheadAttention` does between its projections."""
    return jax.vmap(jax.vmap(dot_product_attention, 1, 1))(query, key, value)


_OF_ATTENTION = ["attention_mask", "bias", "causal", "window", "segments", "scale", "soft_cap"]
attention = Adapter(
    _attend, arguments=dict.fromkeys(_OF_ATTENTION), cases={"heads": lambda key_heads: key_heads}
)


class Block(eqx.Module):
    """The reference for `Checkpointed`."""

    mlp: eqx.nn.MLP

    def __init__(self, depth: int, key: Any) -> None:
        self.mlp = eqx.nn.MLP(depth, depth, 5, 1, jnp.tanh, key=key)

    def __call__(self, x: Any) -> Any:
        return jax.vmap(self.mlp)(x)


class Checkpointed(Block):
    def __call__(self, x: Any) -> Any:
        return eqx.filter_checkpoint(Block.__call__)(self, x)
