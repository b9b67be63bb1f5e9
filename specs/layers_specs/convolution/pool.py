"""The spec of the pooling layer."""

from dataclasses import KW_ONLY

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Layer, Result, choice, spec
from layers_specs._layout import DATA_FORMATS
from layers_specs.convolution._shared import (
    PADDINGS,
    Padding,
    Sizes,
    keeps_alignment,
    one_or_per_axis,
    per_axis,
    positions_read,
    room_for,
    steps_causally,
)


@spec(
    cases={
        "rank": choice(1, 2, 3),
        "pool_size": lambda rank: one_or_per_axis(choice(2, 3.0, 1, 4 if rank < 3 else 2), rank),
        "strides": lambda rank: one_or_per_axis(choice(1, 2, 3), rank) | st.none(),
        "padding": lambda rank: one_or_per_axis(PADDINGS, rank),
        "mode": choice("max", "average", "Max"),
        "space": lambda rank, pool_size, padding: room_for(rank, [pool_size], 1, padding, [1]),
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "is not a positive whole number": [
            lambda Pool: Pool(0),
            lambda Pool: Pool((2, 1.5)),
            lambda Pool: Pool(2, strides=0),
        ],
        "`padding` or `mode`": [
            lambda Pool: Pool(2, padding="full"),
            lambda Pool: Pool(2, mode="min"),
        ],
        "are not for one number of axes": [
            lambda Pool: Pool((2, 2, 2, 2)),
            lambda Pool: Pool((2, 2), strides=(1, 1, 1)),
            lambda Pool: Pool((2, 2), padding=("same",)),
        ],
        "`inputs` does not have": [
            lambda Pool: Pool(2)(np.ones((2, 3))),
            lambda Pool: Pool((2, 2))(np.ones((1, 4, 1))),
            lambda Pool: Pool(3)(np.ones((1, 2, 1))),
            lambda Pool: Pool(3, padding="same")(np.ones((1, 0, 1))),
        ],
        "`mask` has another shape": [
            lambda Pool: Pool(2)(np.ones((2, 4, 1)), mask=np.ones((1, 4), bool)),
            lambda Pool: Pool(2, padding="same")(np.ones((1, 4, 1)), mask=np.ones((1, 4), bool)),
        ],
    },
    takes_mask=lambda rank, pool_size, strides, padding: keeps_alignment(
        rank, strides or pool_size, padding
    ),
    causal=lambda rank, pool_size, padding: steps_causally(rank, pool_size, padding),
)
class Pool(Layer):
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

    pool_size: Sizes
    strides: Sizes | None = None
    padding: Padding = "valid"
    _: KW_ONLY
    data_format: str | None = None
    mode: str = "max"

    def call(self, inputs: Array, mask: Array | None) -> Result:
        rank = inputs.ndim - 2
        geometry = (self.pool_size, self.strides or self.pool_size, self.padding)
        axes = list(zip(inputs.shape[1:-1], *(per_axis(v, rank) for v in geometry), strict=True))
        reads = [positions_read(n, size, stride, padding, 1) for n, size, stride, padding in axes]
        real = np.ones(inputs.shape[:-1], bool) if mask is None else mask
        y = np.zeros((len(inputs), *map(len, reads), inputs.shape[-1]))
        new_mask = np.zeros(y.shape[:-1], bool)
        for example, *output in np.ndindex(*new_mask.shape):
            window, deciding = [], []
            for (length, _, stride, padding), read, i in zip(axes, reads, output, strict=True):
                window.append(slice(max(read[i, 0], 0), min(read[i, -1] + 1, length)))
                deciding.append(window[-1] if padding == "valid" else i * stride)
            values = inputs[example, *window][real[example, *window]]
            if len(values):
                y[example, *output] = (
                    values.max(0) if self.mode.lower() == "max" else values.mean(0)
                )
            new_mask[example, *output] = real[example, *deciding].all()
        return Result(y, mask=None if mask is None else new_mask)
