"""Hands each keyword that a wrapper is given only to the inner layers that take it.

A wrapper that passes keywords on lists its layers in `_inner_layers()`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from layers_lib._backends.private_keras.models import functional_graph, parts
from layers_lib._core.dtypes import dtype_of
from layers_lib._core.shapes import shape_of

_OF_ONE_SEQUENCE = ("positions", "segments")
_OF_TWO_SEQUENCES = ("value", "value_mask", "attention_mask")
# What these hide would leak through any attention that they do not reach.
_NEEDED = (*_OF_ONE_SEQUENCE, "attention_mask")
# A decoder may give these to all its blocks, though only attention has a use for them.
_OF_ATTENTION = (*_OF_ONE_SEQUENCE, *_OF_TWO_SEQUENCES)


def _leaves(layer: Any) -> list[Any]:
    if not hasattr(type(layer), "_inner_layers"):
        return [layer]
    return [leaf for inner in layer._inner_layers() for leaf in _leaves(inner)]


def _parameters(layer: Any, method: str) -> Any:
    return inspect.signature(getattr(layer, method, lambda: None)).parameters


def _takes(layer: Any, method: str, name: str) -> bool:
    """A functional or Sequential model accepts any keyword, and gives it to none of its layers."""

    def takes(leaf: Any) -> bool:
        parameters = _parameters(leaf, method)
        is_graph = isinstance(leaf, keras.Sequential) or functional_graph(leaf) is not None
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return name in parameters or (takes_any and not is_graph)

    return any(map(takes, _leaves(layer)))


def _attends(layer: Any) -> bool:
    names = _parameters(layer, "call").keys()
    return {"query", "value"} <= names or hasattr(layer, "_is_self_attention")


def _is_self_attention(layer: Any) -> bool:
    return getattr(layer, "_is_self_attention", False)


def _is_cross_attention(leaf: Any, method: str) -> bool:
    """Whether a leaf that is given `value` has no attention over its own sequence."""
    attentions = [part for part in parts(leaf) if _attends(part)]
    is_alone = len(attentions) == 1 and not _is_self_attention(attentions[0])
    return is_alone and _takes(leaf, method, "value")


def _require_reach(leaf: Any, method: str, name: str) -> None:
    for part in () if _takes(leaf, method, name) else parts(leaf):
        if name in _parameters(part, "call") or (name == "segments" and _attends(part)):
            raise TypeError(
                f"`{name}` cannot reach {part.name!r}, since {leaf.name!r} does not take it in its "
                f"`{method}`. Pass it on there, or use `Attention` in a `RecomputeStack`."
            )


def require_reach(layer: Any, method: str, keywords: Mapping[str, Any]) -> None:
    """Refuses a keyword that some attention needs, and that a layer around it would swallow."""
    needed = [name for name in _NEEDED if keywords.get(name) is not None]
    has_value = keywords.get("value") is not None
    for leaf in _leaves(layer) if needed else ():
        is_cross = has_value and _is_cross_attention(leaf, method)
        for name in needed:
            if not (is_cross and name in _OF_ONE_SEQUENCE):
                _require_reach(leaf, method, name)


def require_value_reach(layer: Any, method: str, keywords: Mapping[str, Any]) -> None:
    """Refuses a `value` that no cross-attention gets: a hidden one would attend to its inputs."""
    if keywords.get("value") is not None and "value" not in for_a_block(layer, method, keywords):
        for leaf in _leaves(layer):
            _require_reach(leaf, method, "value")


def taken_by(layer: Any, method: str, **keywords: Any) -> dict[str, Any]:
    """Returns those of `keywords` that the method of this name takes, and that are not `None`."""
    require_reach(layer, method, keywords)
    return {k: v for k, v in keywords.items() if v is not None and _takes(layer, method, k)}


def for_a_block(block: Any, method: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Like `taken_by`, in a stack that may hold both self-attention and cross-attention.

    A block with several leaves is a stack too, and chooses again among what any of them gets.
    """
    chosen: dict[str, Any] = {}
    for leaf in _leaves(block):
        others: tuple[str, ...] = ()
        if keywords.get("value") is not None and _attends(leaf):
            others = _OF_TWO_SEQUENCES if _is_self_attention(leaf) else _OF_ONE_SEQUENCE
        chosen |= taken_by(leaf, method, **{k: v for k, v in keywords.items() if k not in others})
    return chosen


def require_taken(wrapper: Any, method: str, keywords: Mapping[str, Any]) -> None:
    """Dropping a misspelt keyword would give a plausible result."""
    require_value_reach(wrapper, method, keywords)
    for name in keywords:
        if name not in _OF_ATTENTION and not _takes(wrapper, method, name):
            raise TypeError(
                f"No layer in {wrapper.name!r} takes `{name}` in its `{method}`. Check the "
                "spelling, or leave it out."
            )


class BuiltWithKeywords(keras.Layer):
    """Keeps the further keywords of a first call for `build`, which Keras does not tell of them."""

    _first_keywords: Callable[[], dict[str, Any]] = dict

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built:
            others = {k: v for k, v in kwargs.items() if k not in ("inputs", "mask", "training")}
            symbolic = dict(keras.tree.map_structure(_symbolic, others))
            self._first_keywords = lambda: symbolic  # Hidden from Keras's tracking.
        return super().__call__(*args, **kwargs)

    def _take_first_keywords(self) -> dict[str, Any]:
        keywords, self._first_keywords = self._first_keywords(), dict
        return keywords


def _symbolic(value: Any) -> Any:
    if keras.ops.is_tensor(value) or isinstance(value, np.ndarray | keras.KerasTensor):
        return keras.KerasTensor(shape_of(value), dtype_of(value))
    return value
