"""The base of the layers that merge two inputs."""

from typing import Any

import keras
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import common_mask
from layers_lib._core.shapes import can_be_equal, is_batch_shape, merged_shape, shape_of
from layers_lib._core.tensors import exact_sum


class PairMerge(keras.layers.Layer):
    """Takes a list of two batches of one shape, and returns one, in at least float32 meanwhile.

    Attributes:
        roles: What errors call the two inputs.
    """

    roles: str

    def terms(self, first: Any, second: Any, training: bool) -> list[Any]:
        """Returns what each input adds to the output, in that input's shape."""
        raise NotImplementedError

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        self.compute_output_shape(keras.tree.map_structure(shape_of, inputs))
        inputs, _, restore = ragged.as_dense(inputs, axes=None if training else ())
        first, second = (ops.cast(x, wide_dtype(self.compute_dtype)) for x in inputs)
        return restore(ops.cast(exact_sum(self.terms(first, second, training)), self.compute_dtype))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return common_mask(previous_mask)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        is_pair = isinstance(input_shape, list | tuple) and len(input_shape) == 2
        if is_pair and all(map(is_batch_shape, input_shape)) and can_be_equal(*input_shape):
            return merged_shape(*input_shape)
        raise ValueError(
            f"`inputs` must be a list `[{self.roles}]` of two tensors of one shape, each with a "
            f"batch axis. Received: inputs of shape {input_shape}"
        )
