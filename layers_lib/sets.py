"""Pooling over a set or a sequence."""

import math
from typing import Any

import keras
from keras import ops

from layers_lib._backends import backend
from layers_lib._core import ragged
from layers_lib._core.arguments import boolean, option
from layers_lib._core.dtypes import wide_dtype
from layers_lib._core.layout import LayerWithLayout
from layers_lib._core.masks import checked_mask
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import Shape, shape_of
from layers_lib._core.tensors import constant, largest, leading


@keras.saving.register_keras_serializable(package="layers_lib")
class GlobalPool(LayerWithLayout):
    """Takes each channel's maximum, average or sum over the real positions of an example.

    Masked positions are left out, whatever they hold. A pool of no positions is 0. Keras's global
    maximum counts padding, and its average of an example that is all padding is NaN.

    Sums are taken in at least float32. Equal maxima share the gradient, but in a running pool the
    earliest gets all of it.

    Args:
        mode: `"max"`, `"average"` or `"sum"`.
        running: Whether to give an output at every step of a sequence: the pool of that step and
            all before it.
        data_format: As in `Conv`.
        keepdims: Whether to keep the pooled axes with size 1, so that the result broadcasts
            against the inputs. A running pool has their shape already.

    Call arguments:
        inputs: `Float[batch *positions depth]`. A set, a sequence, an image or a volume. It may be
            ragged, and then so are a running pool's outputs.
        mask: `Bool[batch *positions]`. A running pool passes it on, and the others use it up.

    Returns:
        `Float[batch *kept depth]`, in the layer's compute dtype.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `mode` is not one of its options.
        ValueError: If `running` or `keepdims` is not a boolean.
        ValueError: If `inputs` has no axis of positions, or has several in a `running` pool.
        ValueError: If `mask` has another shape than documented.

    Examples:
        >>> x = np.array([[[-3.0], [-2.0], [7.0]]])
        >>> GlobalPool()(x, mask=np.array([[True, True, False]]))
        [[-2.000]]
        >>> GlobalPool("average", running=True)(x)[0, :, 0]
        [-3.000, -2.500, 0.667]

    References:
        Zaheer et al., 2017, "Deep Sets", arXiv:1703.06114.
    """

    def __init__(
        self,
        mode: str = "max",
        *,
        running: bool = False,
        keepdims: bool = False,
        data_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format=data_format, **kwargs)
        self.mode = option("mode", mode, ("max", "average", "sum"))
        self.running = boolean("running", running)
        self.keepdims = boolean("keepdims", keepdims)

    def build(self, input_shape: Shape) -> None:
        self._pooled_axes(input_shape)

    def _pooled_axes(self, shape: Shape) -> list[int]:
        if len(shape) < 3:
            raise ValueError(
                "`inputs` must have a batch axis, one or more axes of positions and an axis of "
                f"channels. Received: inputs of shape {shape}"
            )
        if self.running and len(shape) > 3:
            raise ValueError(
                "A `running` pool takes a sequence. Reshape `inputs` to one axis of positions. "
                f"Received: inputs of shape {shape}"
            )
        return list(range(1, len(shape) - 1))

    def call(self, inputs: Any, mask: Any = None) -> Any:
        axes = self._pooled_axes(shape_of(inputs))
        dense, mask, restore = ragged.as_dense(inputs, mask)
        x = self._layout.to_last(ops.cast(dense, wide_dtype(self.compute_dtype)))
        if mask is None:
            real = None
        elif is_ragged(inputs):  # Its mask is of the leading axes, channels or not.
            real = leading("mask", mask, shape_of(dense))
            real = self._layout.to_last(ops.broadcast_to(real, ops.shape(dense)))
        else:
            real = checked_mask(mask, x)[..., None]
        y = self._layout.from_last(ops.cast(self._pool(x, real, axes), self.compute_dtype))
        return restore(y) if self.running else y

    def _pool(self, x: Any, real: Any, axes: list[int]) -> Any:
        if real is None:
            real = ops.ones(ops.shape(x)[:-1], "bool")[..., None]
        else:
            x = ops.where(real, x, constant(-math.inf if self.mode == "max" else 0, x.dtype))
        counts = ops.cast(self._sum(ops.cast(real, "int32"), axes), x.dtype)
        if self.mode == "max":
            peaks = _running_max(x) if self.running else largest(x, axes, self.keepdims)
            pooled = ops.where(counts > 0, peaks, ops.zeros((), x.dtype))
            has_nan = self._sum(ops.cast(ops.isnan(x), "int32"), axes) > 0  # XLA may skip it.
            return ops.where(has_nan, constant(math.nan, x.dtype), pooled)
        total = self._sum(x, axes)
        return total / ops.maximum(counts, 1) if self.mode == "average" else total

    def _sum(self, x: Any, axes: list[int]) -> Any:
        return ops.cumsum(x, axis=1) if self.running else ops.sum(x, axes, self.keepdims)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask if self.running else None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        axes = self._pooled_axes(input_shape)
        if self.running:
            return tuple(input_shape)
        kept = [1] * len(axes) if self.keepdims else []
        return self._layout.shape_from_last((input_shape[0], *kept, input_shape[self._layout.axis]))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "mode": self.mode,
            "running": self.running,
            "keepdims": self.keepdims,
        }


def _running_max(x: Any) -> Any:
    """Gathers each maximum from its step: under XLA, a loop's gradient takes quadratic time."""

    def keep_larger(leader: tuple[Any, Any], candidate: tuple[Any, Any]) -> tuple[Any, Any]:
        (peak, peak_step), (value, step) = leader, candidate
        wins = (value > peak) | ops.isnan(value)
        return ops.where(wins, value, peak), ops.where(wins, step, peak_step)

    # The extra step is there because a scan needs at least one.
    padded = ops.pad(x, [(0, 0), (0, 1), (0, 0)])
    values = ops.stop_gradient(ops.transpose(padded, [1, 0, 2]))
    first = values[0], ops.zeros_like(values[0], "int32")
    _, steps = backend.loops.scan(
        keep_larger, first, (values, ops.arange(ops.shape(values)[0], dtype="int32"))
    )
    return ops.take_along_axis(padded, ops.transpose(steps, [1, 0, 2]), axis=1)[:, :-1]
