"""PixelCNN++'s gated residual block."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._core.decoding import Stepper, sequence_shape
from layers_lib._core.layout import LayerWithLayout, Layout
from layers_lib._core.masks import first_mask, mask_of
from layers_lib._core.shapes import Shape, can_be_equal, is_list_of_shapes, shape_of
from layers_lib._core.tensors import as_tensor, exact_sum
from layers_lib._core.windows import Padding, Sizes, check_same_rank, checked_sizes
from layers_lib._core.wrapping import require_built
from layers_lib.blocks._parts import Block, size_keeping_padding


@keras.saving.register_keras_serializable(package="layers_lib")
class GatedResidualBlock(Block, LayerWithLayout):
    """PixelCNN++'s residual block, on convolutions that look only up, or only up and left.

    With `both(v) = elu(concatenate([v, -v]))`:

    - `h = first(both(x)) + dense(both(auxiliary))`
    - `value, gate = split(second(dropout(both(h))) + dense(condition))`
    - `y = x + value * sigmoid(gate)`

    The defaults make the paper's block for the rows above; `GatedResidualBlock(2, "causal")` makes
    the one for the pixels above and to the left. Both see their own position, so `shift` the
    network's inputs first. The weights are those of `first`, the auxiliary's `Dense`, `second`, and
    the condition's `Dense`, which has no bias.

    Args:
        kernel_size: That of both convolutions, as in `Conv`.
        padding: `"same"` or `"causal"`, or one for each axis, as in `Conv`.
        data_format: As in `Conv`. It holds for `x` and `auxiliary` alike.
        rate: The probability of dropping in training, as in `Dropout`.
        seed: Makes the sequence of draws repeatable.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        kernel_regularizer: A penalty on each kernel, as in Keras.

    Call arguments:
        inputs: `[Float[batch height width channels], Float[batch height width a], Float[batch b]]`.
            `x`, then `auxiliary`, such as the other stream or a skip connection, then `condition`,
            such as a class. Either may be left out, and `x` alone needs no list. Any number of
            spatial axes that suits `kernel_size` and `padding` will do.
        mask: `Bool[batch height width]`. The mask of `x`. The convolutions see masked positions as
            zeros, and it is passed on.
        training: Whether to drop.

    Returns:
        `Float[batch height width channels]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding row by row, as in `Conv`. `step_shape` is that of `x`, and builds an unbuilt
            block for `x` alone.
        step: `step(x, state, *, mask=None)` returns `(y, state)`, with no dropout. Its `x` is the
            next rows of `inputs`.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `Conv` would refuse `kernel_size` or `padding`, or the padding is `"valid"`.
        ValueError: If `rate` is not at least 0 and below 1, or `seed` is not a whole number.
        ValueError: If `inputs` does not have those shapes, or has other parts than at the first
            call.
        ValueError: In decoding, if `padding` on axis 1 is not `"causal"`.

    Examples:
        >>> x = np.zeros((1, 2, 2, 1))
        >>> x[0, 1, 0] = 1.0
        >>> GatedResidualBlock(2, "causal", kernel_initializer="ones")(x)[0, :, :, 0]
        [[0.0000, 0.0000], [1.0309, 0.0637]]

    References:
        Salimans, Karpathy, Chen and Kingma, 2017, "PixelCNN++", arXiv:1701.05517.
    """

    def __init__(
        self,
        kernel_size: Sizes = (2, 3),
        padding: Padding = ("causal", "same"),
        *,
        data_format: str | None = None,
        rate: float = 0.0,
        seed: int | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            rate, seed, kernel_initializer, kernel_regularizer, data_format=data_format, **kwargs
        )
        self.kernel_size = checked_sizes("kernel_size", kernel_size)
        self.padding = size_keeping_padding(padding)
        check_same_rank(("kernel_size", self.kernel_size), ("padding", self.padding))

    def build(self, input_shape: Any) -> None:
        shapes = _by_role(input_shape, self._layout)
        shape, geometry = shapes["x"], (self.kernel_size, 1, self.padding)
        depth: Any = shape[-1]
        self.first = self._conv("first", _doubled(shape), depth, *geometry)
        if "auxiliary" in shapes:
            self.auxiliary = self._dense("auxiliary", _doubled(shapes["auxiliary"]), depth)
        self.dropout.build(_doubled(shape))
        self.second = self._conv("second", _doubled(shape), 2 * depth, *geometry)
        if "condition" in shapes:
            self.condition = self._dense(
                "condition", shapes["condition"], 2 * depth, use_bias=False
            )
        self._depths = tuple((role, shape[-1]) for role, shape in shapes.items())
        self._built_shape = self._layout.shape_from_last(shape)

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        mask = self.compute_mask(inputs, mask)
        return self._run(inputs, lambda conv, x: conv(x, mask=mask), training)

    def _fitting(self, input_shape: Any) -> dict[str, Shape]:
        shapes = _by_role(input_shape, self._layout)
        if self.built and tuple((role, s[-1]) for role, s in shapes.items()) != self._depths:
            raise ValueError(
                "`inputs` must have the parts and depths that the block was built for, "
                f"{dict(self._depths)}. Received: inputs of shape {input_shape}"
            )
        if self._built_shape and len(shapes["x"]) != len(self._built_shape):
            raise ValueError(
                f"`inputs` must have the {len(self._built_shape)} axes that the block was built "
                f"for. Received: inputs of shape {input_shape}"
            )
        return shapes

    def _run(self, inputs: Any, convolve: Callable[[Any, Any], Any], training: bool) -> Any:
        tensors = [as_tensor(x, self.compute_dtype) for x in keras.tree.flatten(inputs)]
        shapes = self._fitting([shape_of(tensor) for tensor in tensors])
        parts = dict(zip(shapes, map(self._layout.to_last, tensors), strict=True))
        x = parts["x"]
        h = convolve(self.first, _both_signs(x))
        if "auxiliary" in parts:
            h = exact_sum([h, self.auxiliary(_both_signs(parts["auxiliary"]))])
        h = convolve(self.second, self.dropout(_both_signs(h), training=training))
        if "condition" in parts:
            h = h + self.condition(parts["condition"])[(slice(None), *[None] * (x.ndim - 2))]
        value, gate = ops.split(h, 2, -1)
        return self._layout.from_last(exact_sum([x, value * ops.sigmoid(gate)]))

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> tuple[Any, ...]:
        """Returns the state before the first step."""
        shape = sequence_shape(self, self._built_shape, step_shape)
        shape = _doubled(self._layout.shape_to_last(shape))
        convolutions = (self.first, self.second)
        return tuple(conv.initial_state(batch_size, step_shape=shape[2:]) for conv in convolutions)

    def step(self, x: Any, state: Any, *, mask: Any = None) -> tuple[Any, tuple[Any, ...]]:
        """Returns the outputs for the next rows, `x`, and the state after them."""
        require_built(self)
        mask = mask_of(keras.tree.flatten(x)[0], mask)
        stepper = Stepper(state, 2)
        y = self._run(x, functools.partial(stepper, mask=mask), training=False)
        set_mask(y, mask)
        return y, stepper.after

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return first_mask(previous_mask)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        return self._layout.shape_from_last(self._fitting(input_shape)["x"])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"kernel_size": self.kernel_size, "padding": self.padding}


def _both_signs(x: Any) -> Any:
    return ops.elu(ops.concatenate([x, -x], -1))


def _doubled(shape: Any) -> Shape:
    return (*shape[:-1], 2 * shape[-1])


def _by_role(input_shape: Any, layout: Layout) -> dict[str, Shape]:
    """Returns the shape of each part of the inputs, channels last."""
    shapes = input_shape if is_list_of_shapes(input_shape) else [input_shape]
    shapes = [layout.shape_to_last(shape) for shape in shapes]
    x, *others = shapes or [()]
    roles = ["x", *("condition" if len(shape) == 2 else "auxiliary" for shape in others)]
    fits = all(can_be_equal(x[: 1 if len(shape) == 2 else -1], shape[:-1]) for shape in others)
    in_order = roles == [role for role in ("x", "auxiliary", "condition") if role in roles]
    if len(x) < 3 or not fits or not in_order or not all(shape[-1] for shape in shapes):
        raise ValueError(
            "`inputs` must be `x` or `[x, auxiliary, condition]`, less either of the last two. The "
            "first two have the same positions, `condition` is `[batch, depth]`, and every depth "
            f"is known. Received: inputs of shape {input_shape}"
        )
    return dict(zip(roles, (x, *others), strict=True))
