"""Every use of private TensorFlow or Keras API. `tests/library/test_private.py` pins each one."""

from typing import Any

from keras.src.backend.common import masking


def get_mask(tensor: Any) -> Any:
    """Returns the Keras mask attached to `tensor`, or `None`."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attaches a Keras mask to `tensor`; `None` removes it."""
    masking.set_keras_mask(tensor, mask)
