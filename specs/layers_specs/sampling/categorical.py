"""The spec of temperature, top-k and nucleus sampling."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_specs import Array, Hard, Shape, choice, spec


def _at_each_position(value: Any, positions: Shape) -> Array:
    return np.broadcast_to(np.asarray(value).T, positions[::-1]).T


def _among_the_top(outputs: Array, logits: Array, top_k: Array | None) -> Array:
    drawn = np.take_along_axis(logits, outputs[..., None], -1)
    earlier = np.arange(logits.shape[-1]) < outputs[..., None]
    rank = ((logits > drawn) | ((logits == drawn) & earlier)).sum(-1)
    return np.asarray(rank < _at_each_position(np.inf if top_k is None else top_k, rank.shape))


def _some_banned(rng: np.random.Generator, shape: Shape) -> Array:
    logits = rng.normal(size=shape)
    return np.where(logits < np.minimum(logits.max(-1, keepdims=True), 0), -np.inf, logits)


@spec(
    cases={
        "classes": st.integers(1, 6),
        "temperature": lambda rng, shape: rng.choice([1.0, 0.4, 2.5, 0.0], shape),
        "limited": choice(False, True),
        "top_k": lambda limited, rng, shape: rng.integers(1, 8, shape) if limited else None,
        "nucleus": choice(False, True),
        "top_p": lambda nucleus, rng, shape: (
            rng.choice([0.77, 0.31, 1.0], shape) if nucleus else None
        ),
    },
    raises={
        "`logits` has no classes": [lambda target: target(1.0), lambda target: target([[]])],
        "a number out of range": [
            lambda target: target([0.0], temperature=-1),
            lambda target: target([0.0], temperature=np.inf),
            lambda target: target([0.0], top_k=0),
            lambda target: target([0.0], top_k=1.5),
            lambda target: target([0.0], top_p=0),
            lambda target: target([0.0], top_p=90),
        ],
        "does not match the leading axes": [
            lambda target: target(np.zeros((2, 3)), temperature=np.ones(3)),
            lambda target: target(np.zeros((2, 3, 4)), top_k=[1, 1, 1]),
            lambda target: target(np.zeros((2, 3)), top_p=np.ones(3)),
        ],
        "`seed` is none of": lambda target: target([0.0], seed="7"),
        "has NaN": [
            lambda target: target([[0.0, np.nan]]),
            lambda target: target([[0.0, np.nan, 1.0]], top_k=1),
            lambda target: target([[-np.inf, -np.inf]]),
            lambda target: target([[0.0]], temperature=[-1.0]),
            lambda target: target([[0.0]], top_k=[0]),
            lambda target: target([[0.0]], top_k=[1.5]),
            lambda target: target([[0.0]], top_p=[1.5]),
        ],
    },
    hard={
        "Of equal logits": Hard(
            {"logits": lambda rng, shape: rng.integers(0, 2, shape), "classes": 6, "limited": True}
        ),
        "is never drawn": Hard({"logits": _some_banned, "classes": 6}),
    },
    bounded=["temperature", "top_p"],
    ensures={"the `top_k` largest logits": _among_the_top},
    gradient="none",
    random=True,
)
def sample_categorical(
    logits: Array,
    *,
    temperature: Array | float = 1.0,
    top_k: Array | int | None = None,
    top_p: Array | float | None = None,
    seed: int | None = None,
) -> Array:
    """Draws a class at each position, at a temperature and from the likeliest few.

    `probability = softmax(logits / temperature)`, over the `top_k` largest logits.

    Of equal logits, the one with the lower index counts as the larger. So exactly `top_k` classes
    are kept, and `top_k=1` and `temperature=0` both give the first maximum. A class whose logit is
    `-inf` is never drawn, and any whose logit is `inf` share all the probability.

    Args:
        logits: `Float[batch *positions classes]`, or `[classes]`. Unnormalized log-probabilities.
        temperature: `Float[#batch]`. One number, one for each example, or one for each position.
        top_k: `Int[#batch]`. How many classes to keep, given in the same ways. `None` keeps all,
            and so does any number from `classes` up. A Python number is the fastest: a tensor has
            all the classes sorted.
        top_p: `Float[#batch]`. Given in the same ways. Of the classes that `top_k` leaves, it keeps
            the fewest likeliest whose probabilities add up to this. `None` and 1 keep all.
        seed: A `keras.random.SeedGenerator`, which gives new samples at each call, or a whole
            number or an integer tensor of shape `[]` or `[2]`, which always give the same ones.
            All 64 bits of a seed count. `None` means Keras's global generator. Replicas draw
            different samples.

    Returns:
        `Int[batch *positions]`. The classes drawn, in int32.

    Raises:
        ValueError: If `logits` has no classes.
        ValueError: If `temperature`, `top_k` or `top_p` is a number out of range. The first must be
            finite and at least 0, the second whole and at least 1, and the third in (0, 1].
        ValueError: If `temperature`, `top_k` or `top_p` does not match the leading axes of
            `logits`.
        ValueError: If `seed` is none of the above.
        InvalidArgumentError: If a position has NaN in its `logits` or nothing but `-inf`, or an
            entry of `temperature`, `top_k` or `top_p` is out of range. Under XLA, that position
            gets -1.

    Examples:
        >>> sample_categorical([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]], temperature=0)
        [1, 0]
        >>> sample_categorical([[1.0, 3.0, 3.0], [-np.inf, -np.inf, 0.0]], top_k=[1, 3])
        [1, 2]
        >>> np.unique(sample_categorical(np.zeros((99, 5)), top_k=2, seed=0))
        [0, 1]
        >>> np.unique(sample_categorical(np.log([[0.2, 0.5, 0.3]] * 99), top_p=0.6, seed=0))
        [1, 2]
        >>> sample_categorical([9.0, np.inf], temperature=100)
        1

    References:
        Fan, Lewis and Dauphin, 2018, "Hierarchical Neural Story Generation", arXiv:1805.04833.
        Holtzman et al., 2019, "The Curious Case of Neural Text Degeneration", arXiv:1904.09751.
    """
    rng, positions = np.random.default_rng(seed), logits.shape[:-1]
    temperatures = _at_each_position(temperature, positions)
    limits = _at_each_position(logits.shape[-1] if top_k is None else top_k, positions)
    masses = _at_each_position(1 if top_p is None else top_p, positions)
    drawn = np.zeros(positions, int)
    for place in np.ndindex(positions):
        kept = np.argsort(-logits[place], kind="stable")[: limits[place]]
        scores = logits[place][kept]
        if temperatures[place] == 0:
            drawn[place] = kept[0]
            continue
        infinite = np.isposinf(scores)
        odds = infinite if infinite.any() else np.exp((scores - scores[0]) / temperatures[place])
        odds = odds * (np.cumsum(odds) - odds < masses[place] * odds.sum())
        drawn[place] = rng.choice(kept, p=odds / odds.sum())
    return drawn
