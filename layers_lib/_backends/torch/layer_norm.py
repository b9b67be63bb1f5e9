"""Layer normalization over the last axes, by PyTorch's fused op where that is accurate."""

from collections.abc import Callable
from typing import Any

import torch

from layers_lib._backends.torch.gradients import can_be_custom

# The op loses about this many roundings, at a mean of this many deviations.
_MOST_DEVIATIONS = 8


def standardize(
    plain: Callable[..., Any], given: Any, gamma: Any, beta: Any, *, wide: str, **options: Any
) -> Any:
    axes, epsilon = options["axes"], options["epsilon"]
    sizes = given.shape[axes[0] :]
    in_rows = options["mask"] is None and len(sizes) == len(axes) and given.numel()
    tensors = [x for x in (given, gamma, beta) if x is not None]
    if not (in_rows and can_be_custom(tensors)) or given.is_meta:
        return plain(given, gamma, beta, wide=wide, **options)
    x = given.to(getattr(torch, wide))
    # Its second order crashes on a bias without a weight.
    weight = x.new_ones(sizes) if gamma is None and beta is not None else gamma
    y, mean, inverse = torch.native_layer_norm(x, sizes, weight, beta, epsilon)
    if are_benign(mean, inverse, _MOST_DEVIATIONS):
        return y
    return plain(given, gamma, beta, wide=wide, **options)


def are_benign(mean: Any, inverse: Any, most_deviations: float) -> bool:
    """Whether no mean is large, and no power of `1 / deviation` in a gradient leaves the range."""
    mean, inverse = mean.detach(), inverse.detach()
    low, high, least, most = map(float, (*inverse.aminmax(), *(mean * inverse).aminmax()))
    return low > 1e-6 and high < 1e6 and -most_deviations <= least and most <= most_deviations
