"""PixelCNN's masked convolution."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._core.affine import Affine
from layers_lib._core.arguments import option, whole_number
from layers_lib._core.decoding import DecodingConvolution
from layers_lib._core.shapes import Shape, with_shape
from layers_lib._core.tensors import as_tensor
from layers_lib._core.windows import Sizes, Window, checked_sizes, shape_after, windows_for
from layers_lib.convolution._sliding import convolve
from layers_lib.convolution.constraints import ZeroMean


@keras.saving.register_keras_serializable(package="layers_lib")
class MaskedConv(Affine, DecodingConvolution):
    """Convolves so that each output sees only what comes before it in raster order.

    It is a `Conv` with `"same"` padding whose kernel counts as zero at every tap after the centre,
    with the last spatial axis running fastest. The channels and the filters are each split into
    `colors` consecutive groups. At the centre tap, a filter sees the earlier colours, and with
    `mask_type="B"` its own as well. A network that begins with type A and goes on with type B never
    sees the value that it predicts.

    Concatenating or normalizing channels mixes the colours up. The weights are `kernel`, at its
    full size, then `bias`. Hidden entries get no gradient, and the rows below the centre cost
    nothing.

    Args:
        filters: The number of output channels.
        kernel_size: The odd number of taps: one for all spatial axes, or a tuple with one for each.
        mask_type: `"A"` or `"B"`.
        colors: The number of values at one position that are predicted in turn.
        data_format: As in `Conv`.
        use_bias: Whether to add `bias`.
        activation: A Keras activation, by name or as a callable.
        kernel_initializer: As in Keras.
        bias_initializer: As in Keras.
        kernel_regularizer: As in Keras.
        bias_regularizer: As in Keras.
        kernel_constraint: As in Keras.
        bias_constraint: As in Keras.

    Call arguments:
        inputs: `Float[batch *space channels]`. Only the number of channels must be known.
        mask: `Bool[batch *space]`. Masked inputs count as zeros, and the mask is passed on.

    Returns:
        `Float[batch *space {filters}]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding row by row, as in `Conv`.
        step: `step(x, state, *, mask=None)` returns `(y, state)` for the next rows. To sample a
            row, step from one state again as each of its values is filled in.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `filters` or `colors` is not a positive whole number.
        ValueError: If an entry of `kernel_size` is not odd.
        ValueError: If `mask_type` or `activation` is unknown, or `use_bias` is not a boolean.
        ValueError: If `colors` does not divide both `filters` and the number of channels.
        ValueError: If `inputs` does not have 1 to 3 spatial axes, as many as a tuple `kernel_size`.
        ValueError: If `mask` has another shape than documented.

    Examples:
        >>> pixel = np.array([[[[1.0, 10.0, 100.0]]]])
        >>> MaskedConv(3, 1, mask_type="A", colors=3, kernel_initializer="ones")(pixel)[0, 0, 0]
        [0.000, 1.000, 11.000]
        >>> MaskedConv(3, 1, mask_type="B", colors=3, kernel_initializer="ones")(pixel)[0, 0, 0]
        [1.000, 11.000, 111.000]
        >>> image = np.ones((1, 2, 3, 1))
        >>> MaskedConv(1, 3, mask_type="A", kernel_initializer="ones")(image)[..., 0]
        [[[0.000, 1.000, 1.000], [2.000, 4.000, 3.000]]]

    References:
        van den Oord, Kalchbrenner and Kavukcuoglu, 2016, "Pixel Recurrent Neural Networks",
        arXiv:1601.06759.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        *,
        mask_type: str = "B",
        colors: int = 1,
        data_format: str | None = None,
        use_bias: bool = True,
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
        self.mask_type = option("mask_type", mask_type, ("a", "b")).upper()
        self.colors = whole_number("colors", colors, minimum=1)
        self.supports_masking = True
        if not np.all(np.remainder(self.kernel_size, 2)):
            raise ValueError(
                f"`kernel_size` must be odd, to have a centre. Received: kernel_size={kernel_size}"
            )
        if self.filters % self.colors:
            raise ValueError(
                f"`colors` must divide `filters`. Received: colors={colors}, filters={filters}"
            )

    def _centered_windows(self, input_shape: Any) -> list[Window]:
        geometry = ("kernel_size", self.kernel_size), ("strides", 1), ("padding", "same")
        return windows_for(tuple(input_shape), *geometry, layout=self._layout)

    def _windows(self, input_shape: Any) -> list[Window]:
        """Leaves out the rows below the centre, which are all hidden."""
        rows, *others = self._centered_windows(input_shape)
        return [Window(rows.size // 2 + 1, padding="causal"), *others]

    def build(self, input_shape: Shape) -> None:
        sizes = [window.size for window in self._centered_windows(input_shape)]
        channels: Any = input_shape[self._layout.axis]
        if channels % self.colors:
            raise ValueError(
                f"`colors` must divide the channels of `inputs`. Received: colors={self.colors}, "
                f"inputs of shape {input_shape}"
            )
        self._add_weights((*sizes, channels, self.filters), self.compute_output_shape(input_shape))
        self._used_entries = self._visible(sizes, channels)
        if isinstance(zero_mean := self.kernel.constraint, ZeroMean):
            self.kernel.constraint = lambda kernel: zero_mean._centered(kernel, self._used_entries)
        self.input_spec = self._layout.input_spec(input_shape)
        self._built_shape = tuple(input_shape)

    def _visible(self, sizes: Sequence[int], channels: int) -> Any:
        taps = np.arange(np.prod(sizes)).reshape(*sizes, 1, 1)
        read, own = (np.arange(n) // (n // self.colors) for n in (channels, self.filters))
        at_centre = read[:, None] < own + (self.mask_type == "B")
        return np.where(taps == taps.size // 2, at_centre, taps < taps.size // 2)

    def _slide(self, x: Any, windows: list[Window], output_shape: Shape) -> Any:
        kernel = ops.where(self._used_entries, as_tensor(self.kernel), 0)
        y = convolve(x, kernel[: windows[0].size], windows)
        y = with_shape(y, output_shape)
        return self._biased(y)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        windows = self._windows(input_shape)
        return shape_after(input_shape, windows, self.filters, self._layout)

    def get_config(self) -> dict[str, Any]:
        names = ("filters", "kernel_size", "mask_type", "colors")
        return super().get_config() | {name: getattr(self, name) for name in names}
