"""Maps over the leaves of what a block returns, those inside objects included."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any


def map_leaves(
    change: Callable[[Any], Any], value: Any, *, tree: Any, fields: Callable[[Any], dict[str, Any]]
) -> Any:
    """Like `tree.map_structure`, and copies an object whose `fields` change."""

    def visit(within: tuple[int, ...], leaf: Any) -> Any:
        if id(leaf) in within or not (before := fields(leaf)):
            return change(leaf)
        after = tree.map_structure(functools.partial(visit, (*within, id(leaf))), before)
        if all(a is b for a, b in zip(*map(tree.flatten, (before, after)), strict=True)):
            return leaf
        twin = copy.copy(leaf)
        for name, field in after.items():
            object.__setattr__(twin, name, field)  # A dataclass may be frozen.
        return twin

    return tree.map_structure(functools.partial(visit, ()), value)


def dataclass_fields(instance: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(instance))
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}
