"""One call of a block, whose saved tensors are given up and made again."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import torch
from torch.autograd.graph import saved_tensors_hooks

from layers_lib._backends.private_keras.attachments import get_mask, set_mask
from layers_lib._backends.private_keras.calls import in_symbolic_scope
from layers_lib._backends.torch.recomputation.trail import Trail, version_of
from layers_lib._backends.torch.recomputation.world import World
from layers_lib._backends.torch.replicas import Sums
from layers_lib._core.replay import changed_between_passes, refusal


class _Saved:
    """Stands in autograd's graph for a tensor. `refill` is called if that is gone when needed."""

    def __init__(self, tensor: Any, refill: Callable[[], Any] | None = None) -> None:
        self.refill = refill
        self.tensor, self._version = tensor.detach(), version_of(tensor)

    def take_from(self, other: "_Saved") -> None:
        self.tensor, self._version = other.tensor, other._version

    @torch.compiler.disable  # A compiled step would trace its backward pass's Python.
    def value(self) -> Any:
        if self.tensor is None and self.refill:
            self.refill()
        if version_of(self.tensor) != self._version:
            raise refusal(
                "changes in place a tensor that its gradient needs",
                "Use an operation that returns a new tensor.",
            )
        return self.tensor


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, tensors: Sequence[Any]) -> Any:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def kept(tensors: Sequence[Any]) -> Callable[[], Sequence[Any]]:
    """Saves `tensors` as an op does, so that a recomputed block around this one gives them up."""
    token = _Keep.apply(torch.empty(0, requires_grad=True), [x.detach() for x in tensors])
    return lambda: token.grad_fn.saved_tensors


class Recording:
    """Runs `fn(*args, **kwargs)`. The caller keeps or recovers the tensors among the arguments."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        tensors = tensor_arguments(args, kwargs)
        places = {id(x): _Place(index) for index, x in enumerate(tensors)}
        self._fn = fn
        self._arguments = keras.tree.map_structure(
            lambda x: x.copy() if isinstance(x, np.ndarray) else places.get(id(x), x),
            (args, kwargs),
        )
        self._dress = [(x.requires_grad, get_mask(x)) for x in tensors]
        # Several tensors may have been computed in the same way, and are then told apart by order.
        self._saved: dict[int, list[weakref.ref[_Saved]]] = collections.defaultdict(list)

    def first_pass(self, args: Any, kwargs: Any, refill: Callable[[], Any]) -> Any:
        """Returns the outputs, and the tensor arguments as they were. `refill` must `replay`."""
        tensors = tensor_arguments(args, kwargs)
        self._world, self._trail, self._sums = World(), Trail(tensors), Sums()

        def pack(tensor: Any) -> _Saved:
            saved = _Saved(tensor, refill)
            self._saved[self._trail.digest(tensor)].append(weakref.ref(saved))
            return saved

        callables = [self._fn, *filter(callable, keras.tree.flatten((args, kwargs)))]
        with (
            saved_tensors_hooks(pack, _Saved.value),
            self._sums.noted(),
            self._world.noted(self._trail, callables),
        ):
            outputs = self._fn(*args, **kwargs)
        if self._world.has_built:  # Such a pass cannot be repeated, so it keeps its activations.
            self._saved.clear()
        for _, _, saved in self._alive():
            saved.tensor = None
        earlier, self._trail.overwritten = self._trail.overwritten, {}
        self._overwrites = set(earlier)
        return outputs, [earlier.get(place, x) for place, x in enumerate(tensors)]

    def _alive(self) -> list[tuple[int, int, _Saved]]:
        found = ((d, i, each()) for d, group in self._saved.items() for i, each in enumerate(group))
        return [(digest, order, saved) for digest, order, saved in found if saved is not None]

    def replay(self, tensors: Sequence[Any]) -> Any:
        """Runs the block on these arguments, refills what it saved, and returns its outputs."""
        copies = []
        for place, (x, (requires_grad, mask)) in enumerate(zip(tensors, self._dress, strict=True)):
            leaf = x.detach().requires_grad_(requires_grad)
            with torch.enable_grad():
                copies.append(leaf.clone() if place in self._overwrites else leaf)
            set_mask(copies[-1], mask)
        args, kwargs = keras.tree.map_structure(
            lambda x: copies[x.index] if isinstance(x, _Place) else x, self._arguments
        )
        trail, made = Trail(copies, self._trail), collections.defaultdict(list)

        def pack(tensor: Any) -> _Saved:
            digest = trail.digest(tensor)
            saved = _Saved(tensor.detach().clone() if self._world.is_restored(tensor) else tensor)
            made[digest].append(saved)
            return saved

        with (
            self._world.restored(),
            self._sums.repeated(),
            saved_tensors_hooks(pack, _Saved.value),
            trail,
        ):
            outputs = self._fn(*args, **kwargs)
        for digest, order, saved in self._alive():
            if order >= len(made[digest]):
                raise changed_between_passes("ran other ops, or used other tensors or constants")
            saved.take_from(made[digest][order])
        made.clear()
        return outputs


@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands among the arguments for one of the tensors."""

    index: int


def tensor_arguments(args: Any, kwargs: Any) -> list[Any]:
    """Returns the distinct tensors among the arguments that may be activations."""
    leaves = keras.tree.flatten((args, kwargs))
    tensors = (x for x in leaves if type(x) is torch.Tensor and x.layout is torch.strided)
    return list({id(x): x for x in tensors if x.is_floating_point()}.values())


def needs_no_gradient() -> bool:
    """Whether a block called now will never be differentiated, and so can simply run."""
    return in_symbolic_scope() or not torch.is_grad_enabled()


@torch.compiler.disable  # The compiler has no saved-tensor hooks.
def call_recomputed(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns `fn(*args, **kwargs)`, whose gradient calls `fn` again."""
    if needs_no_gradient():
        return fn(*args, **kwargs)
    recording = Recording(fn, args, kwargs)
    outputs, given = recording.first_pass(args, kwargs, lambda: recording.replay(arguments()))
    arguments: Callable[[], Sequence[Any]] = kept(given)
    return outputs
