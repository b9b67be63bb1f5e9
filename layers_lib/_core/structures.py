"""Walks what a block returns: nested containers, and objects of plain data among them."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any


def map_leaves(
    change: Callable[[Any], Any],
    value: Any,
    tree: Any,
    is_data: Callable[[Any], bool],
    within: tuple[int, ...] = (),
) -> Any:
    """Like `tree.map_structure`. An object that `is_data` is copied, if its fields change."""

    def visit(leaf: Any) -> Any:
        if id(leaf) in within or not (is_data(leaf) and (before := _fields(leaf))):
            return change(leaf)
        after = map_leaves(change, before, tree, is_data, (*within, id(leaf)))
        if all(a is b for a, b in zip(*map(tree.flatten, (before, after)), strict=True)):
            return leaf
        twin = copy.copy(leaf)
        for name, field in after.items():
            object.__setattr__(twin, name, field)  # A dataclass may be frozen.
        return twin

    return tree.map_structure(visit, value)


def _fields(leaf: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(leaf):
        return dict(getattr(leaf, "__dict__", {}))
    names = (field.name for field in dataclasses.fields(leaf))
    return {name: getattr(leaf, name) for name in names if hasattr(leaf, name)}
