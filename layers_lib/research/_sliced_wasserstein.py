"""The sliced Wasserstein distance."""

import numbers
from typing import Any

import tensorflow as tf

from layers_lib import _arguments, _random, _tensors
from layers_lib._symbolic import accepts_keras_tensors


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
    x, y = _tensors.as_tensor(x), _tensors.as_tensor(y)
    dtype = _tensors.wide_dtype(_tensors.float_dtype(x.dtype), _tensors.float_dtype(y.dtype))
    if not (_is_matrix(x) and _is_matrix(y) and x.shape[1:].is_compatible_with(y.shape[1:])):
        raise ValueError(
            "`x` and `y` must be non-empty [samples, depth] matrices of one depth: flatten images "
            f"first. Received shapes: {x.shape} and {y.shape}"
        )
    units = _unit_vectors(directions, x, seed, dtype)
    ours, theirs = (_sorted_projections(tf.cast(each, dtype), units) for each in (x, y))
    if x.shape[0] is not None and x.shape[0] == y.shape[0]:
        return tf.reduce_mean(tf.square(ours - theirs))

    # Counted in steps of 1 / (n m), these are the quantiles at which either set changes sample.
    n, m = (tf.cast(tf.shape(each)[0], tf.int64) for each in (x, y))
    ends = tf.sort(tf.concat([(tf.range(n) + 1) * m, (tf.range(m) + 1) * n], 0))
    widths = tf.cast(ends - tf.pad(ends, [(1, 0)])[:-1], dtype)
    gaps = tf.gather(ours, (ends - 1) // m, axis=1) - tf.gather(theirs, (ends - 1) // n, axis=1)
    return tf.reduce_sum(widths * tf.reduce_mean(tf.square(gaps), 0)) / tf.cast(n * m, dtype)


def _is_matrix(tensor: Any) -> bool:
    return tensor.shape.rank == 2 and 0 not in tensor.shape.as_list()


def _unit_vectors(directions: Any, x: Any, seed: Any, dtype: tf.DType) -> Any:
    if isinstance(directions, numbers.Real | str | None):
        shape = [tf.shape(x)[1], _arguments.whole_number("directions", directions, minimum=1)]
        # Normal draws that are never 0, which at depth 1 would be no direction at all.
        directions = tf.math.erfinv(2 * _random.open_uniform(shape, seed, dtype) - 1)
    directions = _tensors.as_tensor(directions, dtype)
    if not (_is_matrix(directions) and directions.shape[:1].is_compatible_with(x.shape[1:])):
        raise ValueError(
            f"`directions` must be a number or a non-empty [{x.shape[1]}, count] matrix. "
            f"Received: directions of shape {directions.shape}"
        )
    return directions / tf.sqrt(tf.reduce_sum(tf.square(directions), 0))


def _sorted_projections(samples: Any, units: Any) -> Any:
    """Returns `[directions, samples]`, each row in descending order."""
    projections = tf.matmul(units, samples, transpose_a=True, transpose_b=True)
    return tf.math.top_k(projections, tf.shape(samples)[0]).values
