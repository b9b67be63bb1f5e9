"""Random numbers as functions of a seed, which are right when compiled and when recomputed.

They differ between replicas. A seed has 64 bits, which are hashed into the 32 of each word that
every backend reads.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from layers_lib._backends import backend, specialized
from layers_lib._core.arguments import whole_number
from layers_lib._core.dtypes import dtype_of, is_integer
from layers_lib._core.shapes import shape_of
from layers_lib._core.tensors import constant

# Any two odd numbers with no pattern in their bits: the fractions of sqrt(2) and sqrt(3).
_SPREADERS = np.array([0x6A09E667F3BCC909, 0xBB67AE8584CAA73B], np.uint64).view(np.int64)


def seed_generator(seed: int | None) -> keras.random.SeedGenerator:
    """Returns a generator for any 64-bit seed. Only TensorFlow's holds that many bits itself."""
    if seed is not None and backend.name != "tensorflow" and not 0 <= seed < 2**31:
        seed = np.random.SeedSequence(seed % 2**64).generate_state(1).item() >> 1
    return keras.random.SeedGenerator(seed)


@specialized("noise")
def uniform(shape: Sequence[Any], seed: Any, dtype: str = "float32") -> Any:
    """Draws from [0, 1). `seed` is as users may give it; a generator advances."""
    return backend.noise.floats(shape, seed_pair(seed), dtype)


@specialized("noise")
def whole_numbers(shape: Sequence[Any], seed: Any) -> Any:
    """Draws int32 values that are not negative."""
    return backend.noise.integers(shape, seed_pair(seed))


def open_uniform(shape: Sequence[Any], seed: Any, dtype: str) -> Any:
    """Draws from (0, 1), without the ends, where logarithms would be infinite."""
    margin = float(np.finfo(dtype).eps) / 2
    return ops.minimum(uniform(shape, seed, dtype) + margin, constant(1 - margin, dtype))


def seed_pair(seed: Any) -> Any:
    """Turns the `seed` argument of a random function into two int32 words."""
    given = seed
    if seed is None:
        seed = keras.random.randint([2], 0, 2**31 - 1)
    elif isinstance(seed, keras.random.SeedGenerator):
        seed = seed.next()
    elif isinstance(seed, numbers.Real):
        seed = np.int64(whole_number("seed", seed, minimum=-(2**63), maximum=2**63 - 1))
    seed = seed.value if isinstance(seed, keras.Variable) else seed
    seed = key_data(seed) if ops.is_tensor(seed) else np.asarray(seed)
    if not is_integer(seed) or shape_of(seed) not in ((), (2,)):
        raise ValueError(
            "`seed` must be None, a whole number, a `keras.random.SeedGenerator` or an integer "
            f"tensor of shape [] or [2]. Received: seed={given!r}"
        )
    known = seed if isinstance(seed, np.ndarray) else backend.tensors.known_value(seed)
    if known is not None:  # Spares eager mode the ops.
        pair = known if known.ndim else np.stack([known, np.zeros_like(known)])
        return _narrowed(pair.astype(np.int64), np) if pair.itemsize == 8 else pair.astype(np.int32)
    pair = seed if shape_of(seed) else ops.stack([seed, ops.zeros_like(seed)])
    if dtype_of(pair).endswith("64"):
        return _narrowed(ops.cast(pair, "int64"), ops)
    return ops.cast(pair, "int32")


@specialized("noise")
def key_data(seed: Any) -> Any:
    """Returns the integers of a backend's own kind of key."""
    return seed


def _narrowed(pair: Any, library: Any) -> Any:
    """Hashes an int64 pair into an int32 one, in NumPy or `ops`. One that fits stays as it is."""
    half, whole, places = np.int64(2**31), np.int64(2**32), np.array([1, 2**32], np.int64)
    spread = library.sum((pair + half) // whole * _SPREADERS, keepdims=True)
    hashed = pair + spread // places
    return hashed.astype(np.int32) if library is np else ops.cast(hashed, "int32")
