"""The sinusoidal timing signal."""

from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._core import ragged
from layers_lib._core.arguments import real_number, whole_number
from layers_lib._core.dtypes import float_dtype, is_float, wide_dtype
from layers_lib._core.ragged import is_ragged
from layers_lib._core.shapes import can_be_equal, shape_of
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, leading
from layers_lib.sequence import _phases


@accepts_keras_tensors
def timing_signal(
    positions: Any, depth: int, *, min_timescale: float = 1.0, max_timescale: float = 1e4
) -> Any:
    """Encodes positions as sinusoids, at timescales in geometric progression.

    `signal = concatenate([sin(positions / timescales), cos(positions / timescales)])`

    There are `depth // 2` timescales, from `min_timescale` to `max_timescale` inclusive; a single
    one is `min_timescale`. An odd `depth` adds a last channel of zeros. This is Tensor2Tensor's
    layout: the paper interleaves sines and cosines, and stops one step short of `max_timescale`.

    At whole positions up to a billion times `min_timescale`, the values are right to 2e-6. The
    plain formula in float32 is off by 0.01 before a million. No float64 op is needed for this.

    Args:
        positions: `Float[*leading]`, or integers, which stay exact where floats do not: float32
            skips whole numbers beyond 2^24, and bfloat16 beyond 256. They may be negative or
            fractional.
        depth: The number of channels.
        min_timescale: The shortest timescale. A wavelength is 2π timescales.
        max_timescale: The longest timescale.

    Returns:
        `Float[*leading {depth}]`, in float32, or in float64 if `positions` is.

    Raises:
        ValueError: If `depth` is not a whole number of at least 2.
        ValueError: Unless `0 < min_timescale <= max_timescale`. Both must be finite.

    Examples:
        >>> timing_signal([0, 1], 5, max_timescale=10)
        [[0.0000, 0.0000, 1.0000, 1.0000, 0.0000], [0.8415, 0.0998, 0.5403, 0.9950, 0.0000]]
        >>> timing_signal(1, 2, min_timescale=2)
        [0.47943, 0.87758]
        >>> timing_signal(10**9 + 1, 2)
        [0.99998, -0.00660]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762.
    """
    depth = whole_number("depth", depth, minimum=2)
    shortest, longest = _checked_timescales(min_timescale, max_timescale)
    positions = as_tensor(positions)
    dtype = wide_dtype(float_dtype(positions.dtype))
    whole, fraction = _phases.split(positions, dtype)
    return _signal([whole], fraction, depth, shortest, longest, dtype)


@keras.saving.register_keras_serializable(package="layers_lib")
class AddTimingSignal(keras.layers.Layer):
    """Adds a `timing_signal` to a sequence, so that attention can tell its steps apart.

    `y = x + timing_signal(start + positions, depth)`

    It has no weights and no longest length. It is as accurate as `timing_signal` in every policy:
    only the sum is rounded to the compute dtype. Pass integer positions where you can, since an
    enclosing layer may round floats to its own compute dtype.

    Args:
        min_timescale: The shortest timescale.
        max_timescale: The longest timescale.

    Call arguments:
        inputs: `Float[batch time depth]`. The sequence. It may be ragged, and then so are the
            outputs and any `positions`.
        positions: `Num[#batch time]`, or `[time]`. Each step's position, as for packed or
            irregular sequences. `None` means 0, 1, 2 and so on, masked steps included.
        start: `Num[#batch]`, or one number. It is added to the positions: for decoding, the number
            of steps that came before these. `None` means 0.
        mask: `Bool[batch time]`. It is passed on.

    Returns:
        `Float[batch time depth]`, in the layer's compute dtype.

    Raises:
        ValueError: Unless `0 < min_timescale <= max_timescale`. Both must be finite.
        ValueError: If `inputs` is not a batch of sequences with a known depth of at least 2.
        ValueError: If `positions` or `start` does not fit the batch and its length.

    Examples:
        >>> AddTimingSignal()(np.ones((1, 3, 2)))
        [[[1.0000, 2.0000], [1.8415, 1.5403], [1.9093, 0.5839]]]
        >>> AddTimingSignal()(np.ones((1, 1, 2)), start=2)
        [[[1.9093, 0.5839]]]
        >>> AddTimingSignal()(np.ones((1, 2, 2)), positions=np.array([2, 0]))
        [[[1.9093, 0.5839], [1.0000, 2.0000]]]

    References:
        Vaswani et al., 2017, "Attention Is All You Need", arXiv:1706.03762.
    """

    def __init__(
        self, *, min_timescale: float = 1.0, max_timescale: float = 1e4, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)  # Positions must not pass through 16 bits.
        self.min_timescale, self.max_timescale = _checked_timescales(min_timescale, max_timescale)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        _check_inputs(input_shape)

    def call(self, inputs: Any, positions: Any = None, start: Any = None, mask: Any = None) -> Any:
        dtype = wide_dtype(self.compute_dtype)
        if is_ragged(inputs) and positions is not None:
            (inputs, positions), _, restore = ragged.as_dense([inputs, positions])
        else:
            inputs, _, restore = ragged.as_dense(inputs)
        inputs = as_tensor(inputs, dtype)
        _check_inputs(shape_of(inputs))
        whole, fraction = _phases.split(_positions_of(inputs, positions), dtype)
        wholes = [whole]
        if start is not None:
            start = leading("start", as_tensor(start), shape_of(inputs)[:1])
            offset, rest = _phases.split(ops.expand_dims(start, 1), dtype)
            if is_float(whole) or is_float(offset):  # Their sum would round a late start.
                wholes.append(offset)
            elif offset.dtype == whole.dtype:
                wholes = [whole + offset]
            else:
                wholes = [ops.cast(whole, "int64") + ops.cast(offset, "int64")]
            if rest is not None:
                fraction = rest if fraction is None else fraction + rest
        depth = inputs.shape[-1]
        signal = _signal(wholes, fraction, depth, self.min_timescale, self.max_timescale, dtype)
        # The reshape refuses a signal for more examples than there turn out to be.
        outputs = ops.reshape(inputs + signal, ops.shape(inputs))
        return restore(ops.cast(outputs, self.compute_dtype))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        _check_inputs(input_shape)
        return tuple(input_shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "min_timescale": self.min_timescale,
            "max_timescale": self.max_timescale,
        }


def _signal(
    wholes: list[Any], fraction: Any, depth: int, shortest: float, longest: float, dtype: str
) -> Any:
    count = depth // 2
    timescales = shortest * (longest / shortest) ** (np.arange(count) / max(count - 1, 1))
    angles = _phases.angles(wholes, fraction, timescales, dtype)
    spare = [ops.zeros_like(angles[..., :1])] if depth % 2 else []
    return ops.concatenate([ops.sin(angles), ops.cos(angles), *spare], axis=-1)


def _checked_timescales(min_timescale: Any, max_timescale: Any) -> tuple[float, float]:
    shortest = real_number("min_timescale", min_timescale)
    longest = real_number("max_timescale", max_timescale)
    if not 0 < shortest <= longest:
        raise ValueError(
            "`min_timescale` must be above 0 and at most `max_timescale`. "
            f"Received: min_timescale={min_timescale!r}, max_timescale={max_timescale!r}"
        )
    return shortest, longest


def _check_inputs(shape: Any) -> None:
    if len(shape) != 3 or not isinstance(shape[-1], int) or shape[-1] < 2:
        raise ValueError(
            "`inputs` must be [batch, time, depth], with a known depth of at least 2. For other "
            f"layouts, add a `timing_signal` yourself. Received: inputs of shape {shape}"
        )


def _positions_of(inputs: Any, positions: Any) -> Any:
    """Returns `[batch or 1, time]` positions."""
    time = ops.shape(inputs)[1]
    if positions is None:
        return ops.arange(time, dtype="int32")[None]
    given = as_tensor(positions)
    positions = given[None] if given.ndim == 1 else given
    batch, length, _ = shape_of(inputs)
    if not any(can_be_equal(shape_of(positions), (rows, length)) for rows in (batch, 1)):
        raise ValueError(
            "`positions` must be [batch, time], [1, time] or [time]. "
            f"Received: positions of shape {shape_of(given)} and inputs of shape {shape_of(inputs)}"
        )
    # Unlike broadcasting, this refuses one position for a sequence that turns out to be longer.
    return ops.reshape(positions, [ops.shape(positions)[0], time])
