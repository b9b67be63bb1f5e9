"""What the layers that hold other layers have in common."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from layers_lib._backends.private_keras.attachments import get_mask, set_mask


def unlinked(tensor: Any) -> Any:
    """Returns a `KerasTensor` like `tensor`, with its mask, that no layer has produced yet."""
    if tensor is None:
        return None
    fresh = keras.KerasTensor(tensor.shape, tensor.dtype, tensor.sparse, tensor.ragged)
    set_mask(fresh, get_mask(tensor))
    return fresh


def inherited_policy(layer: Any, dtype: Any) -> Any:
    """Returns the policy for a wrapper that was given `dtype`: that of `layer`, unquantized."""
    policy = own = layer.dtype_policy
    if policy.quantization_mode is not None:  # Keras would look for a quantized `call` of ours.
        own = keras.dtype_policies.get(policy.name.rpartition("_from_")[2])
    given = own if dtype is None else keras.dtype_policies.get(dtype)
    if given.name not in (policy.name, own.name):
        raise ValueError(
            "Give `dtype` to `layer` itself, not to its wrapper. Received: "
            f"dtype={given.name!r}, around a layer in {policy.name!r}"
        )
    return own


def require_built(layer: Any) -> None:
    if not layer.built:
        raise ValueError(f"Layer {layer.name!r} is not built. Get `state` from `initial_state`.")


def require_decoder(what: str, layer: Any) -> None:
    if not (hasattr(layer, "initial_state") and hasattr(layer, "step")):
        raise ValueError(
            f"Decoding needs {what} to have `initial_state` and `step`, as a causal `Conv` does. "
            f"Apply a layer that treats each step alone by itself. Received: {layer}"
        )


@contextlib.contextmanager
def method_replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method, and then leaves it as it was."""
    own = vars(owner).get(name)
    vars(owner)[name] = method
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own
