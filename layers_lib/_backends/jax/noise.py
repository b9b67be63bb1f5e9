"""Random numbers from a key that does not depend on JAX's default kind of key."""

from typing import Any

import jax
import jax.numpy as jnp


def floats(shape: Any, pair: Any, dtype: str) -> Any:
    return jax.random.uniform(_key(pair), tuple(shape), dtype)


def integers(shape: Any, pair: Any) -> Any:
    return (jax.random.bits(_key(pair), tuple(shape), jnp.uint32) >> 1).astype(jnp.int32)


def key_data(seed: Any) -> Any:
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(seed) if is_key else seed


def _key(pair: Any) -> Any:
    return jax.random.wrap_key_data(jnp.asarray(pair).astype(jnp.uint32), impl="threefry2x32")
