"""All that a block's first pass saw besides its arguments, put back while it runs again."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from layers_lib._backends.private_keras.calls import (
    CallContext,
    keras_globals,
    losses_kept,
    on_layer_calls,
    stateless_scope,
    thread_settings,
)
from layers_lib._backends.private_keras.lookup import attribute
from layers_lib._backends.private_keras.models import parts
from layers_lib._backends.torch.recomputation.trail import Trail, storage_of, version_of
from layers_lib._core.bindings import Bindings
from layers_lib._core.replay import refusal

# A module's tensors, by the dict that holds each and by name. `None` stands for its attributes.
Bound = dict[tuple[str | None, str], Any]


class World:
    """Keras's scopes, Python's names, PyTorch's settings and random state, and outside tensors."""

    def __init__(self) -> None:
        self._context, self._bindings = CallContext(), Bindings()
        self._scope, self._settings = _copy_of(stateless_scope()), thread_settings()
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._kinds = ["cpu", *([accelerator.type] if accelerator else [])]
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in self._kinds
        }
        self._random = self._random_states()
        self._layers: dict[int, Any] = {}
        self._unbuilt: list[Any] = []
        self._modules: dict[int, tuple[Any, Bound]] = {}

    @property
    def has_built(self) -> bool:
        """Whether the first pass made variables, which it will not do again."""
        return self._made_a_generator or any(layer.variables for layer in self._unbuilt)

    @contextlib.contextmanager
    def noted(self, trail: Trail, callables: Sequence[Any]) -> Iterator[None]:
        """Encloses the first pass."""
        with (
            self._bindings.noting(*callables),
            on_layer_calls(self._note),
            register_module_forward_pre_hook(self._note_module),
            self._casting(),
            trail,
        ):
            yield
        self._made_a_generator = thread_settings() != self._settings
        # What it did not read may be an earlier step's activation, which must not stay alive.
        for _, bound in self._modules.values():
            unread = [k for k, x in bound.items() if id(storage_of(x)) not in trail.outside]
            for key in unread:
                del bound[key]
        self._trail = trail
        self._copied = {id(storage_of(tensor)) for tensor, _ in trail.snapshots}
        self._versions = self._current_versions()

    def _note_module(self, module: Any, _: Any) -> None:
        if id(module) not in self._modules:
            self._modules[id(module)] = module, _tensors_of(module)

    def _note(self, layer: Any) -> None:
        if isinstance(layer, keras.Layer) and id(layer) not in self._layers:
            self._layers[id(layer)] = layer
            self._unbuilt += [] if layer.built else [layer]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Encloses a later pass, and undoes its effects."""
        if self._current_versions() != self._versions:
            raise refusal(
                "reads a weight or another tensor that was changed in place before the gradient "
                "was taken",
                "Change it later, or pass a copy of it as an argument.",
            )
        settings = self._settings | {"stateless_scope": _copy_of(self._scope)}
        with contextlib.ExitStack() as stack:
            stack.callback(self._set_random_states, self._random_states())
            self._set_random_states(self._random)
            for generator, state in reversed(self._trail.generators):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for module, bound in self._modules.values():
                stack.callback(_bind, module, _tensors_of(module))
                _bind(module, bound)
            for tensor, before in reversed(self._trail.snapshots):  # The earliest value wins.
                stack.callback(_write, tensor, tensor.detach().clone())
                _write(tensor, before)
            with (
                self._context.restored(),
                keras_globals(**settings),
                self._bindings.restored(),
                self._losses_kept(),
                self._casting(),
                torch.enable_grad(),
            ):
                yield

    def is_restored(self, tensor: Any) -> bool:
        """Whether `tensor` may hold other values once a later pass is over."""
        return id(storage_of(tensor)) in self._copied

    def _current_versions(self) -> list[int]:
        return [version_of(x) for key, x in self._trail.outside.items() if key not in self._copied]

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        """With its cache, one pass would find a weight already cast, and the other not."""
        with contextlib.ExitStack() as stack:
            for kind, (dtype, is_on) in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, is_on, cache_enabled=False))
            yield

    def _losses_kept(self) -> contextlib.AbstractContextManager[None]:
        layers: dict[int, Any] = {}
        for key, layer in self._layers.items():
            if key not in layers:
                layers |= {id(each): each for each in parts(layer) if isinstance(each, keras.Layer)}
        return losses_kept(layers.values())

    def _generators(self) -> list[Any]:
        return [torch if kind == "cpu" else torch.get_device_module(kind) for kind in self._kinds]

    def _random_states(self) -> list[Any]:
        return [each.get_rng_state() for each in self._generators()]

    def _set_random_states(self, states: Sequence[Any]) -> None:
        for each, state in zip(self._generators(), states, strict=True):
            each.set_rng_state(state)


def _copy_of(scope: Any) -> Any:
    if scope is None:
        return None
    twin = copy.copy(scope)
    twin.state_mapping, twin.losses = dict(scope.state_mapping), list(scope.losses)
    return twin


def _write(tensor: Any, value: Any) -> None:
    """Autograd is not told, since this is undone. Memory that never changes may be read-only."""
    if not torch.equal(tensor, value):
        tensor.data.copy_(value)


def _holder(module: Any, place: str | None) -> Any:
    return vars(module) if place is None else attribute(module, place)


def _tensors_of(module: Any) -> Bound:
    return {
        (place, name): value
        for place in (None, "_buffers", "_parameters")
        for name, value in _holder(module, place).items()
        if isinstance(value, torch.Tensor)
    }


def _bind(module: Any, bound: Bound) -> None:
    for (place, name), value in bound.items():
        _holder(module, place)[name] = value
