"""Group normalization, by PyTorch's fused op where that is accurate."""

import math
from collections.abc import Callable
from typing import Any

import torch

from layers_lib._backends.torch.gradients import can_be_custom
from layers_lib._backends.torch.layer_norm import are_benign

# With the channels last, the op takes the variance from running sums of values and squares.
_MOST_DEVIATIONS = 2
_MOST_POSITIONS = 2**12


def standardize_groups(
    plain: Callable[..., Any], x: Any, gamma: Any, beta: Any, epsilon: float, mask: Any = None
) -> Any:
    batch, positions, channels = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
    fits = mask is None and batch and 1 < positions <= _MOST_POSITIONS and not x.is_meta
    if fits and can_be_custom([x, gamma, beta]):
        # As a column of pixels, in the layout that the op calls channels last.
        image = x.reshape(-1).view(batch, positions, 1, channels).permute(0, 3, 1, 2)
        image = image.contiguous(
            memory_format=torch.channels_last if x.is_cpu else torch.contiguous_format
        )
        if not image.requires_grad:
            image = _OnEveryPath.apply(image, gamma, beta)
        sizes = batch, channels, positions, len(gamma)
        y, mean, inverse = torch.native_group_norm(
            image, gamma.ravel(), beta.ravel(), *sizes, epsilon
        )
        if are_benign(mean, inverse, _MOST_DEVIATIONS):
            return y.permute(0, 2, 3, 1).reshape(x.shape)
    return plain(x, gamma, beta, epsilon, mask)


class _OnEveryPath(torch.autograd.Function):
    """Makes the op work out its input's gradient. Asked only for the weights', it crashes."""

    @staticmethod
    def forward(ctx: Any, image: Any, gamma: Any, beta: Any) -> Any:
        return image.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        return gradient, None, None
