"""Scopes that stand between a block and its Keras variables, so that it can run twice."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from layers_lib._backends.private_keras.calls import (
    backing_variable,
    forget_loss,
    in_build,
    initialize_new_variables,
    layer_adding_loss,
    write_through,
)
from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.recomputation.activity import Activity
from layers_lib._backends.tensorflow.recomputation.gradients import after
from layers_lib._core.replay import changed_between_passes, refusal


@tf.custom_gradient
def _overwritten(old: Any, new: Any) -> Any:
    """Returns `new`, whose gradient goes to `old`, as that of an assigned variable does."""
    return tf.identity(new), lambda gradient: (gradient, None)


class _Scope(keras.StatelessScope):
    """Serves reads from snapshots and holds writes back.

    Attributes:
        variables: Each variable used, by `id`, in order of first use.
        snapshots: The value that each had before the block.
        writes: The last value assigned to each that was assigned.
        added_losses: `(layer, loss)` for each call of `add_loss`.
    """

    def __init__(self, activity: Activity) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self._activity = activity
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self.variables: dict[int, Any] = {}
        self.snapshots: dict[int, Any] = {}
        self.writes: dict[int, Any] = {}
        self.added_losses: list[tuple[Any, Any]] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for layer, loss in self.added_losses:
            forget_loss(layer, loss)

    def _snapshot(self, variable: Any) -> Any:
        raise NotImplementedError

    def _outer_value(self, variable: Any) -> Any:
        outer = self.original_scope
        return None if outer is None else outer.get_current_value(variable)

    def _is_own_graph(self, *, or_control_flow: bool = False) -> bool:
        if self._graph is None or tf.executing_eagerly():
            return self._graph is None and tf.executing_eagerly()
        graph = tf.compat.v1.get_default_graph()
        while or_control_flow and graph not in (self._graph, None):
            graph = private.enclosing_graph(graph)
        return graph is self._graph

    def _first_value(self, variable: Any) -> Any:
        if id(variable) not in self.snapshots:
            home = contextlib.nullcontext() if self._graph is None else self._graph.as_default()
            with home, self._activity.ignoring():
                self.snapshots[id(variable)] = self._snapshot(variable)
            self.variables[id(variable)] = variable
            self._activity.name(self.snapshots[id(variable)], "variable", id(variable))
        return self.snapshots[id(variable)]

    def get_current_value(self, variable: Any) -> Any:
        if not self._is_own_graph(or_control_flow=True):
            # A `tf.function` outlives this pass, so it must capture the variable, not a snapshot.
            return self._outer_value(variable)
        first = self._first_value(variable)
        if id(variable) in self.writes:
            return _overwritten(first, self.writes[id(variable)])
        return first

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, value = update
        if not self._is_own_graph():
            raise refusal(
                f"assigns `{variable.path}` inside `tf.cond`, a TensorFlow loop or a `tf.function`",
                "Move the assignment, or the random layer that makes it, out of there.",
            )
        self._first_value(variable)
        self.writes[id(variable)] = tf.stop_gradient(tf.convert_to_tensor(value))

    def add_loss(self, loss: Any) -> None:
        super().add_loss(loss)
        self.added_losses.append((layer_adding_loss(), loss))


class ForwardScope(_Scope):
    """The scope of a block's first pass.

    Attributes:
        first_values: The snapshots for a replay. Unlike those that this pass is served, they do
            not depend on its arguments, which XLA would keep alive to derive them again.
        built: Whether the block created or initialized variables, which it will not do again.
    """

    def __init__(self, activity: Activity, arguments: Sequence[Any]) -> None:
        super().__init__(activity)
        self._arguments = arguments
        self.first_values: dict[int, Any] = {}
        self.built = False

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._initialize()

    def _initialize(self) -> None:
        if initialize_new_variables():
            scope = self
            while isinstance(scope, ForwardScope):
                scope.built = True
                scope = scope.original_scope

    def _snapshot(self, variable: Any) -> Any:
        self._initialize()
        value = self._outer_value(variable)
        if value is None:
            value = tf.convert_to_tensor(backing_variable(variable))
        value = tf.identity(value)  # A tensor of its own, so that it is never taken for a closure.
        self.first_values[id(variable)] = value
        # Given the seeds at once, XLA draws every block's noise at the start, and holds it.
        return after(self._arguments, [value])[0] if value.dtype.is_integer else value

    def add_update(self, update: tuple[Any, Any]) -> None:
        if not in_build():
            super().add_update(update)
            return
        # This pass will be discarded, but `build` will not run again.
        variable, value = update
        self._initialize()
        self.built = True
        with self._activity.ignoring():
            write_through(self.original_scope, variable, value)
        self.snapshots.pop(id(variable), None)


class ReplayScope(_Scope):
    """The scope of a later pass, which sees the variables as the first one did."""

    def __init__(self, activity: Activity, snapshots: Mapping[int, Any]) -> None:
        super().__init__(activity)
        self._given = snapshots

    def _snapshot(self, variable: Any) -> Any:
        if id(variable) not in self._given:
            raise changed_between_passes(f"used `{variable.path}`")
        return self._given[id(variable)]
