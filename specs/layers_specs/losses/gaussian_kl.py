"""The spec of the KL divergence between diagonal Gaussians."""

import numpy as np

from layers_specs import Array, Hard, Shape, spec


def _tiny(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.normal(size=shape) * 10.0 ** rng.integers(-6, 1)


@spec(
    raises={
        "is a scalar": lambda target: target(0.0, 0.0),
        "does not broadcast": [
            lambda target: target(np.zeros((2, 1)), np.zeros(2)),
            lambda target: target(np.zeros((2, 3)), 0.0, prior_mean=np.zeros(2)),
            lambda target: target(np.zeros(3), 0.0, prior_log_variance=np.zeros((2, 3))),
        ],
    },
    hard={
        "however close the two are": Hard(
            {
                "mean": lambda shape: np.zeros(shape),
                "log_variance": _tiny,
                "prior_mean": None,
                "prior_log_variance": None,
                "leading": (50,),
            },
            rtol=2e-6,
        )
    },
    ensures={"never negative": lambda outputs: outputs >= 0},
    wide_output=True,
)
def gaussian_kl_divergence(
    mean: Array,
    log_variance: Array,
    *,
    prior_mean: Array | None = None,
    prior_log_variance: Array | None = None,
) -> Array:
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
    prior_log = 0.0 if prior_log_variance is None else prior_log_variance
    log_ratio, gap = log_variance - prior_log, mean - (0.0 if prior_mean is None else prior_mean)
    return np.asarray((np.expm1(log_ratio) - log_ratio + gap**2 / np.exp(prior_log)).sum(-1) / 2)
