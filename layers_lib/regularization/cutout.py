"""Cutout regularization."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from layers_lib._core import noise, ragged
from layers_lib._core.arguments import real_number
from layers_lib._core.layout import LayerWithLayout
from layers_lib._core.masks import checked_mask
from layers_lib._core.seeds import seed_generator, whole_numbers
from layers_lib._core.shapes import shape_of, with_shape
from layers_lib._core.tensors import constant
from layers_lib._core.windows import checked_sizes


@keras.saving.register_keras_serializable(package="layers_lib")
class Cutout(LayerWithLayout):
    """Fills one random box in each example, in all its channels, in training.

    The box's centre `c` is uniform over the example's real positions. Along each axis, the box
    is the `size` positions from `c - size // 2` on, less those beyond the border. Nothing is
    rescaled. The centres are fresh for each example, at each call and on each replica. For several
    boxes, use several layers. At inference the layer does nothing.

    Args:
        size: The side of the box, in positions: one for all spatial axes, or a tuple with one for
            each.
        fill_value: What the box is filled with.
        data_format: As in `Conv`.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch *space channels]`, with 1 to 3 spatial axes. Any size may be unknown.
        mask: `Bool[batch *space]`. A masked position is never the centre, so trailing padding does
            not change the box. An example with no real position is left alone. Passed on.
        training: Whether to fill a box.

    Returns:
        `Float[batch *space channels]`, in the layer's compute dtype.

    Raises:
        ValueError: If `data_format` is unknown.
        ValueError: If `size` is not a positive whole number, or a tuple of 1 to 3 of them.
        ValueError: If `fill_value` is not a finite number, or `seed` is not a whole number.
        ValueError: If `inputs` does not have 1 to 3 spatial axes, as many as a tuple `size`.
        ValueError: If `mask` has another shape than documented.

    Examples:
        >>> real = np.array([[False, False, True, False, False]])
        >>> Cutout(3)(np.ones((1, 5, 1)), mask=real, training=True)[0, :, 0]
        [1.000, 0.000, 0.000, 0.000, 1.000]
        >>> keras.ops.sum(Cutout(1)(np.ones((2, 4, 4, 3)), training=True), axis=(1, 2))
        [[15.000, 15.000, 15.000], [15.000, 15.000, 15.000]]

    References:
        DeVries and Taylor, 2017, "Improved Regularization of Convolutional Neural Networks with
        Cutout", arXiv:1708.04552.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        *,
        fill_value: float = 0.0,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data_format=data_format, **kwargs)
        self.size = checked_sizes("size", size)
        self.fill_value = real_number("fill_value", fill_value)
        self.seed = noise.checked_seed(seed)
        self.seed_generator = seed_generator(self.seed)
        self.supports_masking = True

    def _sides(self, input_shape: Sequence[int | None]) -> Sequence[int]:
        rank = len(input_shape) - 2
        sides = [self.size] * rank if isinstance(self.size, int) else self.size
        if not 1 <= rank <= 3 or len(sides) != rank:
            raise ValueError(
                "`inputs` must have a batch axis, channels, and 1 to 3 spatial axes: as "
                f"many as a tuple `size` has entries. Received: size={self.size} and inputs of "
                f"shape {tuple(input_shape)}"
            )
        return sides

    def build(self, input_shape: Sequence[int | None]) -> None:
        self._sides(input_shape)

    def call(self, inputs: Any, mask: Any = None, training: bool = False) -> Any:
        ragged.refuse(inputs)
        sides, x = self._sides(shape_of(inputs)), ops.cast(inputs, self.compute_dtype)
        if not training:
            return x
        sizes: Any = self._layout.shape_to_last(ops.shape(x))
        batch, *space, _ = sizes
        real = None if mask is None else checked_mask(mask, x, self._layout)
        place, inside = self._draw_places(batch, functools.reduce(operator.mul, space), real)
        # From the last axis back, `place` gives up one coordinate and the box gains an axis.
        for length, side in zip(space[::-1], sides[::-1], strict=True):
            start = place % ops.maximum(length, 1) - side // 2
            place = place // ops.maximum(length, 1)
            offsets = ops.arange(length, dtype="int32") - start[:, None]
            within = (offsets >= 0) & (offsets < side)
            inside = inside[:, None] & within[(..., *[None] * (inside.ndim - 1))]
        inside = ops.expand_dims(inside, self._layout.axis)
        outputs = ops.where(inside, constant(self.fill_value, x.dtype), x)
        return with_shape(outputs, x.shape)

    def _draw_places(self, batch: Any, positions: Any, real: Any) -> tuple[Any, Any]:
        """Returns each example's centre as a row-major index, and whether it has one."""
        draws = whole_numbers([batch], self.seed_generator)
        if real is None:
            return draws % ops.maximum(positions, 1), ops.ones([batch], "bool")
        flags = ops.reshape(ops.cast(real, "int32"), [batch, positions])
        counts = ops.sum(flags, 1)
        is_earlier = ops.cumsum(flags, 1) <= (draws % ops.maximum(counts, 1))[:, None]
        return ops.sum(ops.cast(is_earlier, "int32"), 1), counts > 0

    def compute_output_shape(self, input_shape: Any) -> Any:
        self._sides(input_shape)
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "size": self.size,
            "fill_value": self.fill_value,
            "seed": self.seed,
        }
