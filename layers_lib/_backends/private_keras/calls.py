"""The state of a Keras call in progress."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from layers_lib._backends.private_keras.lookup import Module, attribute

common = Module("keras.src.backend.common")
global_state = Module("keras.src.backend.common.global_state")
symbolic_scope = Module("keras.src.backend.common.symbolic_scope")
variables = Module("keras.src.backend.common.variables")


def in_symbolic_scope() -> bool:
    """Whether Keras is only inferring shapes."""
    return bool(symbolic_scope.in_symbolic_scope())


def in_build() -> bool:
    """Whether the running code is a layer's `build`."""
    scopes = global_state.get_global_attribute("name_scope_stack")
    return bool(scopes) and not getattr(scopes[-1].caller, "built", True)


@contextlib.contextmanager
def keras_globals(**values: Any) -> Iterator[None]:
    """Puts these values of Keras's per-thread settings in force."""
    before = {name: global_state.get_global_attribute(name) for name in values}
    try:
        for name, value in values.items():
            global_state.set_global_attribute(name, value)
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


def on_layer_calls(report: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `report(layer)` whenever a layer opens its name scope: once or twice in a call."""
    outer = global_state.get_global_attribute("name_scope_stack", default=[])
    return keras_globals(name_scope_stack=_ReportingScopes(outer, report))


class _ReportingScopes(list[Any]):
    def __init__(self, outer: list[Any], report: Callable[[Any], None]) -> None:
        super().__init__(outer)
        self.reports: list[Callable[[Any], None]] = [*getattr(outer, "reports", ()), report]

    def append(self, scope: Any) -> None:
        super().append(scope)
        for report in self.reports:
            report(scope.caller)


class CallContext:
    """What a layer called now would inherit: `training` and its like, and the autocast dtype."""

    def __init__(self) -> None:
        self._call = global_state.get_global_attribute("current_call_ctx")
        self._values = copy.copy(self._call)
        self._autocast = global_state.get_global_attribute("autocast_scope")

    def rewind(self) -> None:
        """Undoes what layers have written to the live context since."""
        if self._call is not None:
            self._call.__dict__ = dict(vars(self._values))

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """Puts a copy of this context in force."""
        call = copy.copy(self._values)
        return keras_globals(current_call_ctx=call, autocast_scope=self._autocast)


def autocast_to(dtype: str | None) -> Any:
    """Returns a context in which weights are read in `dtype`, or with `None` in their own."""
    return common.AutocastScope(dtype)


def initialize_new_variables() -> bool:
    """Gives values to variables made in a stateless scope. Returns whether there were any."""
    pending = bool(global_state.get_global_attribute("uninitialized_variables"))
    with keras_globals(stateless_scope=None, autocast_scope=None):
        variables.initialize_all_variables()
    return pending


def backing_variable(variable: Any) -> Any:
    """Returns the backend's own variable behind a Keras variable, whatever scopes are open."""
    return attribute(variable, "_value")


def write_through(scope: Any, variable: Any, value: Any) -> None:
    """Assigns `variable` as if `scope`, which may be `None`, were the innermost one."""
    with keras_globals(stateless_scope=scope):
        variable.assign(value)


def layer_adding_loss() -> Any:
    """In a scope's `add_loss`, returns the layer that called it, which Keras does not pass."""
    return sys._getframe(2).f_locals["self"]


def forget_loss(layer: Any, loss: Any) -> None:
    """Drops the `id` by which `layer` knows a loss in stateless scopes; Python may reuse it."""
    attribute(layer, "_loss_ids").discard(id(loss))


@contextlib.contextmanager
def losses_kept(layers: Iterable[Any]) -> Iterator[None]:
    """Keeps the losses of `layers`, which Keras clears at each outermost call."""
    lists = [(attribute(layer, "_losses"), attribute(layer, "_loss_ids")) for layer in layers]
    before = [(list(losses), set(ids)) for losses, ids in lists]
    try:
        yield
    finally:
        for (losses, ids), (old_losses, old_ids) in zip(lists, before, strict=True):
            losses[:] = old_losses
            ids.clear()
            ids.update(old_ids)


def stateless_scope() -> Any:
    """Returns the `keras.StatelessScope` in force, or `None`."""
    return global_state.get_global_attribute("stateless_scope")


def thread_settings() -> dict[str, Any]:
    """Returns the `keras.device` in force on PyTorch, and the generator for a draw with no seed."""
    names = "torch_device", "global_seed_generator"
    return {name: global_state.get_global_attribute(name) for name in names}


def in_stateless_call() -> bool:
    """Whether the caller runs under `stateless_call`, which drops changes to trainable weights."""
    code = inspect.unwrap(keras.Layer.stateless_call).__code__
    frame: Any = sys._getframe() if stateless_scope() is not None else None
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None
