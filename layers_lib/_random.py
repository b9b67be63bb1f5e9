"""Seeds for stateless random ops, which are right under XLA and recomputation."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_lib import _arguments, _tensors

# Any two odd numbers with no pattern in their bits: the fractions of sqrt(2) and sqrt(3).
_SPREADERS = np.array([0x6A09E667F3BCC909, 0xBB67AE8584CAA73B], np.uint64).view(np.int64)


def next_seed(generator: keras.random.SeedGenerator) -> Any:
    """Advances `generator` and returns a `[2]` seed that differs between replicas."""
    return for_this_replica(_narrowed(generator.next()))


def _narrowed(pair: Any) -> Any:
    """Hashes an int64 pair into an int32 one, since XLA reads only 32 bits of each word.

    A pair that fits in int32 stays as it is.
    """
    known = tf.get_static_value(pair)
    if known is not None and (known == known.astype(np.int32)).all():  # Spares eager mode the ops.
        return tf.cast(pair, tf.int32)
    upper = tf.bitwise.right_shift(pair + 2**31, 32)
    spread = tf.reduce_sum(upper * _SPREADERS)
    return tf.cast(pair + tf.bitwise.right_shift(spread, np.array([0, 32], np.int64)), tf.int32)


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
    return for_this_replica(_narrowed(pair if pair.shape.rank else tf.stack([pair, 0])))


def open_uniform(shape: Sequence[Any], seed: Any, dtype: tf.DType) -> Any:
    """Draws from (0, 1), without the ends, where logarithms would be infinite."""
    uniform = tf.random.stateless_uniform(shape, stateless_seed(seed), dtype=dtype)
    return uniform + np.finfo(dtype.as_numpy_dtype).eps / 2
