"""The partial convolution."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.affine import Affine
from layers_lib._core.arguments import whole_number
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.layout import LayerWithLayout, Layout
from layers_lib._core.masks import checked_mask, first_mask
from layers_lib._core.shapes import Shape, can_be_equal, is_list_of_shapes, shape_of, with_shape
from layers_lib._core.tensors import as_tensor
from layers_lib._core.windows import (
    Padding,
    Sizes,
    Window,
    check_same_rank,
    checked_padding,
    checked_sizes,
    mask_after,
    shape_after,
    windows_for,
)
from layers_lib.convolution._sliding import convolve


@keras.saving.register_keras_serializable(package="layers_lib")
class PartialConv(Affine, LayerWithLayout):
    """Convolves the known part of an image, and scales each window up to make good its holes.

    `y = activation(convolve(x * known) * size / count + bias)`

    Here `size` is the number of values in a window, and `count` is how many of them are known.
    Padding is never known, so borders are renormalized too. Holes are left out, whatever they hold.
    A window with no known value gives 0 and stays a hole, and every other becomes known.

    The weights are `kernel`, then `bias`, interchangeable with those of `Conv`.

    Args:
        filters: The number of output channels.
        kernel_size: As in `Conv`.
        strides: As in `Conv`.
        padding: As in `Conv`.
        data_format: As in `Conv`. It holds for `x` and `known` alike.
        use_bias: Whether to add `bias`.
        dilation_rate: As in `Conv`.
        activation: A Keras activation, by name or as a callable.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.

    Call arguments:
        inputs: `[Float[batch *space channels], Num[batch *space #channels]]`. `x`, then `known`,
            which is 0 or false at the holes and anything else elsewhere. It may leave out the
            channel axis.
        mask: `Bool[batch *space]`. The Keras mask of `x`. Masked positions are holes too, and the
            mask is passed on as in `Conv`.

    Returns:
        `[Float[batch *new_space {filters}], Float[batch *new_space 1]]`. `y`, then the new `known`,
        in ones and zeros. Both are in the layer's compute dtype.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `Conv` would refuse one of the arguments.
        ValueError: If `inputs` is not a list of two tensors of those shapes, with 1 to 3 spatial
            axes.
        ValueError: If `mask` has another shape than documented, or `Conv` refuses it.

    Examples:
        >>> conv = PartialConv(1, 3, padding="valid", kernel_initializer="ones")
        >>> ones, one_hole = np.ones((1, 3, 3, 1)), np.arange(9).reshape(1, 3, 3, 1) != 4
        >>> both = lambda x, known: [y[0, 0, 0, 0] for y in conv([x, known])]
        >>> both(ones, ones), both(ones, one_hole)
        ([9.000, 1.000], [9.000, 1.000])
        >>> both(np.nan * ones, 0 * ones)
        [0.000, 0.000]
        >>> PartialConv(1, 3, kernel_initializer="ones")([ones, ones])[0][0, 0, :, 0]
        [9.000, 9.000, 9.000]

    References:
        Liu et al., 2018, "Image Inpainting for Irregular Holes Using Partial Convolutions",
        arXiv:1804.07723, and "Partial Convolution based Padding", arXiv:1811.11718.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Padding = "same",
        *,
        data_format: str | None = None,
        use_bias: bool = True,
        dilation_rate: Sizes = 1,
        activation: Any = None,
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
            data_format=data_format,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            **kwargs,
        )
        self.filters = whole_number("filters", filters, minimum=1)
        self.kernel_size = checked_sizes("kernel_size", kernel_size)
        self.strides = checked_sizes("strides", strides)
        self.padding = checked_padding(padding)
        self.dilation_rate = checked_sizes("dilation_rate", dilation_rate)
        check_same_rank(*self._geometry())

    def _geometry(self) -> list[tuple[str, Any]]:
        names = ("kernel_size", "strides", "padding", "dilation_rate")
        return [(name, getattr(self, name)) for name in names]

    def _windows(self, shapes: Any) -> list[Window]:
        if not _is_image_and_holes(shapes, self._layout):
            raise ValueError(
                "`inputs` must be a list `[x, known]`, where `known` has the shape of `x`, with "
                f"its channels, one channel or no channel axis. Received: inputs of shape {shapes}"
            )
        return windows_for(tuple(shapes[0]), *self._geometry(), layout=self._layout)

    def build(self, input_shape: Any) -> None:
        sizes = [window.size for window in self._windows(input_shape)]
        channels = input_shape[0][self._layout.axis]
        output_shape, _ = self.compute_output_shape(input_shape)
        self._add_weights((*sizes, channels, self.filters), output_shape)
        self.input_spec = [self._layout.input_spec(input_shape[0]), None]

    def call(self, inputs: Sequence[Any], mask: Any = None) -> tuple[Any, Any]:
        ragged.refuse(inputs)
        shapes = keras.tree.map_structure(shape_of, inputs)
        windows, layout = self._windows(shapes), self._layout
        x, known = (
            layout.to_last(ops.cast(inputs[0], self.compute_dtype)),
            ops.cast(inputs[1], "bool"),
        )
        known = layout.to_last(known) if known.ndim == x.ndim else known[..., None]
        if (real := first_mask(mask)) is not None:
            known = known & checked_mask(real, x)[..., None]

        # Counts are exact in float32, and not in 16 bits.
        wide, sizes = wide_dtype(x.dtype), [window.size for window in windows]
        at_each = ops.sum(ops.cast(known, wide), -1, keepdims=True)
        count = ops.round(convolve(at_each, ops.ones([*sizes, 1, 1], wide), windows))
        ratio = math.prod(sizes) * known.shape[-1] / ops.maximum(count, 1)

        zero = ops.zeros((), x.dtype)
        total = convolve(ops.where(known, x, zero), as_tensor(self.kernel), windows)
        y = self._biased(ops.cast(ops.cast(total, wide) * ratio, x.dtype))
        y, filled = self.activation(layout.from_last(y)), layout.from_last(count) > 0
        outputs = ops.where(filled, y, zero), ops.cast(filled, x.dtype)
        y, filled = map(with_shape, outputs, self.compute_output_shape(shapes))
        return y, filled

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if (real := first_mask(previous_mask)) is None:
            return None
        windows = self._windows([shape_of(tensor) for tensor in inputs])
        real = checked_mask(real, inputs[0], self._layout)
        return (mask_after(real, windows),) * 2

    def compute_output_shape(self, input_shape: Any) -> tuple[Shape, Shape]:
        windows = self._windows(input_shape)
        y, known = (
            shape_after(input_shape[0], windows, n, self._layout) for n in (self.filters, 1)
        )
        return y, known

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filters": self.filters, **dict(self._geometry())}


def _is_image_and_holes(shapes: Any, layout: Layout) -> bool:
    if not is_list_of_shapes(shapes) or len(shapes) != 2 or not len(shapes[0]):
        return False
    (*positions, channels), known = layout.shape_to_last(shapes[0]), shapes[1]
    if len(known) == len(positions) + 1 and layout.shape_to_last(known)[-1] in (1, channels):
        known = layout.shape_to_last(known)[:-1]
    return can_be_equal(positions, known)
