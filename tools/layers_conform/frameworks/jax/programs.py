"""`jax.jit` for trees that hold more than arrays, compiling no program twice.

Checks set a target up anew for each case, and JAX would compile it again each time.
"""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from layers_conform.frameworks.jax.haste import in_haste

_MOST_KEPT = 256
_COMPILED: collections.OrderedDict[tuple[str, Any, bool], Any] = collections.OrderedDict()


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def split(tree: Any) -> tuple[list[Any], Any]:
    """Returns a tree's arrays, and all else of it."""
    leaves, structure = jax.tree.flatten(tree)
    others = [None if _is_array(leaf) else leaf for leaf in leaves]
    return [leaf for leaf in leaves if _is_array(leaf)], (structure, others)


def joined(arrays: list[Any], rest: Any) -> Any:
    remaining = iter(arrays)
    return jax.tree.unflatten(rest[0], [next(remaining) if x is None else x for x in rest[1]])


def _compiled(function: Callable[..., Any], arrays: Any, optimized: bool) -> Any:
    lowered = jax.jit(function, keep_unused=True).lower(*arrays)
    key = lowered.as_text(), jax.config.jax_default_device, optimized
    with in_haste(False) if optimized else contextlib.nullcontext():
        if "callback" in key[0]:  # The text does not say which Python function it calls.
            return lowered.compile()
        _COMPILED[key] = _COMPILED.pop(key, None) or lowered.compile()
    if len(_COMPILED) > _MOST_KEPT:
        _COMPILED.popitem(last=False)
    return _COMPILED[key]


class Jitted:
    """Traces `function` once for each `variant()` and each form of its arguments.

    Only an `optimized` program is sure to be compiled as a user's would be.
    """

    def __init__(
        self, function: Callable[..., Any], variant: Callable[[], Any], *, optimized: bool
    ) -> None:
        self._function, self._variant, self._optimized = function, variant, optimized
        self._programs: list[tuple[Any, Any, Any]] = []

    def __call__(self, *args: Any) -> Any:
        arrays, rest = split(args)
        form = [(array.shape, array.dtype) for array in arrays], self._variant(), rest
        for known, program, results in self._programs:
            if known == form:
                return joined(program(*arrays), results)
        results = []

        def flat(*given: Any) -> list[Any]:
            found, results[:] = split(self._function(*joined(list(given), rest)))
            return found

        program = _compiled(flat, arrays, self._optimized)
        self._programs.append((form, program, results))
        return joined(program(*arrays), results)
