"""Compiled models that the other backends can load."""

import contextlib

import keras

from layers_lib._backends.private_keras.files import store_as
from layers_lib._backends.private_keras.lookup import MovedError


def store_optimizers_by_public_names() -> None:
    """Keras makes most optimizers as subclasses that run on PyTorch alone, and would store those.

    The public class has the same variables, and turns into the subclass again on PyTorch.
    """
    with contextlib.suppress(MovedError):  # Then files stay as Keras writes them.
        for public in vars(keras.optimizers).values():
            if keras.Optimizer in getattr(public, "__mro__", ()):
                store_as(type(public.__new__(public)), public)
