"""The spec of `shift`."""

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, choice, spec


@spec(
    cases={
        "steps": choice(1, -1, 2.0, 0, -3, 5),
        "axis": lambda rest: st.integers(-len(rest) - 2, len(rest) + 1),
    },
    raises={
        "`steps` is not": {"steps": 0.5},
        "`axis` is not": [
            lambda shift: shift([1.0, 2.0]),
            lambda shift: shift([[1.0]], axis=-3),
            lambda shift: shift([[1]], axis=0.5),
        ],
        "`fill` does not": [
            lambda shift: shift(np.ones((1, 3)), fill=np.ones((2, 1))),
            lambda shift: shift(np.ones((2, 3)), fill=np.ones((1, 1, 1))),
            lambda shift: shift([[1, 2]], fill=0.5),
            lambda shift: shift([[1, 2]], fill=np.array([0.5])),
            lambda shift: shift(np.ones((1, 2), "uint8"), fill=-1),
        ],
    },
)
def shift(x: Array, steps: int = 1, *, axis: int = 1, fill: Array | None = None) -> Array:
    """Moves `x` along an axis, dropping what leaves at one end and filling the gap at the other.

    `y[t] = x[t - steps]` where `x` has such a position, and `fill` elsewhere.

    One step along axis 1 turns targets into a decoder's inputs. On images, axes 1 and 2 give the
    down and right shifts of PixelCNN++.

    A Keras mask on `x` is passed on unmoved, so that it still matches the targets. Masked positions
    count as outside `x`: padding is never moved into a real position.

    Args:
        x: `Float[batch *rest depth]`, or any other rank and dtype.
        steps: How far to move it. A positive number delays it, and a negative one advances it.
        axis: The axis to move along.
        fill: `Float[#batch *#rest #depth]`, or anything else that broadcasts to `x`, such as a
            start token or a learned vector. `None` means 0, which for token ids is what
            `Embedding(mask_zero=True)` takes for padding.

    Returns:
        `Float[batch *rest depth]`, in the dtype of `x`.

    Raises:
        ValueError: If `steps` is not a whole number.
        ValueError: If `axis` is not an axis of `x`.
        ValueError: If `fill` does not broadcast to `x`, or is a number that its dtype cannot hold.

    Examples:
        >>> shift([[5, 6, 7]], fill=1)
        [[1, 5, 6]]
        >>> shift([1.0, 2.0, 3.0], -2, axis=0)
        [3.0, 0.0, 0.0]
        >>> shift([[True, True]])
        [[False, True]]

    References:
        Salimans, Karpathy, Chen and Kingma, 2017, "PixelCNN++", arXiv:1701.05517.
    """
    y = np.full_like(x, 0 if fill is None else fill)
    source, target = np.moveaxis(x, axis, 0), np.moveaxis(y, axis, 0)
    for t in range(len(source)):
        if 0 <= t - steps < len(source):
            target[t] = source[t - int(steps)]
    return y
