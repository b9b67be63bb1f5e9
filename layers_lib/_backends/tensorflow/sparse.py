"""Sparse tensors."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.private import determinism
from layers_lib._core.dtypes import wide_dtype


def edges_of(support: Any) -> tuple[Any, Any] | None:
    """Returns the indices and the values of a sparse tensor, and `None` for a dense one."""
    return (support.indices, support.values) if isinstance(support, tf.SparseTensor) else None


def walk(plain: Callable[..., Any], support: Any, x: Any) -> Any:
    """The sparse product holds no messages. XLA lacks it, and a GPU's refuses op determinism."""
    is_matrix = isinstance(support, tf.SparseTensor) and support.shape.rank == 2
    if not is_matrix or private.in_xla_context() or determinism.is_required():
        return plain(support, x)
    wide = wide_dtype(x.dtype)  # It sums in the dtype of its inputs.
    batch, nodes, depth = tf.unstack(tf.shape(x))
    by_node = tf.reshape(tf.transpose(tf.cast(x, wide), [1, 0, 2]), [nodes, batch * depth])
    y = tf.sparse.sparse_dense_matmul(tf.cast(support, wide), by_node)
    y = tf.transpose(tf.reshape(y, [nodes, batch, depth]), [1, 0, 2])
    return tf.cast(tf.ensure_shape(y, x.shape), x.dtype)


def all_entries(x: Any) -> Any:
    """Returns the entries of a ragged tensor, or of a sparse one with its zeros. Others pass."""
    if isinstance(x, tf.RaggedTensor):
        return x.flat_values
    return tf.sparse.to_dense(tf.sparse.reorder(x)) if isinstance(x, tf.SparseTensor) else x
