"""Diffusion convolution on graphs."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._backends import backend, specialized
from layers_lib._core import ragged
from layers_lib._core.affine import Affine
from layers_lib._core.arguments import whole_number
from layers_lib._core.dtypes import dtype_of, wide_dtype
from layers_lib._core.masks import checked_mask, first_mask
from layers_lib._core.shapes import can_be_equal, is_list_of_shapes, shape_of, with_shape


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
        self.filters = whole_number("filters", filters, minimum=1)
        self.steps = whole_number("steps", steps, minimum=1)

    def build(self, input_shape: Any) -> None:
        output_shape = self.compute_output_shape(input_shape)
        features, *supports = input_shape
        self._add_weights((1 + len(supports) * self.steps, features[2], self.filters), output_shape)
        self.input_spec = [keras.InputSpec(axes={-1: features[2]}), *[None] * len(supports)]

    def call(self, inputs: Sequence[Any], mask: Any = None) -> Any:
        ragged.refuse(inputs)
        shape = self.compute_output_shape([shape_of(tensor) for tensor in inputs])
        x, *supports = (ops.cast(tensor, self.compute_dtype) for tensor in inputs)
        mask = self.compute_mask(inputs, mask)

        def real(values: Any) -> Any:
            zero = ops.zeros((), values.dtype)
            return values if mask is None else ops.where(mask[..., None], values, zero)

        walks = [real(x)]
        for support in supports:
            walked = walks[0]
            for _ in range(self.steps):
                walks.append(walked := real(walk(support, walked)))
        y = ops.concatenate(walks, -1) @ ops.reshape(self.kernel, [-1, self.filters])
        y = with_shape(y, shape)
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
    if not is_list_of_shapes(shapes) or len(shapes) < 2 or len(shapes[0]) != 3:
        return False
    (batch, nodes, depth), *supports = shapes
    fitting = (batch, nodes, nodes)
    return depth is not None and all(
        len(shape) in (2, 3) and can_be_equal(fitting[-len(shape) :], shape) for shape in supports
    )


@specialized("sparse")
def walk(support: Any, x: Any) -> Any:
    """Returns `support @ x`."""
    edges = backend.sparse.edges_of(support)
    if edges is None:
        return support @ x
    # This holds a message for each edge. They are summed in at least float32.
    (indices, weights), wide = edges, wide_dtype(x.dtype)
    batch, nodes, depth = (
        ops.cast(size, indices.dtype) if ops.is_tensor(size) else size for size in ops.shape(x)
    )
    *graph, receivers, senders = ops.unstack(indices, len(support.shape), axis=1)
    first_node = (
        graph[0] if graph else ops.arange(batch, dtype=dtype_of(indices))[:, None]
    ) * nodes
    rows = ops.reshape(ops.cast(x, wide), [batch * nodes, depth])
    messages = ops.take(rows, first_node + senders, axis=0) * ops.cast(weights, wide)[:, None]
    targets = ops.reshape(first_node + receivers, [-1])
    y = ops.segment_sum(ops.reshape(messages, [-1, x.shape[2]]), targets, batch * nodes)
    return ops.cast(ops.reshape(y, ops.shape(x)), x.dtype)
