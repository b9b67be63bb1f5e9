"""Flax's and Equinox's own layers, mapped onto this library's specs."""

import functools

import equinox as eqx
import jax.numpy as jnp
from flax import nnx

from layers_conform import Adapter

# By default Flax takes `mean(x**2) - mean(x)**2`, which fails `hard_inputs`.
flax_layer_norm = Adapter(
    functools.partial(nnx.LayerNorm, use_fast_variance=False),
    arguments={"center": "use_bias", "scale": "use_scale", "axis": None},
    sizes={"num_features": "depth"},
    weights={"gamma": "scale", "beta": "bias"},
    cases={"mask": None},
)

equinox_layer_norm = Adapter(
    eqx.nn.LayerNorm,
    arguments={"epsilon": "eps", "center": "use_bias", "scale": "use_weight", "axis": None},
    sizes={"shape": "depth"},
    weights={"gamma": "weight", "beta": "bias"},
    call=lambda layer, x: jnp.vectorize(layer, signature="(d)->(d)")(x),
)
