"""Seeds for stateless random ops, which are right under XLA and recomputation."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_lib import _arguments, _tensors


def next_seed(generator: keras.random.SeedGenerator) -> Any:
    """Advances `generator` and returns a `[2]` seed that differs between replicas."""
    return for_this_replica(tf.cast(generator.next(), tf.int32))


def for_this_replica(seed: Any) -> Any:
    """Folds in the replica's id. Seed state is mirrored, so every replica draws the same seed."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return seed
    return tf.random.experimental.stateless_fold_in(seed, context.replica_id_in_sync_group)


def stateless_seed(seed: Any) -> Any:
    """Turns the `seed` argument of a random function into this replica's `[2]` seed."""
    if seed is None:
        seed = keras.random.randint([2], 0, 2**31 - 1)
    elif isinstance(seed, keras.random.SeedGenerator):
        seed = seed.next()
    elif isinstance(seed, numbers.Real):
        seed = np.int64(_arguments.whole_number("seed", seed, minimum=-(2**63), maximum=2**63 - 1))
    pair = _tensors.as_tensor(np.array(seed) if isinstance(seed, list | tuple) else seed)
    if not pair.dtype.is_integer or pair.shape not in ([], [2]):
        raise ValueError(
            "`seed` must be None, a whole number, a `keras.random.SeedGenerator` or an integer "
            f"tensor of shape [] or [2]. Received: seed={seed!r}"
        )
    pair = tf.cast(pair, tf.int64)
    return for_this_replica(pair if pair.shape.rank else tf.stack([pair, 0]))


def open_uniform(shape: Sequence[Any], seed: Any, dtype: tf.DType) -> Any:
    """Draws from (0, 1), without the ends, where logarithms would be infinite."""
    uniform = tf.random.stateless_uniform(shape, stateless_seed(seed), dtype=dtype)
    return uniform + np.finfo(dtype.as_numpy_dtype).eps / 2
