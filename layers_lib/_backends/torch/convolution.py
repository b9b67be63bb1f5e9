"""Convolution. Keras's own lays a kernel out in a way whose gradient fails for some sizes of 1."""

from collections.abc import Sequence
from typing import Any

import torch

from layers_lib._core.windows import Window, padded


def convolve(x: Any, kernel: Any, windows: Sequence[Window]) -> Any:
    rank = len(windows)
    weight = kernel.permute(rank + 1, rank, *range(rank))
    y = getattr(torch.nn.functional, f"conv{rank}d")(
        padded(x, windows).movedim(-1, 1),
        weight.clone(memory_format=torch.contiguous_format),
        stride=[window.stride for window in windows],
        dilation=[window.dilation for window in windows],
        groups=x.shape[-1] // kernel.shape[-2],
    )
    return y.movedim(1, -1)
