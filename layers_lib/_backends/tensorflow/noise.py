"""Stateless random ops."""

from typing import Any

import tensorflow as tf


def floats(shape: Any, pair: Any, dtype: str) -> Any:
    return tf.random.stateless_uniform(shape, _for_this_replica(pair), dtype=dtype)


def integers(shape: Any, pair: Any) -> Any:
    return tf.random.stateless_uniform(shape, _for_this_replica(pair), 0, tf.int32.max, tf.int32)


def _for_this_replica(pair: Any) -> Any:
    """Folds in the replica's id. Seed state is mirrored, so every replica draws the same seed."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return pair
    return tf.random.experimental.stateless_fold_in(pair, context.replica_id_in_sync_group)
