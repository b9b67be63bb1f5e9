"""The pooling layer."""

from typing import Any

import keras
from keras import ops

from layers_lib._core.arguments import option
from layers_lib._core.layout import LayerWithLayout
from layers_lib._core.masks import checked_mask
from layers_lib._core.shapes import Shape, shape_of, with_shape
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
from layers_lib.convolution._sliding import window_maxima, window_means

_MODES = {"max": window_maxima, "average": window_means}


@keras.saving.register_keras_serializable(package="layers_lib")
class Pool(LayerWithLayout):
    """Takes each channel's maximum or mean over windows along one to three spatial axes.

    The windows lie where those of `Conv` do, so a causal output `i` sees nothing after input
    `i * stride`. Only real inputs count: padding and masked positions enter neither the maximum nor
    the mean. A window that holds a real NaN gives NaN.

    The gradient of a maximum goes to the first of equal values. Its second-order gradients are
    right under XLA too, where the stock op confuses values that are within 1% of each other.

    Inputs too short for one `"valid"` output are an error. Where a graph learns their length only
    at run time, it is an `InvalidArgumentError`, or an empty result under XLA.

    Args:
        pool_size: The length of a window. This and the next two are one value for all spatial axes,
            or a tuple with one for each.
        strides: The step between windows. `None` means `pool_size`.
        padding: `"valid"`, `"same"` or `"causal"`, as in `Conv`, whose default is `"same"`.
        data_format: As in `Conv`.
        mode: `"max"` or `"average"`.

    Call arguments:
        inputs: `Float[batch *space channels]`. Only the number of channels must be known.
        mask: `Bool[batch *space]`. A `"valid"` output is real if its whole window is; any other is
            real if input `i * stride` is. A window with no real input gives 0.

    Returns:
        `Float[batch *new_space channels]`, in the layer's compute dtype.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If an entry of `pool_size` or `strides` is not a positive whole number.
        ValueError: If `padding` or `mode` is unknown.
        ValueError: If the tuples among `pool_size`, `strides` and `padding` are not for one number
            of axes, from 1 to 3.
        ValueError: If `inputs` does not have 1 to 3 spatial axes, as many as the tuples given, each
            long enough for one output, and at least one channel.
        ValueError: If `mask` has another shape than documented, or meets `"same"` padding with
            `strides` above 1, whose alignment depends on the length. Use `"causal"` there.

    Examples:
        >>> steps = np.array([-3.0, -2.0, -6.0, -4.0]).reshape(1, 4, 1)
        >>> Pool(2)(steps)[0, :, 0]
        [-2.000, -4.000]
        >>> Pool(2, 1, "causal")(steps)[0, :, 0]
        [-3.000, -2.000, -2.000, -4.000]
        >>> mask = np.array([[True, True, True, False]])
        >>> Pool(3, 1, "same", mode="average")(steps, mask=mask)[0, :3, 0]
        [-2.500, -3.667, -4.000]

    References:
        Boureau, Ponce and LeCun, 2010, "A Theoretical Analysis of Feature Pooling in Visual
        Recognition", ICML.
    """

    def __init__(
        self,
        pool_size: Sizes,
        strides: Sizes | None = None,
        padding: Padding = "valid",
        *,
        mode: str = "max",
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format=data_format, **kwargs)
        self.pool_size = checked_sizes("pool_size", pool_size)
        self.strides = checked_sizes("strides", pool_size if strides is None else strides)
        self.padding = checked_padding(padding)
        self.mode = option("mode", mode, tuple(_MODES))
        check_same_rank(*self._geometry())

    def _geometry(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in ("pool_size", "strides", "padding")]

    def _windows(self, input_shape: Any) -> list[Window]:
        return windows_for(tuple(input_shape), *self._geometry(), layout=self._layout)

    def build(self, input_shape: Shape) -> None:
        self._windows(input_shape)  # Refuses a bad shape.

    def call(self, inputs: Any, mask: Any = None) -> Any:
        windows = self._windows(shape_of(inputs))
        x = self._layout.to_last(ops.cast(inputs, self.compute_dtype))
        real = None if mask is None else ops.expand_dims(checked_mask(mask, x), -1)
        y = self._layout.from_last(_MODES[self.mode](x, real, windows))
        y = with_shape(y, self.compute_output_shape(shape_of(inputs)))
        return y

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if previous_mask is None:
            return None
        mask = checked_mask(previous_mask, inputs, self._layout)
        return mask_after(mask, self._windows(shape_of(inputs)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        windows = self._windows(input_shape)
        channels: Any = input_shape[self._layout.axis]
        return shape_after(input_shape, windows, channels, self._layout)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **dict(self._geometry()), "mode": self.mode}
