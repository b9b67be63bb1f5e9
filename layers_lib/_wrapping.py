"""What the layers that hold other layers have in common."""

from typing import Any

import keras
import tensorflow as tf

from layers_lib import _private


def with_mask(tensor: Any, mask: Any) -> Any:
    """Returns a copy of `tensor` that carries `mask`, or `tensor` itself if there is none."""
    if mask is None:
        return tensor
    copy = tf.identity(tensor)
    _private.set_mask(copy, mask)
    return copy


def mask_of(tensor: Any, mask: Any) -> Any:
    """Returns `mask`, or else that of `tensor`: Keras passes none to a call with more tensors."""
    return keras.tree.map_structure(_private.get_mask, tensor) if mask is None else mask


def first_mask(masks: Any) -> Any:
    """Returns the mask of a layer's first input, given that or a list with each input's."""
    return masks[0] if isinstance(masks, list | tuple) else masks


def unlinked(tensor: Any) -> Any:
    """Returns a `KerasTensor` like `tensor`, with its mask, that no layer has produced yet."""
    if tensor is None:
        return None
    fresh = keras.KerasTensor(tensor.shape, tensor.dtype, tensor.sparse, tensor.ragged)
    _private.set_mask(fresh, _private.get_mask(tensor))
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
