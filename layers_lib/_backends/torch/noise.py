"""Random numbers from a generator of their own, which leaves PyTorch's global one alone."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from layers_lib._backends.torch import replicas


def uniform(plain: Callable[..., Any], *arguments: Any) -> Any:
    """`torch.compile` cannot trace a generator, or read the seed for one."""
    return torch.compiler.disable(plain)(*arguments)


whole_numbers = uniform


def floats(shape: Any, pair: Any, dtype: str) -> Any:
    return torch.rand(tuple(shape), dtype=getattr(torch, dtype), **_source(pair))


def integers(shape: Any, pair: Any) -> Any:
    return torch.randint(2**31 - 1, tuple(shape), dtype=torch.int32, **_source(pair))


def _source(pair: Any) -> dict[str, Any]:
    device = keras.ops.zeros(()).device
    if device.type == "meta":
        return {"device": device}
    # Keras adds the two words, so that one layer's next draw is the last of the next seed's.
    words = [*(word % 2**32 for word in pair.tolist()), replicas.rank()]
    seed = np.random.SeedSequence(words).generate_state(1, np.uint64).item()
    return {"device": device, "generator": torch.Generator(device).manual_seed(seed)}
