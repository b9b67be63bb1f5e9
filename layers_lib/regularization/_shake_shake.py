"""Shake-shake regularization."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _arguments, _ragged
from layers_lib._random import next_seed
from layers_lib.regularization._noise import checked_seed


@keras.saving.register_keras_serializable(package="layers_lib")
class ShakeShake(keras.layers.Layer):
    """Mixes residual branches with random weights, and their gradients with other random weights.

    In training, `y = sum(alpha[i] * x[i])`, and branch `i` gets `beta[i]` times the gradient of
    `y`. So, unless `beta` is `alpha`, the backward pass is not the derivative of the forward pass.
    Shaken weights are uniform on the simplex: for two branches, `a` and `1 - a` with `a` uniform
    on [0, 1]. They are fresh at each call and on each replica.

    At inference `y` is the plain mean of the branches, with the mean's gradient.

    Args:
        forward: How `alpha` is chosen: `"shake"` draws it, and `"even"` weighs all branches alike.
        backward: How `beta` is chosen: `"shake"` draws it independently of `alpha`, `"even"` weighs
            all branches alike, and `"keep"` uses `alpha`.
        per_example: Whether each example has its own weights. If not, the batch shares them.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `[Float[batch *positions depth]] * branches`. Two or more branches of one shape.
            They may be ragged, in the same rows, and then so are the outputs.
        mask: `[Bool[batch *positions]] * branches`. An output is real where no branch is masked.
        training: Whether to shake.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `forward` or `backward` is not one of its options.
        ValueError: If `per_example` is not a boolean, or `seed` is not a whole number.
        ValueError: If `inputs` is not a list of two or more batches of one shape.

    Examples:
        >>> ShakeShake()([np.array([[0.0, 4.0]]), np.array([[2.0, 0.0]])])
        [[1.000, 2.000]]
        >>> ShakeShake()([np.array([[5.0]])] * 3, training=True)
        [[5.000]]

    References:
        Gastaldi, 2017, "Shake-Shake regularization", arXiv:1705.07485.
    """

    def __init__(
        self,
        *,
        forward: str = "shake",
        backward: str = "shake",
        per_example: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.forward = _arguments.option("forward", forward, ("shake", "even"))
        self.backward = _arguments.option("backward", backward, ("shake", "even", "keep"))
        self.per_example = _arguments.boolean("per_example", per_example)
        self.seed = checked_seed(seed)
        self.seed_generator = keras.random.SeedGenerator(self.seed)

    def build(self, input_shape: Any) -> None:
        _common_shape(input_shape)

    def call(self, inputs: Sequence[Any], mask: Any = None, training: bool = False) -> Any:
        _common_shape(keras.tree.map_structure(lambda x: tuple(x.shape), inputs))
        inputs, _, restore = _ragged.as_dense(inputs, axes=None if training else ())
        dtype = tf.float64 if self.compute_dtype == "float64" else tf.float32
        branches = [tf.cast(x, dtype) for x in inputs]
        if training:
            alpha, beta = self._draw(len(branches), tf.shape(branches[0])[0], dtype)
            outputs = _mix(alpha, beta, *branches)
        else:
            outputs = tf.add_n(branches) / len(branches)
        return restore(tf.cast(outputs, self.compute_dtype))

    def _draw(self, branches: int, batch: Any, dtype: tf.DType) -> tuple[Any, Any]:
        """Returns the forward and backward weights, each `[branches, batch]`."""
        # One draw serves both passes: a backward pass that drew its own would upset recomputation.
        uniform = tf.random.stateless_uniform(
            [2, branches, batch if self.per_example else 1],
            next_seed(self.seed_generator),
            minval=2.0**-24,
            maxval=1.0,
            dtype=dtype,
        )
        # Exponential variables, divided by their sum, are uniform on the simplex.
        logs = tf.math.log(uniform)
        shaken = logs / tf.reduce_sum(logs, axis=1, keepdims=True)
        even = tf.constant(1 / branches, dtype)
        alpha = shaken[0] if self.forward == "shake" else even
        beta = {"shake": shaken[1], "even": even, "keep": alpha}[self.backward]
        return tf.broadcast_to(alpha, [branches, batch]), tf.broadcast_to(beta, [branches, batch])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        masks = [mask for mask in keras.tree.flatten(previous_mask) if mask is not None]
        return functools.reduce(keras.ops.logical_and, masks) if masks else None

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return _common_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "forward": self.forward,
            "backward": self.backward,
            "per_example": self.per_example,
            "seed": self.seed,
        }


def _common_shape(shapes: Any) -> tuple[int | None, ...]:
    """Returns what is known of the shape that all the branches must have."""
    listed = isinstance(shapes, list | tuple) and len(shapes) > 1
    if listed and all(isinstance(s, list | tuple | tf.TensorShape) and len(s) for s in shapes):
        try:
            return tuple(functools.reduce(tf.TensorShape.merge_with, map(tf.TensorShape, shapes)))
        except (TypeError, ValueError):
            pass
    raise ValueError(
        "`inputs` must be a list of two or more branches of one shape, each with a batch axis, as "
        f"in `ShakeShake()([a, b])`. Received: inputs of shape {shapes}"
    )


def _scaled(x: Any, per_example: Any) -> Any:
    # Taking the size from `x` turns a branch with another batch size into an error.
    return x * tf.reshape(per_example, [tf.shape(x)[0]] + [1] * (x.shape.rank - 1))


@tf.custom_gradient
def _mix(alpha: Any, beta: Any, *branches: Any) -> tuple[Any, Any]:
    outputs = tf.add_n([_scaled(x, alpha[i]) for i, x in enumerate(branches)])
    count, rank = len(branches), outputs.shape.rank

    def gradient(upstream: Any) -> list[Any]:
        weights = tf.reshape(beta, [count, tf.shape(beta)[1]] + [1] * (rank - 1))
        return [None, None, *(upstream * weights[i] for i in range(count))]

    return outputs, gradient
