"""The base of the layers that merge two inputs."""

from typing import Any

import keras
import tensorflow as tf

from layers_lib import _ragged
from layers_lib._tensors import wide_dtype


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
        self.compute_output_shape(keras.tree.map_structure(lambda x: tuple(x.shape), inputs))
        inputs, _, restore = _ragged.as_dense(inputs, axes=None if training else ())
        first, second = (tf.cast(x, wide_dtype(self.compute_dtype)) for x in inputs)
        # Unlike `+`, `add_n` does not broadcast sizes that differ only at run time.
        return restore(tf.cast(tf.add_n(self.terms(first, second, training)), self.compute_dtype))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        masks = [mask for mask in keras.tree.flatten(previous_mask) if mask is not None]
        return keras.ops.logical_and(*masks) if len(masks) == 2 else next(iter(masks), None)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        is_pair = isinstance(input_shape, list | tuple) and len(input_shape) == 2
        if is_pair and all(map(_is_batch, input_shape)):
            first, second = map(tf.TensorShape, input_shape)
            if first.is_compatible_with(second):
                return tuple(first.merge_with(second))
        raise ValueError(
            f"`inputs` must be a list `[{self.roles}]` of two tensors of one shape, each with a "
            f"batch axis. Received: inputs of shape {input_shape}"
        )


def _is_batch(shape: Any) -> bool:
    if not isinstance(shape, list | tuple | tf.TensorShape):
        return False
    return len(shape) > 0 and not any(isinstance(size, list | tuple) for size in shape)
