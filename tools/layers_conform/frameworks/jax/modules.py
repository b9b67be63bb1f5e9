"""Flax NNX and Equinox modules as trees of arrays. Neither is imported unless its user has."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import jax

# Calls a module with further keywords.
Invoke = Callable[..., Any]


class Library(Protocol):
    def split(self, module: Any) -> Any:
        """Returns a tree of all that the module holds."""

    def merge(self, tree: Any) -> Any:
        """Returns the module."""

    def in_mode(self, tree: Any, training: bool) -> Any:
        """Returns the module, set for training or for inference."""

    def trainable(self, tree: Any) -> set[str]:
        """The names of the leaves that get gradients, if they are floats."""

    def call(self, tree: Any, training: bool, invoke: Invoke) -> tuple[Any, Any]:
        """Returns the outputs, and the tree after the call."""

    def source(self, values: dict[str, str], training: bool) -> list[str]:
        """Python that gives `layer` these values and this mode."""


def name_of(path: Any) -> str:
    """The attributes that lead to a leaf of a tree, as in `dense.kernel`."""
    return jax.tree_util.keystr(path[1:], simple=True, separator=".").removesuffix(".value")


def _attribute(name: str) -> str:
    return "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in name.split("."))


class _Nnx:
    def __init__(self, nnx: Any) -> None:
        self._nnx = nnx

    def split(self, module: Any) -> Any:
        return self._nnx.split(module)

    def merge(self, tree: Any) -> Any:
        return self._nnx.merge(*tree, copy=True)

    def trainable(self, tree: Any) -> set[str]:
        parameters = (None, self._nnx.filter_state(tree[1], self._nnx.Param))
        return {name_of(path) for path, _ in jax.tree.leaves_with_path(parameters)}

    def in_mode(self, tree: Any, training: bool) -> Any:
        module = self.merge(tree)
        (module.train if training else module.eval)()
        return module

    def call(self, tree: Any, training: bool, invoke: Invoke) -> tuple[Any, Any]:
        module = self.in_mode(tree, training)
        return invoke(module), self.split(module)

    def source(self, values: dict[str, str], training: bool) -> list[str]:
        lines = [f"layer{_attribute(name)}.set_value({value})" for name, value in values.items()]
        return ["from flax import nnx", *lines, "layer.train()" if training else "layer.eval()"]


class _Equinox:
    """The tree is the module and its `eqx.nn.State`."""

    def __init__(self, equinox: Any) -> None:
        self._eqx = equinox

    def split(self, module: Any) -> Any:
        return self._eqx.nn.make_with_state(lambda: module)()

    def merge(self, tree: Any) -> Any:
        return tree[0]

    def trainable(self, tree: Any) -> set[str]:
        return {name_of(path) for path, _ in jax.tree.leaves_with_path(tree[:1])}

    def in_mode(self, tree: Any, training: bool) -> Any:
        return self._eqx.nn.inference_mode(tree[0], not training)

    def call(self, tree: Any, training: bool, invoke: Invoke) -> tuple[Any, Any]:
        (module, state), ready = tree, self.in_mode(tree, training)
        # A call uses its state up, so it gets a copy.
        if not jax.tree.leaves(state):
            return invoke(ready), tree
        outputs, state = invoke(ready, state=jax.tree.map(lambda leaf: leaf, state))
        return outputs, (module, state)

    def source(self, values: dict[str, str], training: bool) -> list[str]:
        lines = [
            f"layer = eqx.tree_at(lambda m: m{_attribute(name)}, layer, {value})"
            for name, value in values.items()
        ]
        return [
            "import equinox as eqx",
            *lines,
            f"layer = eqx.nn.inference_mode(layer, {not training})",
        ]


def library_of(value: Any) -> Library | None:
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and isinstance(value, nnx.Module):
        return _Nnx(nnx)
    return _Equinox(equinox) if equinox and isinstance(value, equinox.Module) else None
