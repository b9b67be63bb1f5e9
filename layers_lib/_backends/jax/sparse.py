"""Sparse arrays. TensorFlow's file says what each function is for."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import sparse


def edges_of(support: Any) -> tuple[Any, Any] | None:
    if not isinstance(support, sparse.JAXSparse):
        return None
    support = support.to_bcoo() if isinstance(support, sparse.BCSR) else support
    support = support.update_layout(n_batch=0, n_dense=0)
    # Spare entries lie out of bounds, and count for nothing.
    is_real = (support.indices < jnp.array(support.shape)).all(axis=1)
    return jnp.where(is_real[:, None], support.indices, 0), jnp.where(is_real, support.data, 0)


def all_entries(x: Any) -> Any:
    return x.todense() if isinstance(x, sparse.JAXSparse) else x
