"""The spec of dropout.

A spec that contains dropout draws `Dropout(rate).draw_noise(rng, shape)`, which is
`{"kept": booleans}`, and applies it with `Dropout(rate).call(x, noise)`. No noise is inference.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from layers_specs import Array, Layer, Probe, Shape, choice, spec

Noise = dict[str, Array]


def shared_shape(shape: Shape, shared_axes: int | Sequence[int]) -> Shape:
    """Returns `shape` with size 1 on `shared_axes`."""
    sizes = np.array(shape, int)
    sizes[np.array(shared_axes, int)] = 1
    return tuple(sizes.tolist())


def first_shared(x: Array, shared_axes: int | Sequence[int]) -> Array:
    """Returns the first slice of `x` along each of `shared_axes`."""
    return x[tuple(map(slice, shared_shape(x.shape, shared_axes)))]


@spec(
    cases={
        "rate": lambda rescale: choice(0.5, 0.25, 0.9, 0, *([] if rescale else [1])),
        "shared_axes": choice((), -1, 1, [0], (0, -1), 1.0),
        "rescale": choice(True, False),
        "seed": choice(None, 7, 0.0),
    },
    raises={
        "`rate` is not": [{"rate": -0.1}, {"rate": 1.5}, {"rate": 1, "rescale": True}],
        "`shared_axes` holds": [
            {"shared_axes": 0.5},
            {"shared_axes": "time"},
            {"shared_axes": 4},
            {"shared_axes": (0, -5)},
        ],
        "`rescale` is not": [{"rescale": "false"}, {"seed": 0.5}],
        "`inputs` are not floats": lambda Dropout: Dropout(0.5)(np.array([[1, 2]])),
    },
)
class Dropout(Layer):
    """Sets random elements, or whole slices, to zero in training.

    Each element is dropped with probability `rate`, and the others are divided by `1 - rate`.
    Elements that differ only along `shared_axes` are dropped together. On `[batch time depth]`:

    - `shared_axes=-1` is word dropout: it drops whole embedding vectors.
    - `shared_axes=1` is variational or spatial dropout: it drops a channel at every step.
    - `shared_axes=(1, 2)` drops whole examples. On a residual branch, that is stochastic depth.

    The draw is fresh at each call and, unlike that of Keras's `Dropout`, on each replica. The
    draw and the division are done in at least float32, so a 16-bit policy does not round `rate`.
    At inference the layer does nothing.

    Args:
        rate: The probability of dropping.
        shared_axes: The axis or axes along which one draw is shared. Their sizes may be unknown.
        rescale: Whether to divide by `1 - rate`, which keeps the expected value. Without it, the
            layer also takes integers, such as token ids.
        seed: Makes the sequence of draws repeatable.

    Call arguments:
        inputs: `Float[batch *positions depth]`, or any other rank. It may be ragged, and then so
            are the outputs.
        mask: `Bool[batch *positions]`. Passed on: a dropped word is still a real position.
        training: Whether to drop.

    Returns:
        `Float[batch *positions depth]`, in the layer's compute dtype. Integers keep theirs.

    Raises:
        ValueError: If `rate` is not from 0 to 1, or is 1 with `rescale`.
        ValueError: If `shared_axes` holds anything but axes of the inputs.
        ValueError: If `rescale` is not a boolean, or `seed` is not a whole number.
        ValueError: If `inputs` are not floats and `rescale` is set.

    Examples:
        >>> Dropout(0.5)(np.array([[1.0, 2.0]]))
        [[1.000, 2.000]]
        >>> word_dropout = Dropout(0.5, shared_axes=-1, seed=0)
        >>> words = word_dropout(np.ones((1, 50, 3)), training=True)
        >>> np.unique(words[0], axis=0)
        [[0.000, 0.000, 0.000], [2.000, 2.000, 2.000]]
        >>> np.unique(Dropout(0.5, rescale=False, seed=0)(np.full((1, 50), 257), training=True))
        [0, 257]

    References:
        Srivastava et al., 2014, "Dropout: A Simple Way to Prevent Neural Networks from
        Overfitting", JMLR 15. Iyyer et al., 2015, "Deep Unordered Composition Rivals Syntactic
        Methods for Text Classification", ACL.
    """

    rate: float
    _: KW_ONLY
    shared_axes: int | Sequence[int] = ()
    rescale: bool = True
    seed: int | None = None

    def draw_noise(self, rng: np.random.Generator, input_shape: Shape) -> Noise:
        shape = shared_shape(input_shape, self.shared_axes)
        return {"kept": rng.binomial(1, 1 - self.rate, shape) == 1}

    def recover_noise(self, probe: Probe, inputs: Array) -> Noise:
        outputs, _ = probe(np.ones_like(inputs))
        return {"kept": first_shared(outputs != 0, self.shared_axes)}

    def call(self, inputs: Array, noise: Noise | None) -> Array:
        if noise is None:
            return inputs
        outputs = inputs * noise["kept"]
        return outputs / (1 - self.rate) if self.rescale else outputs


def search_kept(
    probe: Callable[[Any], Array], forward: Callable[[Any, Array], Array], inputs: Any, depth: int
) -> Noise:
    """Recovers the dropout on `depth` hidden units of a layer that treats each position alone.

    It tries every draw in `forward(inputs, kept)`, and keeps the one nearest to `probe(inputs)`.
    """
    draws = np.array(list(itertools.product([True, False], repeat=depth)))
    is_list, errors = isinstance(inputs, list), np.zeros(())
    # On extreme inputs some units are too small to show, and on mild ones others may be.
    for x in (inputs, [np.ones_like(x) for x in inputs] if is_list else np.ones_like(inputs)):
        found = np.asarray(probe(x), float)
        gaps = np.stack([abs(forward(x, kept) - found).sum(-1) for kept in draws], -1)
        errors = errors + np.nan_to_num(gaps / (abs(found).sum(-1, keepdims=True) + 1e-30))
    return {"kept": draws[errors.argmin(-1)]}
