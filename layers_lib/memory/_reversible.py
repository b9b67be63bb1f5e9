"""A stack that reconstructs each block's inputs from its outputs."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from layers_lib import _private
from layers_lib._tensors import wide_dtype
from layers_lib.memory._blocks import are_layers
from layers_lib.memory._gradients import add_gradients, after, with_gradient
from layers_lib.memory._recording import Recording, needs_no_gradient


@keras.saving.register_keras_serializable(package="layers_lib")
class ReversibleStack(keras.Layer):
    """Applies reversible residual blocks, in memory that does not grow with their number.

    The channels are split into halves `x1` and `x2`, and each block `(f, g)` computes

    `y1 = x1 + f(x2)`, `y2 = x2 + g(y1)`.

    Only the last outputs are kept. In the backward pass each `g` and `f` runs again, with the
    noise of its first run, to recover its inputs by subtraction. Up to the rounding of that
    subtraction, the stack gives the same values and the same gradients as the formula, within the
    limits of `recompute_grad`. State is updated once.

    The halves are held in at least float32 under every policy, since 16-bit sums cannot be undone.
    Even so, a recovered input can round to a neighbouring 16-bit number, so under a 16-bit policy
    the gradient's error is of the order of that policy's own rounding, and grows with depth.

    Args:
        blocks: `(f, g)` pairs of Keras layers, each of which keeps the shape of a half.

    Call arguments:
        inputs: `Float[batch *positions channels]`.
        mask: `Bool[batch *positions]`. Given to every layer, and passed on.
        training: Passed to the layers.

    Returns:
        `Float[batch *positions channels]`: `y1` then `y2`, in the stack's compute dtype.

    Raises:
        TypeError: If `blocks` is not a list of pairs of layers.
        ValueError: If `inputs` has an odd number of channels, or an unknown one.
        ValueError: If a layer of `blocks` changes the shape of its input.

    Examples:
        >>> ReversibleStack([(LayerNorm(), LayerNorm())])(np.array([[5.0, 0.0, 1.0, 3.0]]))
        [[4.000, 1.000, 2.000, 2.000]]

    References:
        Gomez, Ren, Urtasun and Grosse, 2017, "The Reversible Residual Network: Backpropagation
        Without Storing Activations", arXiv:1707.04585.
    """

    def __init__(self, blocks: Sequence[Sequence[keras.Layer]], **kwargs: Any) -> None:
        listed = isinstance(blocks, Sequence) and len(blocks) > 0
        if not (listed and all(are_layers(pair) and len(pair) == 2 for pair in blocks)):
            raise TypeError(
                "`blocks` must be a list of `(f, g)` pairs of Keras layers. "
                f"Received: blocks={blocks!r}"
            )
        super().__init__(autocast=False, **kwargs)
        self.branches = [branch for pair in blocks for branch in pair]
        for branch in self.branches:
            _private.keep_shared(branch)
        self.supports_masking = True
        if not kwargs.get("trainable", True):
            self.trainable = False  # Reaches the blocks, as the constructor's does not.

    def build(self, input_shape: Any) -> None:
        self._call_branches(input_shape)
        self._built_channels = input_shape[-1]

    def _call_branches(self, input_shape: Any) -> None:
        """Builds the branches, or lets them refuse a shape that they were not built for."""
        channels = input_shape[-1] if len(input_shape) > 1 else None
        if not isinstance(channels, int) or channels % 2:
            raise ValueError(
                "`inputs` must be one tensor with a known, even number of channels, to be split "
                f"in two. Received: inputs of shape {input_shape}"
            )
        half = (*input_shape[:-1], channels // 2)
        for branch in self.branches:
            output = _private.call_off_graph(branch, keras.KerasTensor(half, self.compute_dtype))
            _check_shape(branch, half, output)

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> Any:
        # Sums of 16-bit floats cannot be undone, so the two halves stay in at least float32.
        x = tf.cast(inputs, wide_dtype(self.compute_dtype))
        steps = [self._step(branch, mask) for branch in self.branches]
        if needs_no_gradient():
            a, b = tf.split(x, 2, axis=-1)
            for step in steps:
                a, b = b, a + step(b)
            y = tf.concat([a, b], axis=-1)
        else:
            y = _reversibly(steps, x)
        return tf.cast(y, self.compute_dtype)

    def _step(self, branch: keras.Layer, mask: Any) -> Any:
        def step(half: Any) -> Any:
            x = tf.identity(tf.cast(half, self.compute_dtype))
            _private.set_mask(x, mask)
            y = branch(x)
            _check_shape(branch, half.shape, y)
            return tf.cast(y, half.dtype)

        return step

    def compute_output_shape(self, input_shape: Any) -> Any:
        if self.built and input_shape[-1] != self._built_channels:
            self._call_branches(input_shape)
        return input_shape

    def get_config(self) -> dict[str, Any]:
        configs = [keras.saving.serialize_keras_object(branch) for branch in self.branches]
        return super().get_config() | {
            "blocks": [configs[index : index + 2] for index in range(0, len(configs), 2)]
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        load = keras.saving.deserialize_keras_object
        return cls(**config | {"blocks": [(load(f), load(g)) for f, g in config["blocks"]]})


def _check_shape(branch: keras.Layer, shape: Any, output: Any) -> None:
    found = getattr(output, "shape", None)
    if found is None or not tf.TensorShape(shape).is_compatible_with(found):
        raise ValueError(
            f"Each layer of `blocks` must return one tensor of its input's shape, {tuple(shape)}: "
            f"half the channels of the stack's. Received: {output!r} from layer '{branch.name}'"
        )


def _reversibly(steps: Sequence[Any], x: Any) -> Any:
    """Runs `a, b = b, a + step(b)` for each step, and keeps only the last `a` and `b`."""
    a, b = tf.split(tf.stop_gradient(x), 2, axis=-1)
    recordings = []
    for step in steps:
        recording = Recording(step, (b,), {}, with_logits=False)
        a, b = b, a + recording.take_first_result()
        recordings.append(recording)
    counts = [len(recording.results) for recording in recordings]  # Those left are losses.

    def backward(cotangents: list[Any]) -> list[Any]:
        # Starting from the tied `y` makes the reconstruction differentiable in its turn.
        dy = tf.zeros_like(y) if cotangents[0] is None else cotangents[0]
        (a, b), (da, db) = tf.split(y, 2, axis=-1), tf.split(dy, 2, axis=-1)
        gradients: list[Any] = []
        passes = list(zip(recordings, _grouped(cotangents[1:], counts), strict=True))
        for recording, loss_cotangents in reversed(passes):
            replay = recording.replay([a], [True], [db, *loss_cotangents])
            a, b = b - replay.results[0], a
            da, db = db, add_gradients([da, *replay.argument_gradients])
            # Left for later, a weight's gradient or the next input would keep activations alive.
            (db,) = after([a, *replay.source_gradients], [db])
            gradients[:0] = replay.source_gradients
        return [tf.concat([da, db], axis=-1), *gradients]

    y, *losses = with_gradient(
        [tf.concat([a, b], axis=-1), *(loss for r in recordings for loss in r.results)],
        [x, *(source for recording in recordings for source in recording.sources)],
        backward,
    )
    for recording, own in zip(recordings, _grouped(losses, counts), strict=True):
        recording.finish(own)
    return y


def _grouped(values: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
    remaining = iter(values)
    return [list(itertools.islice(remaining, count)) for count in counts]
