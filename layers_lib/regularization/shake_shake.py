"""Shake-shake regularization."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._backends import backend
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, option
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.masks import common_mask
from layers_lib._core.noise import checked_seed
from layers_lib._core.seeds import seed_generator, uniform
from layers_lib._core.shapes import can_be_equal, is_batch_shape, merged_shape, shape_of
from layers_lib._core.tensors import constant, exact_sum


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
        # On PyTorch, `forward` is a method of every layer.
        self._forward_rule = option("forward", forward, ("shake", "even"))
        self._backward_rule = option("backward", backward, ("shake", "even", "keep"))
        self.per_example = boolean("per_example", per_example)
        self.seed = checked_seed(seed)
        self.seed_generator = seed_generator(self.seed)

    def build(self, input_shape: Any) -> None:
        _common_shape(input_shape)

    def call(self, inputs: Sequence[Any], mask: Any = None, training: bool = False) -> Any:
        _common_shape(keras.tree.map_structure(shape_of, inputs))
        inputs, _, restore = ragged.as_dense(inputs, axes=None if training else ())
        dtype = wide_dtype(self.compute_dtype)
        branches = [ops.cast(x, dtype) for x in inputs]
        if training:
            alpha, beta = self._draw(len(branches), ops.shape(branches[0])[0], dtype)
            outputs = exact_sum([_scaled(x, alpha[i], beta[i]) for i, x in enumerate(branches)])
        else:
            outputs = exact_sum(branches) / len(branches)
        return restore(ops.cast(outputs, self.compute_dtype))

    def _draw(self, branches: int, batch: Any, dtype: str) -> tuple[Any, Any]:
        """Returns the forward and backward weights, each `[branches, batch]`."""
        # One draw serves both passes: a backward pass that drew its own would upset recomputation.
        shape = [2, branches, batch if self.per_example else 1]
        draws = uniform(shape, self.seed_generator, dtype) * (1 - 2.0**-24) + 2.0**-24
        # Exponential variables, divided by their sum, are uniform on the simplex.
        logs = ops.log(draws)
        shaken = logs / ops.sum(logs, axis=1, keepdims=True)
        even = constant(1 / branches, dtype)
        alpha = shaken[0] if self._forward_rule == "shake" else even
        beta = {"shake": shaken[1], "even": even, "keep": alpha}[self._backward_rule]
        return ops.broadcast_to(alpha, [branches, batch]), ops.broadcast_to(beta, [branches, batch])

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return common_mask(previous_mask)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return _common_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "forward": self._forward_rule,
            "backward": self._backward_rule,
            "per_example": self.per_example,
            "seed": self.seed,
        }


def _common_shape(shapes: Any) -> tuple[int | None, ...]:
    """Returns what is known of the shape that all the branches must have."""
    listed = isinstance(shapes, list | tuple) and len(shapes) > 1
    batches = listed and all(map(is_batch_shape, shapes))
    if batches and all(itertools.starmap(can_be_equal, itertools.combinations(shapes, 2))):
        return merged_shape(*shapes)
    raise ValueError(
        "`inputs` must be a list of two or more branches of one shape, each with a batch axis, as "
        f"in `ShakeShake()([a, b])`. Received: inputs of shape {shapes}"
    )


def _scaled(x: Any, alpha: Any, beta: Any) -> Any:
    # Taking the size from `x` turns a branch with another batch size into an error.
    shape = [ops.shape(x)[0]] + [1] * (x.ndim - 1)
    return backend.gradients.scaled(x, ops.reshape(alpha, shape), ops.reshape(beta, shape))
