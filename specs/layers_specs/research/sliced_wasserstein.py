"""The spec of the sliced Wasserstein distance."""

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, choice, spec


@spec(
    cases={
        "samples": st.integers(1, 6),
        "others": lambda samples: choice(samples, 1, 4, 7),
        "seed": choice(None, 3),
    },
    raises={
        "are not non-empty matrices": [
            lambda target: target(np.ones(3), np.ones(3)),
            lambda target: target(np.ones((2, 3)), np.ones((2, 4))),
            lambda target: target(np.ones((2, 3)), np.ones((0, 3))),
        ],
        "`directions` is neither": [
            lambda target: target([[1.0]], [[1.0]], directions=0),
            lambda target: target([[1.0]], [[1.0]], directions=np.ones((2, 1))),
            lambda target: target([[1.0]], [[1.0]], directions=np.ones((1, 0))),
        ],
        "`seed` is none of": lambda target: target([[1.0]], [[1.0]], seed="7"),
    },
    wide_output=True,
)
def sliced_wasserstein_distance(
    x: Array, y: Array, *, directions: Array | int = 128, seed: int | None = None
) -> Array:
    """Returns the squared sliced 2-Wasserstein distance between two sets of samples.

    `distance = mean((sort(x @ u) - sort(y @ u))**2)`, over the samples and the unit vectors `u`.

    Sets of different sizes are compared exactly, quantile by quantile: it is as if each one's
    samples were repeated until the sizes matched. Under a distribution strategy, each replica
    compares its own samples.

    Args:
        x: `Float[samples depth]`. One sample in each row.
        y: `Float[others depth]`. The samples to compare them with.
        directions: `Float[depth count]`, with a direction in each column, or the number of
            directions to draw uniformly from the sphere. Each is scaled to unit length, so a column
            of zeros gives NaN.
        seed: For drawn directions. A `keras.random.SeedGenerator`, which gives new ones at each
            call, or a whole number or an integer tensor of shape `[]` or `[2]`, which always give
            the same ones. `None` means Keras's global generator.

    Returns:
        `Float[]`, in at least float32.

    Raises:
        ValueError: If `x` and `y` are not non-empty matrices of one depth.
        ValueError: If `directions` is neither a whole number of at least 1 nor a non-empty matrix
            with a row for each of the samples' columns.
        ValueError: If directions are drawn and `seed` is none of the above.

    Examples:
        >>> sliced_wasserstein_distance([[0.0], [4.0]], [[5.0], [3.0]])
        5.0000
        >>> pair = [[1.0, 0.0], [3.0, 2.0]]
        >>> sliced_wasserstein_distance([[0.0, 0.0]], pair, directions=np.eye(2))
        3.5000
        >>> sliced_wasserstein_distance([[0.0, 0.0]], [[1.0, 1.0]], directions=100_000, seed=0)
        1.0

    References:
        Rabin, Peyré, Delon and Bernot, 2011, "Wasserstein Barycenter and Its Application to
        Texture Mixing". Deshpande, Zhang and Schwing, 2018, "Generative Modeling Using the Sliced
        Wasserstein Distance", arXiv:1803.11188.
    """
    if not (len(x) and len(y)):
        raise ValueError("A set of samples is empty.")
    if isinstance(directions, int):
        directions = np.random.default_rng(seed).normal(size=(x.shape[1], directions))
    units = directions / np.linalg.norm(directions, axis=0)
    ours = np.sort(np.repeat(x, len(y), axis=0) @ units, axis=0)
    theirs = np.sort(np.repeat(y, len(x), axis=0) @ units, axis=0)
    return np.asarray(np.mean((ours - theirs) ** 2))
