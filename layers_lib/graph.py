"""Diffusion convolution on graphs."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _arguments, _private, _ragged, _tensors
from layers_lib._private import determinism
from layers_lib._wrapping import first_mask
from layers_lib.convolution._affine import Affine
from layers_lib.convolution._window import checked_mask


@keras.saving.register_keras_serializable(package="layers_lib")
class DiffusionConv(Affine):
    """Mixes each node's features with those that random walks on a graph bring to it.

    `y = activation(x @ W[0] + sum(P[s]**k @ x @ W[s * steps + k]) + bias)`

    The sum is over the supports `P[s]` and the matrix powers `k` from 1 to `steps`. A support is
    used as it is given. For the paper's diffusion along and against the edges of a weighted
    adjacency matrix `A`, pass `A` and its transpose, each with its rows divided by their sums.

    A support may be a sparse tensor, with the same results, under XLA too, where each number of
    edges is compiled anew. LiteRT takes only dense ones. The weights are `kernel`, which is `W`,
    then `bias`.

    Args:
        filters: The depth of the outputs.
        steps: The length of the longest walk.
        activation: Applied last. `None` means none.
        use_bias: Whether to add `bias`.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.

    Call arguments:
        inputs: `[Float[batch nodes depth], Float[*graphs nodes nodes]]`. The features, then one or
            more supports. A support is one matrix, or a batch with one for each example.
        mask: `Bool[batch nodes]`. The features' mask, which is passed on. No walk starts at a
            masked node or passes through one.

    Returns:
        `Float[batch nodes filters]`, in the layer's compute dtype.

    Raises:
        ValueError: If `filters` or `steps` is not a positive whole number.
        ValueError: If `activation` is unknown, or `use_bias` is not a boolean.
        ValueError: If `inputs` is not a list of features and supports of those shapes.
        ValueError: If `mask` has another shape.

    Examples:
        >>> features = np.array([[[1.0], [10.0], [100.0]]])
        >>> cycle = np.array([[0.0, 1.0, 0.0], [0.0, 0.0, 1.0], [1.0, 0.0, 0.0]])
        >>> DiffusionConv(1, steps=1, kernel_initializer="ones")([features, cycle])[0, :, 0]
        [11.000, 110.000, 101.000]

    References:
        Li, Yu, Shahabi and Liu, 2018, "Diffusion Convolutional Recurrent Neural Network:
        Data-Driven Traffic Forecasting", arXiv:1707.01926.
    """

    def __init__(
        self,
        filters: int,
        steps: int = 2,
        *,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            activation,
            use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            **kwargs,
        )
        self.filters = _arguments.whole_number("filters", filters, minimum=1)
        self.steps = _arguments.whole_number("steps", steps, minimum=1)

    def build(self, input_shape: Any) -> None:
        output_shape = self.compute_output_shape(input_shape)
        features, *supports = input_shape
        self._add_weights((1 + len(supports) * self.steps, features[2], self.filters), output_shape)
        self.input_spec = [keras.InputSpec(axes={-1: features[2]}), *[None] * len(supports)]

    def call(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        _ragged.refuse(inputs)
        shape = self.compute_output_shape([tuple(tensor.shape) for tensor in inputs])
        x, *supports = (tf.cast(tensor, self.compute_dtype) for tensor in inputs)
        mask = self.compute_mask(inputs, mask)

        def real(values: Any) -> Any:
            zero = tf.zeros((), values.dtype)
            return values if mask is None else tf.where(mask[..., None], values, zero)

        walks = [real(x)]
        for support in supports:
            walked = walks[0]
            for _ in range(self.steps):
                walks.append(walked := real(_step(support, walked)))
        y = tf.concat(walks, -1) @ tf.reshape(self.kernel, [-1, self.filters])
        y.set_shape(shape)
        return self.activation(self._biased(y))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = first_mask(previous_mask)
        return None if mask is None else checked_mask(mask, inputs[0])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        if not _is_graph(input_shape):
            raise ValueError(
                "`inputs` must be a list of the features, `[batch, nodes, depth]` with a known "
                "depth, and one or more supports, each `[nodes, nodes]` or "
                f"`[batch, nodes, nodes]`. Received: inputs of shape {input_shape}"
            )
        return (*input_shape[0][:2], self.filters)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filters": self.filters, "steps": self.steps}


def _is_graph(shapes: Any) -> bool:
    if not _tensors.is_list_of_shapes(shapes) or len(shapes) < 2 or len(shapes[0]) != 3:
        return False
    (batch, nodes, depth), *supports = shapes
    fitting = tf.TensorShape([batch, nodes, nodes])
    return depth is not None and all(
        len(shape) in (2, 3) and fitting[-len(shape) :].is_compatible_with(shape)
        for shape in supports
    )


def _step(support: Any, x: Any) -> Any:
    """Returns `support @ x`."""
    if not isinstance(support, tf.SparseTensor):
        return support @ x
    # Sparse kernels sum in the dtype of their inputs, which 16 bits are too few for.
    wide = _tensors.wide_dtype(x.dtype)
    # XLA has no sparse product, and a GPU's refuses op determinism.
    by_edges = support.shape.rank == 3 or _private.in_xla_context() or determinism.is_required()
    walk = _by_edges if by_edges else _by_sparse_product
    y = walk(tf.cast(support, wide), tf.cast(x, wide))
    return tf.cast(tf.ensure_shape(y, x.shape), x.dtype)


def _by_sparse_product(support: Any, x: Any) -> Any:
    batch, nodes, depth = tf.unstack(tf.shape(x))
    by_node = tf.reshape(tf.transpose(x, [1, 0, 2]), [nodes, batch * depth])
    y = tf.sparse.sparse_dense_matmul(support, by_node)
    return tf.transpose(tf.reshape(y, [nodes, batch, depth]), [1, 0, 2])


def _by_edges(support: Any, x: Any) -> Any:
    """Holds a message for each edge, which the sparse product does not, but runs anywhere."""
    batch, nodes, depth = tf.unstack(tf.shape(x, tf.int64))
    *graph, receivers, senders = tf.unstack(support.indices, support.shape.rank, axis=1)
    first_node = (graph[0] if graph else tf.range(batch)[:, None]) * nodes
    messages = tf.gather(tf.reshape(x, [batch * nodes, depth]), first_node + senders)
    messages *= support.values[:, None]
    y = tf.math.unsorted_segment_sum(messages, first_node + receivers, batch * nodes)
    return tf.reshape(y, tf.shape(x))
