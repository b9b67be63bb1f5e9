"""What Keras attaches to tensors and metrics."""

from typing import Any

import keras

from layers_lib._backends.private_keras.lookup import Module

masking = Module("keras.src.backend.common.masking")


def get_mask(tensor: Any) -> Any:
    """Returns the Keras mask attached to `tensor`, or `None`."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attaches a Keras mask to `tensor`; `None` removes it."""
    masking.set_keras_mask(tensor, mask)


def get_logits(tensor: Any) -> Any:
    """Returns what a softmax or a sigmoid made `tensor` from, which Keras's losses use instead."""
    return getattr(tensor, "_keras_logits", None) if keras.ops.is_tensor(tensor) else None


def set_logits(tensor: Any, logits: Any) -> None:
    if logits is not None:
        tensor._keras_logits = logits


def mark_lower_is_better(metric: Any) -> None:
    """Tells callbacks in `mode="auto"` which way `metric` improves."""
    metric._direction = "down"
