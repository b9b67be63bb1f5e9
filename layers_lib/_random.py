"""Seeds for stateless random ops, which are right under XLA and recomputation."""

from typing import Any

import keras
import tensorflow as tf


def next_seed(generator: keras.random.SeedGenerator) -> Any:
    """Advances `generator` and returns a `[2]` seed that differs between replicas."""
    return for_this_replica(tf.cast(generator.next(), tf.int32))


def for_this_replica(seed: Any) -> Any:
    """Folds in the replica's id. Seed state is mirrored, so every replica draws the same seed."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return seed
    return tf.random.experimental.stateless_fold_in(seed, context.replica_id_in_sync_group)
