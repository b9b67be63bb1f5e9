"""Hands each keyword that a wrapper is given only to the inner layers that take it.

A wrapper that passes keywords on lists its layers in `_inner_layers()`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from layers_lib._backends.private_keras.models import functional_graph, parts
from layers_lib._core.dtypes import dtype_of
from layers_lib._core.shapes import shape_of

# What these hide would leak through any attention that they do not reach.
_NEEDED = ("positions", "segments", "attention_mask")
# A decoder may give these to all its blocks, though only attention has a use for them.
_OF_ATTENTION = (*_NEEDED, "value", "value_mask")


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


def taken_by(layer: Any, method: str, **keywords: Any) -> dict[str, Any]:
    """Returns those of `keywords` that the method of this name takes, and that are not `None`."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for leaf in _leaves(layer):
        for name in (name for name in _NEEDED if name in given and not _takes(leaf, method, name)):
            if holders := [part for part in parts(leaf) if name in _parameters(part, "call")]:
                raise TypeError(
                    f"`{name}` cannot reach {holders[0].name!r}, since {leaf.name!r} does not take "
                    f"it in its `{method}`. Pass it on there, or use a `RecomputeStack`."
                )
    return {name: value for name, value in given.items() if _takes(layer, method, name)}


def for_a_block(block: Any, method: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Like `taken_by`, in a stack that may hold both self-attention and cross-attention."""
    if keywords.get("value") is not None:
        is_self = any(getattr(leaf, "_is_self_attention", False) for leaf in _leaves(block))
        others = ("value", "value_mask", "attention_mask") if is_self else ("positions", "segments")
        is_cross = not is_self and _takes(block, method, "value")
        keywords = {
            k: v for k, v in keywords.items() if not (k in others and (is_self or is_cross))
        }
    return taken_by(block, method, **keywords)


def require_taken(wrapper: Any, method: str, keywords: Mapping[str, Any]) -> None:
    """Dropping a misspelt keyword would give a plausible result."""
    for name in keywords:
        if name not in _OF_ATTENTION and not _takes(wrapper, method, name):
            raise TypeError(
                f"No layer in {wrapper.name!r} takes `{name}` in its `{method}`. Check the "
                "spelling, or leave it out."
            )


def symbolic_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the further keywords of a first call, for a `build`, which Keras does not tell."""

    def symbolic(value: Any) -> Any:
        if keras.ops.is_tensor(value) or isinstance(value, np.ndarray | keras.KerasTensor):
            return keras.KerasTensor(shape_of(value), dtype_of(value))
        return value

    others = {k: v for k, v in keywords.items() if k not in ("inputs", "mask", "training")}
    return dict(keras.tree.map_structure(symbolic, others))
