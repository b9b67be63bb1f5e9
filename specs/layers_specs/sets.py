"""The spec of pooling over a set or a sequence."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Hard, Layer, Result, choice, spec
from layers_specs._layout import DATA_FORMATS


@spec(
    cases={
        "mode": choice("max", "average", "sum", "Max"),
        "running": choice(False, True),
        "keepdims": choice(False, True),
        "positions": lambda running: choice((3,), (1,), (6,), *([] if running else [(2, 3)])),
        "data_format": DATA_FORMATS,
    },
    raises={
        "`data_format` is unknown": {"data_format": "NCHW"},
        "`mode` is not": {"mode": "median"},
        "`running` or `keepdims`": [{"running": "no"}, {"keepdims": 2}],
        "`inputs` has no axis": [
            lambda GlobalPool: GlobalPool()(np.ones((2, 3))),
            lambda GlobalPool: GlobalPool(running=True)(np.ones((1, 2, 2, 3))),
        ],
        "`mask` has another shape": lambda GlobalPool: GlobalPool()(
            np.ones((2, 4, 1)), mask=np.ones((1, 4), bool)
        ),
    },
    hard={
        "whatever they hold": Hard({"inputs": lambda rng, shape: -1e12 * rng.uniform(1, 2, shape)}),
        "A pool of no positions is 0": Hard({"mask": lambda shape: np.zeros(shape, bool)}),
    },
    causal=lambda running: running,
)
class GlobalPool(Layer):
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

    mode: str = "max"
    _: KW_ONLY
    running: bool = False
    data_format: str | None = None
    keepdims: bool = False

    def _pool(self, inputs: Array, real: Array) -> Array:
        reduce: Any = {"max": np.max, "average": np.mean, "sum": np.sum}[self.mode.lower()]
        pooled = np.zeros((len(inputs), inputs.shape[-1]))
        for i, example in enumerate(inputs):
            if real[i].any():
                pooled[i] = reduce(example[real[i]], axis=0)
        return pooled

    def call(self, inputs: Array, mask: Array | None) -> Result:
        real = np.ones(inputs.shape[:-1], bool) if mask is None else mask
        if self.running:
            ends = range(1, inputs.shape[1] + 1)
            return Result(np.stack([self._pool(inputs[:, :t], real[:, :t]) for t in ends], axis=1))
        kept = tuple(range(1, inputs.ndim - 1)) if self.keepdims else ()
        return Result(np.expand_dims(self._pool(inputs, real), kept), mask=None)
