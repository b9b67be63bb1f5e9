"""The sliced Wasserstein distance."""

import numbers
from typing import Any

import numpy as np
from keras import ops

from layers_lib._core.arguments import whole_number
from layers_lib._core.dtypes import float_dtype, wide_dtype, widest_integer
from layers_lib._core.seeds import open_uniform
from layers_lib._core.shapes import can_be_equal, shape_of
from layers_lib._core.symbolic import accepts_keras_tensors
from layers_lib._core.tensors import as_tensor, product


@accepts_keras_tensors
def sliced_wasserstein_distance(x: Any, y: Any, *, directions: Any = 128, seed: Any = None) -> Any:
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
    x, y = as_tensor(x), as_tensor(y)
    dtype = wide_dtype(float_dtype(x.dtype), float_dtype(y.dtype))
    if not (_is_matrix(x) and _is_matrix(y) and can_be_equal(x.shape[1:], y.shape[1:])):
        raise ValueError(
            "`x` and `y` must be non-empty [samples, depth] matrices of one depth: flatten images "
            f"first. Received shapes: {shape_of(x)} and {shape_of(y)}"
        )
    units = _unit_vectors(directions, x, seed, dtype)
    ours, theirs = (_sorted_projections(ops.cast(each, dtype), units) for each in (x, y))
    n, m = shape_of(x)[0], shape_of(y)[0]
    if n is not None and n == m:
        return ops.mean(ops.square(ours - theirs))
    library: Any = np  # It has 64 bits on every backend.
    if n is None or m is None:
        ones = (ops.ones_like(each[:, 0], widest_integer()) for each in (x, y))
        library, ranks = ops, [ops.cumsum(each) for each in ones]
    else:
        ranks = [np.arange(count) + 1 for count in (n, m)]
    n, m = (each[-1] for each in ranks)
    # Counted in steps of 1 / (n m), these are the quantiles at which either set changes sample.
    ends = library.sort(library.concatenate([ranks[0] * m, ranks[1] * n]))
    widths = as_tensor(ends - library.pad(ends, [(1, 0)])[:-1], dtype)
    gaps = ops.take(ours, (ends - 1) // m, axis=1) - ops.take(theirs, (ends - 1) // n, axis=1)
    return ops.sum(widths * ops.mean(ops.square(gaps), 0)) / as_tensor(n * m, dtype)


def _is_matrix(tensor: Any) -> bool:
    return tensor.ndim == 2 and 0 not in shape_of(tensor)


def _unit_vectors(directions: Any, x: Any, seed: Any, dtype: str) -> Any:
    if isinstance(directions, numbers.Real | str | None):
        shape = [ops.shape(x)[1], whole_number("directions", directions, minimum=1)]
        # Normal draws that are never 0, which at depth 1 would be no direction at all.
        directions = ops.erfinv(2 * open_uniform(shape, seed, dtype) - 1)
    directions = as_tensor(directions, dtype)
    if not (_is_matrix(directions) and can_be_equal(directions.shape[:1], x.shape[1:])):
        raise ValueError(
            f"`directions` must be a number or a non-empty [{x.shape[1]}, count] matrix. "
            f"Received: directions of shape {shape_of(directions)}"
        )
    return directions / ops.sqrt(ops.sum(ops.square(directions), 0))


def _sorted_projections(samples: Any, units: Any) -> Any:
    """Returns `[directions, samples]`, each row in descending order."""
    projections = product(units, samples, transpose_a=True, transpose_b=True)
    return ops.top_k(projections, ops.shape(samples)[0])[0]
