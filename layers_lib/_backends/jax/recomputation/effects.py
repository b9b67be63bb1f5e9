"""Carries out of a block's trace all that outlives it: outputs, masks, updates and losses."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from layers_lib._backends.private_keras.attachments import get_mask, set_mask
from layers_lib._backends.private_keras.calls import forget_loss, layer_adding_loss, on_layer_calls
from layers_lib._core.structures import map_leaves


class _Deferring(keras.StatelessScope):
    """Reads variables as the caller does, and holds back assignments and losses."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.assigned: dict[int, Any] = {}
        self.added: list[tuple[Any, Any]] = []

    def get_current_value(self, variable: Any) -> Any:
        if id(variable) in self.assigned or self.original_scope is None:
            return super().get_current_value(variable)
        return self.original_scope.get_current_value(variable)

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.assigned[id(update[0])] = update[0]

    def add_loss(self, loss: Any) -> None:
        super().add_loss(loss)
        self.added.append((layer_adding_loss(), loss))


class Effects:
    """One call of a block: `run` inside a trace, and then `assign` and `finish` outside it."""

    def run(self, fn: Callable[[], Any]) -> tuple[list[Any], list[Any]]:
        """Returns the new values of the variables that `fn` assigns, and its other tracers."""
        before: dict[int, tuple[Any, dict[Any, Any]]] = {}

        def note(layer: Any) -> None:
            if isinstance(layer, keras.Layer) and id(vars(layer)) not in before:
                public = (value for name, value in vars(layer).items() if name[0] != "_")
                for holder in (vars(layer), *(x for x in public if isinstance(x, list | dict))):
                    before.setdefault(id(holder), (holder, _entries(holder)))

        with on_layer_calls(note), _Deferring() as scope:
            self._outputs = _mapped(_read, fn())
        for layer, loss in scope.added:
            forget_loss(layer, loss)
        self.variables = list(scope.assigned.values())
        self._losses = [pair for pair in scope.added if any(pair[1] is x for x in scope.losses)]
        self._stored = [
            (holder, key, value)
            for holder, old in before.values()
            for key, value in _entries(holder).items()
            if value is not old.get(key) and _tracers(value)
        ]
        found = _tracers([self._outputs, *(each[-1] for each in (*self._losses, *self._stored))])
        self._left = _tracers([found, [get_mask(x) for x in found]])
        return [scope.get_current_value(v) for v in self.variables], self._left

    def assign(self, values: Sequence[Any]) -> None:
        with keras.StatelessScope():  # As it ends, Keras initializes what the block has built.
            pass
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)

    def finish(self, values: Sequence[Any]) -> Any:
        """Returns the outputs and leaves the rest, with `values` in place of the tracers."""
        new = dict(zip(map(id, self._left), values, strict=True))

        def replaced(value: Any) -> Any:
            return _mapped(lambda leaf: new.get(id(leaf), leaf), value)

        for old in self._left:
            set_mask(new[id(old)], replaced(get_mask(old)))
        for layer, loss in self._losses:
            layer.add_loss(replaced(loss))
        for holder, key, value in self._stored:
            holder[key] = replaced(value)
        return replaced(self._outputs)


def _entries(holder: Any) -> dict[Any, Any]:
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


def _read(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, keras.Variable) else leaf


def _tracers(value: Any) -> list[Any]:
    found: dict[int, Any] = {}
    _mapped(lambda x: found.setdefault(id(x), x) if isinstance(x, jax.core.Tracer) else x, value)
    return list(found.values())


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return map_leaves(change, value, keras.tree, _is_data)


def _is_data(leaf: Any) -> bool:
    return not (callable(leaf) or isinstance(leaf, jax.Array | keras.Variable | types.ModuleType))
