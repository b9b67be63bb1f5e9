"""The partial convolution."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib import _arguments, _ragged, _tensors
from layers_lib._layout import LayerWithLayout, Layout
from layers_lib._wrapping import first_mask
from layers_lib.convolution import _window
from layers_lib.convolution._affine import Affine
from layers_lib.convolution._ops import convolve
from layers_lib.convolution._window import Padding, Shape, Sizes, Window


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
        >>> np.ravel(conv([ones, ones])), np.ravel(conv([ones, one_hole]))
        ([9.000, 1.000], [9.000, 1.000])
        >>> np.ravel(conv([np.nan * ones, 0 * ones]))
        [0.000, 0.000]
        >>> np.unique(np.round(PartialConv(1, 3, kernel_initializer="ones")([ones, ones])[0], 3))
        [9.000]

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
        self.filters = _arguments.whole_number("filters", filters, minimum=1)
        self.kernel_size = _window.checked_sizes("kernel_size", kernel_size)
        self.strides = _window.checked_sizes("strides", strides)
        self.padding = _window.checked_padding(padding)
        self.dilation_rate = _window.checked_sizes("dilation_rate", dilation_rate)
        _window.check_same_rank(*self._geometry())

    def _geometry(self) -> list[tuple[str, Any]]:
        names = ("kernel_size", "strides", "padding", "dilation_rate")
        return [(name, getattr(self, name)) for name in names]

    def _windows(self, shapes: Any) -> list[Window]:
        if not _is_image_and_holes(shapes, self._layout):
            raise ValueError(
                "`inputs` must be a list `[x, known]`, where `known` has the shape of `x`, with "
                f"its channels, one channel or no channel axis. Received: inputs of shape {shapes}"
            )
        return _window.windows_for(tuple(shapes[0]), *self._geometry(), layout=self._layout)

    def build(self, input_shape: Any) -> None:
        sizes = [window.size for window in self._windows(input_shape)]
        channels = input_shape[0][self._layout.axis]
        output_shape, _ = self.compute_output_shape(input_shape)
        self._add_weights((*sizes, channels, self.filters), output_shape)
        self.input_spec = [self._layout.input_spec(input_shape[0]), None]

    def call(self, inputs: Sequence[Any], mask: Any = None) -> tuple[Any, Any]:
        _ragged.refuse(inputs)
        shapes = keras.tree.map_structure(lambda tensor: tuple(tensor.shape), inputs)
        windows, layout = self._windows(shapes), self._layout
        x, known = (
            layout.to_last(tf.cast(inputs[0], self.compute_dtype)),
            tf.cast(inputs[1], tf.bool),
        )
        known = layout.to_last(known) if known.shape.rank == x.shape.rank else known[..., None]
        if (real := first_mask(mask)) is not None:
            known &= _window.checked_mask(real, x)[..., None]

        # Counts are exact in float32, and not in 16 bits.
        wide, sizes = _tensors.wide_dtype(x.dtype), [window.size for window in windows]
        at_each = tf.reduce_sum(tf.cast(known, wide), -1, keepdims=True)
        count = tf.round(convolve(at_each, tf.ones([*sizes, 1, 1], wide), windows))
        ratio = math.prod(sizes) * known.shape[-1] / tf.maximum(count, 1)

        zero = tf.zeros((), x.dtype)
        total = convolve(tf.where(known, x, zero), tf.convert_to_tensor(self.kernel), windows)
        y = self._biased(tf.cast(tf.cast(total, wide) * ratio, x.dtype))
        y, filled = self.activation(layout.from_last(y)), layout.from_last(count) > 0
        outputs = tf.where(filled, y, zero), tf.cast(filled, x.dtype)
        for output, shape in zip(outputs, self.compute_output_shape(shapes), strict=True):
            output.set_shape(shape)
        return outputs

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if (real := first_mask(previous_mask)) is None:
            return None
        windows = self._windows([tuple(tensor.shape) for tensor in inputs])
        real = _window.checked_mask(real, inputs[0], self._layout)
        return (_window.output_mask(real, windows),) * 2

    def compute_output_shape(self, input_shape: Any) -> tuple[Shape, Shape]:
        windows = self._windows(input_shape)
        y, known = (
            _window.output_shape(input_shape[0], windows, n, self._layout)
            for n in (self.filters, 1)
        )
        return y, known

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "filters": self.filters, **dict(self._geometry())}


def _is_image_and_holes(shapes: Any, layout: Layout) -> bool:
    if not _tensors.is_list_of_shapes(shapes) or len(shapes) != 2 or not len(shapes[0]):
        return False
    (*positions, channels), known = layout.shape_to_last(shapes[0]), shapes[1]
    if len(known) == len(positions) + 1 and layout.shape_to_last(known)[-1] in (1, channels):
        known = layout.shape_to_last(known)[:-1]
    return bool(tf.TensorShape(positions).is_compatible_with(known))
