"""Hands each keyword that a wrapper is given only to the inner layers that take it.

A wrapper that passes keywords on lists its layers in `_inner_layers()`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

# A model may give these to all its blocks, though only attention has a use for them.
_OF_ATTENTION = ("max_length", "positions", "segments", "attention_mask", "value", "value_mask")


def _takes(layer: Any, method: str, name: str) -> bool:
    if hasattr(type(layer), "_inner_layers"):
        return any(_takes(inner, method, name) for inner in layer._inner_layers())
    parameters = inspect.signature(getattr(layer, method, lambda: None)).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def taken_by(layer: Any, method: str, **keywords: Any) -> dict[str, Any]:
    """Returns those of `keywords` that the method of this name takes, and that are not `None`."""
    return {k: v for k, v in keywords.items() if v is not None and _takes(layer, method, k)}


def require_taken(wrapper: Any, method: str, keywords: Mapping[str, Any]) -> None:
    """Dropping a misspelt keyword would give a plausible result."""
    for name in keywords:
        if name not in _OF_ATTENTION and not _takes(wrapper, method, name):
            raise TypeError(
                f"No layer in {wrapper.name!r} takes `{name}` in its `{method}`. Check the "
                "spelling, or leave it out."
            )
