"""What replicas share without meaning to, when they take turns to run the same layers."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from layers_lib._backends.private_keras.calls import losses_kept


@contextlib.contextmanager
def own_results_kept() -> Iterator[None]:
    """Keeps the added losses and the tensors on every layer while other replicas run.

    A layer has one list of losses for all replicas, which each clears as it calls the model. A loss
    is not told which model that was, and Keras keeps no list of layers, so Python's is searched.
    """
    classes = set(_subclasses(keras.Layer))
    objects = gc.get_objects()
    found = itertools.compress(objects, map(classes.__contains__, map(type, objects)))
    layers = [each for each in found if "supports_jit" in vars(each)]  # Its `__init__` has run.
    del objects, found
    tensors = [
        {name: x for name, x in vars(layer).items() if issubclass(type(x), tf.Tensor)}
        for layer in layers
    ]
    with losses_kept(layers):
        yield
    for layer, own in zip(layers, tensors, strict=True):
        vars(layer).update(own)


def _subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _subclasses(subclass)
