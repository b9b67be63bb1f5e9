"""The spec of cutout."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Layer, Probe, Shape, choice, spec
from layers_specs._layout import DATA_FORMATS
from layers_specs.regularization.dropout import Noise

_SIZES = choice(2, 3, 1, 4.0, 9)


@spec(
    cases={
        "rank": choice(2, 1, 3),
        "space": lambda rank: st.tuples(*[choice(3, 5, 4, 1)] * rank),
        "size": lambda rank: _SIZES | st.tuples(*[_SIZES] * rank),
        "fill_value": choice(0.0, 0.5, -3),
        "seed": choice(None, 7, 0.0),
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "`size` is not": [{"size": 0}, {"size": 0.25}, {"size": ()}, {"size": (1, 1, 1, 1)}],
        "`fill_value` is not": [{"fill_value": "mean"}, {"seed": 0.5}],
        "`inputs` does not have": [
            lambda Cutout: Cutout(2)(np.ones((2, 3))),
            lambda Cutout: Cutout(2)(np.ones((1, 1, 1, 1, 1, 1))),
            lambda Cutout: Cutout((2, 2))(np.ones((4, 4, 3))),
        ],
        "`mask` has another shape": lambda Cutout: Cutout(2)(
            np.ones((2, 4, 1)), mask=np.ones((1, 4), bool), training=True
        ),
    },
)
class Cutout(Layer):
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

    size: int | Sequence[int]
    _: KW_ONLY
    fill_value: float = 0.0
    data_format: str | None = None
    seed: int | None = None

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape, mask: Array | None) -> Noise:
        batch, *space, _ = input_shape
        size = np.array(self.size, int)
        starts, stops = np.zeros((2, batch, len(space)), int)
        for example in range(batch):
            real = np.argwhere(np.ones(space) if mask is None else mask[example])
            if len(real):
                corner = rng.choice(real) - size // 2
                starts[example], stops[example] = np.clip([corner, corner + size], 0, space)
        return {"starts": starts, "stops": stops}

    def recover_noise(self, probe: Probe, inputs: Array) -> Noise:
        outputs, _ = probe(np.full_like(inputs, self.fill_value + 1))
        starts, stops = np.zeros((2, len(inputs), inputs.ndim - 2), int)
        for example, image in enumerate(outputs):
            filled = np.argwhere(image[..., 0] == self.fill_value)
            if len(filled):
                starts[example], stops[example] = filled.min(0), filled.max(0) + 1
        return {"starts": starts, "stops": stops}

    def call(self, inputs: Array, noise: Noise | None) -> Array:
        outputs = inputs.copy()
        if noise is not None:
            for image, start, stop in zip(outputs, noise["starts"], noise["stops"], strict=True):
                image[tuple(map(slice, start, stop))] = self.fill_value
        return outputs
