"""Step-by-step decoding along the first spatial axis.

A convolution's state is the inputs that it still reaches, channels last in either layout.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._backends.private_keras.attachments import set_mask
from layers_lib._backends.private_keras.calls import autocast_to
from layers_lib._core.arguments import whole_number
from layers_lib._core.layout import LayerWithLayout, layout_of
from layers_lib._core.masks import mask_of, zeroed
from layers_lib._core.shapes import Shape, can_be_equal, is_shape, shape_of, with_shape
from layers_lib._core.templates import Template, check_stepwise
from layers_lib._core.tensors import as_tensor, nan_unless, passed
from layers_lib._core.windows import Window, is_sequence
from layers_lib._core.wrapping import require_built


class DecodingConvolution(LayerWithLayout):
    """Gives a convolution its call and its decoding methods, which its own docstring specifies."""

    _has_plain_kernels = True
    _built_shape: Shape | None = None

    def _windows(self, input_shape: Any) -> list[Window]:
        """Returns the window of each spatial axis."""
        raise NotImplementedError

    def _slide(self, x: Any, windows: list[Window], output_shape: Shape) -> Any:
        """Returns the outputs before the activation, for `windows`. All is channels last."""
        raise NotImplementedError

    def _outputs(self, x: Any, windows: list[Window], input_shape: Shape) -> Any:
        shape = self._layout.shape_to_last(self.compute_output_shape(input_shape))
        return self.activation(self._layout.from_last(self._slide(x, windows, shape)))

    def call(self, inputs: Any, mask: Any = None) -> Any:
        windows = self._windows(shape_of(inputs))
        x = zeroed(self._layout.to_last(ops.cast(inputs, self.compute_dtype)), mask)
        return self._outputs(x, windows, shape_of(inputs))

    def initial_state(
        self, batch_size: Any, *, step_shape: Any = None, max_length: int | None = None
    ) -> Any:
        """Returns the state before the first step: the zeros of the causal padding."""
        shape = sequence_shape(self, self._built_shape, step_shape)
        time = _causal(self._windows(shape)[0])
        activation = Template(self.activation).as_activation_in(self._layout)
        output_shape = self._layout.shape_to_last(self.compute_output_shape(shape))
        check_stepwise("activation", activation, output_shape)
        sizes = [
            checked_batch_size(batch_size),
            time.span - 1,
            *self._layout.shape_to_last(shape)[2:],
        ]
        return ops.zeros(sizes, self.compute_dtype)

    def step(self, x: Any, state: Any, *, mask: Any = None) -> tuple[Any, Any]:
        """Returns the outputs for the next steps, `x`, and the state after them."""
        x, mask = steps_and_mask(self, x, mask)
        time, *others = self._windows(shape_of(x))
        steps = zeroed(self._layout.to_last(x), mask)
        read, time, state = _advance(steps, state, _causal(time))
        with autocast_to(self.compute_dtype):
            y = self._outputs(read, [time, *others], shape_of(x))
        set_mask(y, self.compute_mask(x, mask))
        return y, state


def checked_batch_size(batch_size: Any) -> Any:
    if ops.is_tensor(batch_size):
        return batch_size
    return whole_number("batch_size", batch_size, minimum=0)


def sequence_shape(layer: Any, built_shape: Shape | None, step_shape: Any) -> Shape:
    """Returns the shape of the sequences that `layer` is to decode, and builds it if need be."""
    if step_shape is None:
        if built_shape is None or None in step_shape_of(layer, built_shape):
            raise ValueError(
                f"Layer {layer.name!r} was not built on known sizes. Give `initial_state` the "
                "shape of one step, as in `step_shape=(width, channels)`. Received: "
                f"step_shape=None, and a layer built for {built_shape}"
            )
        return shape_of_steps(layer, step_shape_of(layer, built_shape))
    if not (is_sequence(step_shape) or is_shape(step_shape)):
        raise ValueError(
            "`step_shape` must be the shape of the inputs without batch and steps, as in "
            f"`(channels,)`. Received: step_shape={step_shape!r}"
        )
    sizes = [whole_number("step_shape", n, minimum=1) for n in step_shape]
    shape, channels = shape_of_steps(layer, sizes), layout_of(layer).axis
    if built_shape is None:
        layer.build(shape)
    elif (len(shape), shape[channels]) != (len(built_shape), built_shape[channels]):
        raise ValueError(
            "`step_shape` must have the rank and channels that the layer was built for, "
            f"{step_shape_of(layer, built_shape)}. Received: step_shape={step_shape!r}"
        )
    return shape


def step_shape_of(layer: Any, shape: Shape) -> Shape:
    """Returns `shape` without the batch axis, and the axis along which `layer` decodes."""
    time = layout_of(layer).time_axis
    return (*shape[1:time], *shape[time + 1 :])


def shape_of_steps(layer: Any, step_shape: Sequence[int | None]) -> Shape:
    """Undoes `step_shape_of`, with both sizes unknown."""
    before = layout_of(layer).time_axis - 1
    return (None, *step_shape[:before], None, *step_shape[before:])


def _causal(window: Window) -> Window:
    if window.padding != "causal" and window.size > 1:
        raise ValueError(
            "Decoding needs `padding='causal'` on the first spatial axis, or a single tap there. "
            f"Received: padding={window.padding!r} and {window.size} taps"
        )
    return window


def steps_and_mask(layer: Any, x: Any, mask: Any) -> tuple[Any, Any]:
    """Returns `x` in the compute dtype, and `mask` or else the Keras mask of `x`."""
    require_built(layer)
    steps, built = as_tensor(x, layer.compute_dtype), layer._built_shape
    layout, shape = layout_of(layer), shape_of(steps)
    channels, time = built[layout.axis], layout.time_axis
    if len(shape or ()) != len(built) or shape[layout.axis] != channels or shape[time] == 0:
        raise ValueError(
            f"`x` must have {len(built)} axes, one or more steps and {channels} channels. One step "
            f"keeps its axis, as in `x[{':, ' * time}t : t + 1]`. Received: x of shape {shape}"
        )
    return steps, mask_of(x, mask)


def _advance(x: Any, state: Any, window: Window) -> tuple[Any, Window, Any]:
    """Returns what the new outputs read, the window that reads it, and the next state."""
    batch, steps, *others = shape_of(x)
    history = checked_state(state, x, [batch, window.span - 1, *others], x.dtype)
    joined = ops.concatenate([history, _in_whole_strides(x, window.stride)], axis=1)
    state = with_shape(joined[:, 1 - window.span :] if window.span > 1 else history, history.shape)
    window = dataclasses.replace(window, padding="valid")
    if steps is not None and steps < window.dilation:
        # Most of the history lies between the taps, and a dilated op would rearrange it all.
        starts = range(0, window.span, window.dilation)
        joined = ops.concatenate([joined[:, start : start + steps] for start in starts], axis=1)
        window = dataclasses.replace(window, dilation=steps)
    return joined, window, state


def checked_state(state: Any, x: Any, sizes: Sequence[int | None], dtype: Any) -> Any:
    shape = shape_of(state) if hasattr(state, "shape") else None
    if not (hasattr(state, "shape") and can_be_equal(sizes, shape)):
        raise ValueError(
            f"`state` must have shape {tuple(sizes)} for `x` of shape {shape_of(x)}. Get it from "
            "`initial_state`, with the `batch_size` and `step_shape` of `x`. "
            f"Received: {type(state).__name__} of shape {shape}"
        )
    return with_shape(as_tensor(state, dtype), [None, *sizes[1:]])


def _in_whole_strides(x: Any, stride: int) -> Any:
    """Refuses part of a stride, after which the next outputs would be out of phase."""
    message = f"`x` must hold a multiple of {stride} steps, the `strides` along them. Received:"
    steps = ops.shape(x)[1]
    if isinstance(steps, int) and steps % stride:
        raise ValueError(f"{message} {steps} steps")
    if isinstance(steps, int) or stride == 1:
        return x
    return nan_unless(passed(ops.equal(steps % stride, 0), message, lambda: [steps]), x)


class Stepper:
    """Steps a layer's `count` parts in turn, each from its own entry of `state`.

    Attributes:
        after: The new state of each part that has stepped.
    """

    def __init__(self, state: Any, count: int) -> None:
        if not isinstance(state, list | tuple) or len(state) != count:
            shapes = keras.tree.map_structure(lambda s: getattr(s, "shape", s), state)
            raise ValueError(
                f"`state` must be the tuple of {count} that `initial_state` or `step` returned. "
                f"Received: {shapes}"
            )
        self._before = state
        self.after: tuple[Any, ...] = ()

    def __call__(self, part: Any, x: Any, **keywords: Any) -> Any:
        y, state = part.step(x, self._before[len(self.after)], **keywords)
        self.after += (state,)
        return y
