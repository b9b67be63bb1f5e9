"""The KL divergence between diagonal Gaussians."""

import math
from typing import Any

from keras import ops

from layers_lib._core.dtypes import dtype_of, float_dtype, wide_dtype
from layers_lib._core.shapes import shape_of
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, broadcast_like

# The last power of the series that each dtype can see, from -1 to 1.
_LAST_POWER = {"float32": 11, "float64": 19}


@accepts_keras_tensors
def gaussian_kl_divergence(
    mean: Any, log_variance: Any, *, prior_mean: Any = None, prior_log_variance: Any = None
) -> Any:
    """Returns `KL(posterior || prior)` for Gaussians with diagonal covariances.

    `kl = sum(ratio - 1 - log(ratio) + (mean - prior_mean)**2 / prior_variance) / 2`

    where `ratio = variance / prior_variance`, and the sum is over the last axis. For each latent's
    own divergence, as free bits need, add a last axis of size 1.

    The result is never negative, and keeps its relative precision however close the two are. That
    is where a collapsing posterior ends up, and where the plain formula gives only rounding noise.

    Args:
        mean: `Float[*leading depth]`. The posterior's means.
        log_variance: `Float[*#leading #depth]`. The logarithms of its variances. Like the prior's
            parameters, it may be anything that broadcasts to `mean`.
        prior_mean: `Float[*#leading #depth]`. `None` means 0.
        prior_log_variance: `Float[*#leading #depth]`. `None` means 0, a variance of 1.

    Returns:
        `Float[*leading]`, in nats and in at least float32.

    Raises:
        ValueError: If `mean` is a scalar.
        ValueError: If `log_variance`, `prior_mean` or `prior_log_variance` does not broadcast to
            the shape of the means.

    Examples:
        >>> gaussian_kl_divergence([[0.0, 0.0], [1.0, 2.0]], 0.0)
        [0.0000, 2.5000]
        >>> gaussian_kl_divergence([1.0], [0.0], prior_mean=3.0, prior_log_variance=np.log(4))
        0.81815
        >>> gaussian_kl_divergence([0.0], [2e-5]) * 1e10
        1.0000

    References:
        Kingma and Welling, 2014, "Auto-Encoding Variational Bayes", arXiv:1312.6114.
    """
    given = (mean, log_variance, prior_mean, prior_log_variance)
    dtypes = [float_dtype(as_tensor(x).dtype) for x in given if x is not None]
    dtype = wide_dtype(*dtypes)
    mean = as_tensor(mean, dtype)
    if not mean.ndim:
        raise ValueError(
            "`mean` must have a known rank, and the latents on its last axis. "
            f"Received: mean of shape {shape_of(mean)}"
        )

    def like_mean(name: str, values: Any) -> Any:
        return broadcast_like(name, as_tensor(values, dtype), mean)

    log_ratio, gap = like_mean("log_variance", log_variance), mean
    if prior_mean is not None:
        gap = gap - like_mean("prior_mean", prior_mean)
    if prior_log_variance is not None:
        prior_log_variance = like_mean("prior_log_variance", prior_log_variance)
        log_ratio = log_ratio - prior_log_variance
        gap = gap * ops.exp(-prior_log_variance / 2)
    return ops.sum(_exp_above_tangent(log_ratio) + ops.square(gap), -1) / 2


def _exp_above_tangent(x: Any) -> Any:
    """Returns `exp(x) - 1 - x`. Near 0 even `expm1(x) - x` cancels, as does its gradient."""
    near = ops.abs(x) < 1
    small = ops.where(near, x, ops.zeros_like(x))  # Far off, the series would overflow.
    series = ops.zeros((), x.dtype)
    for power in range(_LAST_POWER[dtype_of(x)], 1, -1):
        series = series * small + 1 / math.factorial(power)
    return ops.where(near, series * ops.square(small), ops.exp(x) - 1 - x)
