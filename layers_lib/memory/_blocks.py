"""What the stacks have in common."""

from collections.abc import Sequence
from typing import Any

import keras


def are_layers(values: Any) -> bool:
    """Whether `values` is a list or tuple of one or more Keras layers."""
    return (
        isinstance(values, Sequence)
        and len(values) > 0
        and all(isinstance(value, keras.Layer) for value in values)
    )
