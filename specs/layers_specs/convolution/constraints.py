"""The spec of the zero-mean constraint."""

from collections.abc import Sequence

import numpy as np

from layers_specs import Array, spec


@spec(
    utility=True,
    raises={
        "`axis` holds": [
            lambda ZeroMean: ZeroMean(axis=0.5),
            lambda ZeroMean: ZeroMean(axis=()),
            lambda ZeroMean: ZeroMean(axis=3)(np.ones((2, 2, 2))),
            lambda ZeroMean: ZeroMean(axis=(0, -3))(np.ones((2, 2, 2))),
        ],
        "single entry": [
            lambda ZeroMean: ZeroMean()(np.ones((1, 1, 4, 4))),
            lambda ZeroMean: ZeroMean()(np.ones((4, 4))),
        ],
    },
)
class ZeroMean:
    """A Keras constraint that subtracts a kernel's mean.

    By default each pair of an input and an output channel has its own mean, over the taps. That
    suits every convolution, whichever way round it keeps its last two axes. In a `MaskedConv`, only
    the visible taps count. Away from the borders the layer then ignores a constant image, unless it
    is transposed with strides, where each output meets only some of the taps.

    Like any constraint, it is applied after each update, and not to the initial kernel.

    Args:
        axis: The axis or axes to average over. `None` means all but the last two.

    Raises:
        ValueError: If `axis` holds anything but distinct axes of the kernel, or none.
        ValueError: If `axis` leaves each mean a single entry, as in a pointwise kernel, which would
            become all zeros.

    Examples:
        >>> kernel = np.array([[[1.0, 10.0]], [[3.0, 30.0]]])
        >>> ZeroMean()(kernel)
        [[[-1.000, -10.000]], [[1.000, 10.000]]]
        >>> ZeroMean(axis=(0, -1))(kernel)
        [[[-10.000, -1.000]], [[-8.000, 19.000]]]

    References:
        Yong, Huang, Hua and Zhang, 2020, "Gradient Centralization", arXiv:2004.01461.
    """

    def __init__(self, axis: int | Sequence[int] | None = None) -> None:
        self.axis = axis

    def __call__(self, kernel: Array) -> Array:
        axes = range(kernel.ndim - 2) if self.axis is None else np.ravel(self.axis)
        return np.asarray(kernel - kernel.mean(tuple(axes), keepdims=True))
