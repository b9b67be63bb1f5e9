"""The convolution layer."""

from typing import Any

import keras
from keras import ops

from layers_lib._core.arguments import boolean, whole_number
from layers_lib._core.decoding import DecodingConvolution
from layers_lib._core.masks import checked_mask
from layers_lib._core.options import (
    resolved_option,
    serialized_options,
    weight_keywords,
    weight_options,
)
from layers_lib._core.shapes import Shape, shape_of, with_shape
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
from layers_lib.convolution._sliding import convolve, with_bias


@keras.saving.register_keras_serializable(package="layers_lib")
class Conv(DecodingConvolution):
    """Convolves along one to three spatial axes, as the rank of the inputs decides.

    Along each axis, `y[i] = activation(sum(x[i * stride + j * dilation - before] @ kernel[j]) +
    bias)`, where `j` runs over the taps and `x` is zero beyond its ends. With
    `span = (kernel_size - 1) * dilation + 1`, `padding` sets `before` and the number of outputs:

    - `"valid"`: 0, and `ceil((length - span + 1) / stride)` outputs.
    - `"same"`: half of the zeros needed, rounded down, and `ceil(length / stride)` outputs.
    - `"causal"`: `span - 1`, and `ceil(length / stride)` outputs. Output `i` sees nothing after
      input `i * stride`.

    Inputs too short for one `"valid"` output are an error. Where a graph learns their length only
    at run time, it is an `InvalidArgumentError`, or an empty result under XLA.

    The weights are `kernel`, or `depthwise_kernel` and `pointwise_kernel`, then `bias`. They are
    interchangeable with those of Keras's convolutions.

    Args:
        filters: The number of output channels.
        kernel_size: The number of taps. This and the next three are one value for all spatial axes,
            or a tuple with one for each.
        strides: The step between windows.
        padding: `"valid"`, `"same"` or `"causal"`, as in `("causal", "same")`. Keras's default is
            `"valid"`.
        data_format: `"channels_last"`, or `"channels_first"` for inputs and outputs with their
            channels on axis 1. `None` means Keras's `image_data_format()` when the layer is made,
            and a stored layer keeps its own. The weights and the mask have the same shapes in both.
            As in Keras, `activation` sees the outputs in this layout.
        dilation_rate: The step between taps. It may be combined with `strides`.
        separable: Whether to convolve each channel alone, then mix channels position by position.
        groups: Splits the channels and the filters into this many consecutive groups that do not
            mix. With `separable`, it applies to the pointwise kernel.
        activation: A Keras activation, by name or as a callable.
        use_bias: Whether to add `bias`.
        kernel_initializer: Gives each kernel its first values, as in Keras.
        bias_initializer: Gives the bias its first values, as in Keras.
        depthwise_initializer: Replaces `kernel_initializer` for the depthwise kernel.
        pointwise_initializer: Replaces `kernel_initializer` for the pointwise kernel.
        kernel_regularizer: A penalty on each kernel, as in Keras.
        bias_regularizer: A penalty on the bias, as in Keras.
        depthwise_regularizer: Replaces `kernel_regularizer` for the depthwise kernel.
        pointwise_regularizer: Replaces `kernel_regularizer` for the pointwise kernel.
        kernel_constraint: Applied to each kernel after an update, as in Keras.
        bias_constraint: Applied to the bias after an update, as in Keras.
        depthwise_constraint: Replaces `kernel_constraint` for the depthwise kernel.
        pointwise_constraint: Replaces `kernel_constraint` for the pointwise kernel.

    Call arguments:
        inputs: `Float[batch *space channels]`. Only the number of channels must be known.
        mask: `Bool[batch *space]`. Masked inputs count as zeros, so trailing padding never changes
            a real output. A `"valid"` output is real if all that its taps read is; any other is
            real if input `i * stride` is.

    Returns:
        `Float[batch *new_space {filters}]`, in the layer's compute dtype.

    Methods:
        initial_state: `initial_state(batch_size, *, step_shape=None, max_length=None)` starts
            decoding along axis 1. The state is a tensor of the last `span - 1` inputs, zeros at
            first, so neither its shape nor the cost of a step changes. `batch_size` may be a
            tensor. `step_shape` is the inputs' shape without its first two axes, by default the one
            that the layer was built on. Giving it builds an unbuilt layer. With channels first,
            decoding is along axis 2 instead: `step_shape` then leaves out axes 0 and 2, and the
            state is still channels last. Only a layer with a cache, such as `Attention`, has a use
            for `max_length`.
        step: `step(x, state, *, mask=None)` returns `(y, state)`. `x` holds the next one or more
            steps, and `y` is what the full pass gives for them. With a stride on axis 1, `x` holds
            a multiple of it; where a graph learns otherwise only at run time, that is an
            `InvalidArgumentError`, or NaN under XLA. `mask` is by default the Keras mask of `x`.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `filters`, `groups` or an entry of `kernel_size`, `strides` or
            `dilation_rate` is not a positive whole number.
        ValueError: If `padding` or `activation` is unknown.
        ValueError: If `separable` or `use_bias` is not a boolean.
        ValueError: If the tuples among `kernel_size`, `strides`, `padding` and `dilation_rate` are
            not for one number of axes, from 1 to 3.
        ValueError: If `groups` does not divide both `filters` and the number of channels.
        ValueError: If a depthwise or pointwise keyword is given without `separable`.
        ValueError: If `inputs` does not have 1 to 3 spatial axes, as many as the tuples given, each
            long enough for one output, and at least one channel.
        InvalidArgumentError: If an axis of `inputs` whose size was unknown turns out too short.
        ValueError: If `mask` has another shape than documented, or meets `"same"` padding with
            `strides` above 1, whose alignment depends on the length. Use `"causal"` there.
        ValueError: In decoding, if `padding` on axis 1 is not `"causal"` and there is more than one
            tap along it.
        ValueError: In decoding, if `batch_size` or `step_shape` is not made of sizes that fit the
            layer, or the shape of a step is unknown.
        ValueError: In decoding, if `x` or `state` has another shape than documented.
        ValueError: In decoding, if `activation` looks at other steps.

    Examples:
        >>> steps = np.arange(1.0, 7.0).reshape(1, 6, 1)
        >>> Conv(1, 2, padding="causal", dilation_rate=2, kernel_initializer="ones")(steps)[0, :, 0]
        [1.000, 2.000, 4.000, 6.000, 8.000, 10.000]
        >>> Conv(1, 2, strides=2, padding="causal", kernel_initializer="ones")(steps)[0, :, 0]
        [1.000, 5.000, 9.000]
        >>> Conv(1, np.array([2, 2]), kernel_initializer="ones")(np.ones((1, 2, 2, 1)))[0, :, :, 0]
        [[4.000, 2.000], [2.000, 1.000]]
        >>> conv = Conv(1, 2, strides=2, padding="causal", kernel_initializer="ones")
        >>> first, state = conv.step(steps[:, :2], conv.initial_state(1, step_shape=[1]))
        >>> conv.step(steps[:, 2:], state)[0][0, :, 0]
        [5.000, 9.000]

    References:
        van den Oord et al., 2016, "WaveNet: A Generative Model for Raw Audio", arXiv:1609.03499.
        Chollet, 2017, "Xception: Deep Learning with Depthwise Separable Convolutions",
        arXiv:1610.02357.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Padding = "same",
        *,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        separable: bool = False,
        groups: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        depthwise_initializer: Any = None,
        pointwise_initializer: Any = None,
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        depthwise_regularizer: Any = None,
        pointwise_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        depthwise_constraint: Any = None,
        pointwise_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format=data_format, **kwargs)
        self.filters = whole_number("filters", filters, minimum=1)
        self.kernel_size = checked_sizes("kernel_size", kernel_size)
        self.strides = checked_sizes("strides", strides)
        self.padding = checked_padding(padding)
        self.dilation_rate = checked_sizes("dilation_rate", dilation_rate)
        self.separable = boolean("separable", separable)
        self.groups = whole_number("groups", groups, minimum=1)
        self.activation = resolved_option("activation", activation)
        self.use_bias = boolean("use_bias", use_bias)
        self._weight_options = weight_options(
            self.separable,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            depthwise_initializer=depthwise_initializer,
            pointwise_initializer=pointwise_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            depthwise_regularizer=depthwise_regularizer,
            pointwise_regularizer=pointwise_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            depthwise_constraint=depthwise_constraint,
            pointwise_constraint=pointwise_constraint,
        )
        check_same_rank(*self._geometry())
        if self.filters % self.groups:
            raise ValueError(
                f"`groups` must divide `filters`. Received: groups={groups}, filters={filters}"
            )

    def _geometry(self) -> list[tuple[str, Any]]:
        names = ("kernel_size", "strides", "padding", "dilation_rate")
        return [(name, getattr(self, name)) for name in names]

    def _windows(self, input_shape: Any) -> list[Window]:
        return windows_for(tuple(input_shape), *self._geometry(), layout=self._layout)

    def build(self, input_shape: Shape) -> None:
        sizes = [window.size for window in self._windows(input_shape)]
        channels: Any = input_shape[self._layout.axis]
        if channels % self.groups:
            raise ValueError(
                f"`groups` must divide the channels of `inputs`. Received: groups={self.groups}, "
                f"inputs of shape {input_shape}"
            )
        mixing = (channels // self.groups, self.filters)
        if self.separable:
            self.depthwise_kernel = self._add("depthwise_kernel", *sizes, channels, 1)
            self.pointwise_kernel = self._add("pointwise_kernel", *[1] * len(sizes), *mixing)
        else:
            self.kernel = self._add("kernel", *sizes, *mixing)
        self.bias = self._add("bias", self.filters) if self.use_bias else None
        if isinstance(self.activation, keras.layers.Layer) and not self.activation.built:
            self.activation(keras.KerasTensor(self.compute_output_shape(input_shape)))
        self.input_spec = self._layout.input_spec(input_shape)
        self._built_shape = tuple(input_shape)

    def _add(self, name: str, *shape: int) -> Any:
        options = weight_keywords(name, self._weight_options)
        return self.add_weight(name=name, shape=shape, **options)

    def _slide(self, x: Any, windows: list[Window], output_shape: Shape) -> Any:
        if self.separable:
            *sizes, channels, _ = self.depthwise_kernel.shape
            x = convolve(x, ops.reshape(self.depthwise_kernel, [*sizes, 1, channels]), windows)
            x = convolve(x, as_tensor(self.pointwise_kernel), [Window(1)] * len(sizes))
        else:
            x = convolve(x, as_tensor(self.kernel), windows)
        x = with_shape(x, output_shape)
        return x if self.bias is None else with_bias(x, as_tensor(self.bias))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if previous_mask is None:
            return None
        mask = checked_mask(previous_mask, inputs, self._layout)
        return mask_after(mask, self._windows(shape_of(inputs)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        windows = self._windows(input_shape)
        return shape_after(input_shape, windows, self.filters, self._layout)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "filters": self.filters,
            **dict(self._geometry()),
            "separable": self.separable,
            "groups": self.groups,
            "use_bias": self.use_bias,
            **serialized_options({"activation": self.activation, **self._weight_options}),
        }
