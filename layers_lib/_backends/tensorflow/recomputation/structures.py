"""Finds the tensors in a block's arguments and outputs, with what Keras reads off them."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_lib._backends.private_keras.attachments import (
    get_logits,
    get_mask,
    set_logits,
    set_mask,
)
from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.recomputation.gradients import is_differentiable
from layers_lib._core.structures import map_leaves

_TENSOR = object()  # Marks a tensor's place among the leaves of the arguments.

# In a graph, Keras's cross entropies look behind these ops for the logits.
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


def _activation(tensor: Any) -> str | None:
    """Returns the type of the op whose input Keras would take for the logits of `tensor`."""
    is_bare = tf.is_symbolic_tensor(tensor) and get_logits(tensor) is None
    return tensor.op.type if is_bare and tensor.op.type in _ACTIVATIONS else None


class Arguments:
    """A call's arguments without their dense tensors, which the caller holds or reconstructs."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        leaves, tensors = tf.nest.flatten((args, kwargs)), tensor_arguments(args, kwargs)
        places = {id(x): place for place, x in enumerate(tensors)}
        self._structure = tf.nest.map_structure(lambda _: None, (args, kwargs))
        self._leaves = [_kept(leaf) for leaf in leaves]
        self._places = [places[id(leaf)] for leaf in leaves if _is_dense(leaf)]
        self._masks = [get_mask(x) for x in tensors]
        self._logits = [get_logits(x) for x in tensors]  # If used, they are closures.
        self._activations = {
            place: (kind, places[id(tensors[place].op.inputs[0])])
            for place in self._places
            if (kind := _activation(tensors[place]))
        }

    def callables(self) -> list[Any]:
        """Returns the functions and layers among the arguments."""
        return [leaf for leaf in self._leaves if callable(leaf)]

    def dressed(self, copies: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Returns tensors that Keras cannot tell from the first call's, and their masks.

        The masks are copies too, which belong to this pass's graph, where a second-order gradient
        can reach them.
        """
        tensors = list(copies)
        for place, (kind, logits) in self._activations.items():
            tensors[place] = _ACTIVATIONS[kind](copies[logits])
            private.record_as_copy(tensors[place], copies[place])
        masks = [None if mask is None else tf.identity(mask) for mask in self._masks]
        for tensor, mask, logits in zip(tensors, masks, self._logits, strict=True):
            set_mask(tensor, mask)
            set_logits(tensor, logits)
        return tensors, [mask for mask in masks if mask is not None]

    def filled(self, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """Returns `args` and `kwargs`, with these tensors in the place of `tensor_arguments`."""
        given = (tensors[place] for place in self._places)
        leaves = [next(given) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = tf.nest.pack_sequence_as(self._structure, leaves)
        return args, kwargs


def tensor_arguments(args: Any, kwargs: Any) -> list[Any]:
    """Returns the distinct dense tensors among the arguments, and the logits behind them.

    Other tensors count as closures.
    """
    tensors = [leaf for leaf in tf.nest.flatten((args, kwargs)) if _is_dense(leaf)]
    tensors += [x.op.inputs[0] for x in tensors if _activation(x)]
    return list({id(x): x for x in tensors}.values())


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype != tf.resource


def _kept(leaf: Any) -> Any:
    if _is_dense(leaf):
        return _TENSOR
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class Outputs:
    """What a block returned.

    Attributes:
        value: The same, with variables read.
        tensors: Its differentiable tensors, each followed by or replaced by its logits if asked.
        activations: For each of those, the op that is to be applied to it again, or `None`.
    """

    def __init__(self, value: Any, *, with_logits: bool) -> None:
        self._with_logits = with_logits
        self.value = _map_leaves(_read, value)
        self.tensors: list[Any] = []
        self.activations: list[str | None] = []
        _map_leaves(self._collect, self.value)

    def _collect(self, leaf: Any) -> Any:
        parts = filter(is_differentiable, tf.nest.flatten(leaf, expand_composites=True))
        kind, logits = self._behind(leaf)
        found = [leaf.op.inputs[0]] if kind else [*parts, *([] if logits is None else [logits])]
        self.tensors += found
        self.activations += [kind] * len(found)
        return leaf

    def _behind(self, leaf: Any) -> tuple[str | None, Any]:
        return (_activation(leaf), get_logits(leaf)) if self._with_logits else (None, None)

    def replaced(self, given: Iterator[Any]) -> Any:
        """Returns `value` with the next of `given` in place of each of `tensors`."""

        def replace(old: Any) -> Any:
            parts = tf.nest.flatten(old, expand_composites=True)
            if not any(map(is_differentiable, parts)):
                return old
            parts = [next(given) if is_differentiable(part) else part for part in parts]
            new = tf.nest.pack_sequence_as(old, parts, expand_composites=True)
            kind, logits = self._behind(old)
            if kind:
                new = _ACTIVATIONS[kind](new)
            if logits is not None:
                set_logits(new, next(given))
            if tf.is_tensor(old):
                set_mask(new, get_mask(old))
            return new

        return _map_leaves(replace, self.value)


def _read(leaf: Any) -> Any:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, keras.Variable | tf.Variable) else leaf


def _map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    return map_leaves(change, value, tf.nest, _is_data)


def _is_data(leaf: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)
    return is_dataclass or isinstance(leaf, types.SimpleNamespace)
