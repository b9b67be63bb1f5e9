"""Means over a batch that the processes of `DistributedDataParallel` share.

It averages their gradients. So each process gets the whole batch's value, and as many times the
gradient of its own examples as there are processes. Only a step of training waits for the
others, so one process can evaluate alone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from layers_lib._backends.private_keras.calls import in_symbolic_scope
from layers_lib._backends.private_keras.scopes import in_compiled_loss


def rank() -> int:
    return int(distributed.get_rank()) if _count() > 1 else 0


def _count() -> int:
    is_on = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if is_on else 1


def is_shared(tensor: Any) -> bool:
    """A `DTensor` stands for the whole batch already."""
    is_together = _count() > 1 and _adders[-1] is not None
    return is_together and type(tensor) is torch.Tensor and not in_symbolic_scope()


def part_of_mean(plain: Callable[..., Any], total: Any, weight: Any) -> Any:
    if not (is_shared(total) and total.requires_grad):
        return plain(total, weight)
    whole_total, whole_weight = _added_up(torch.stack([total, weight]))
    mean = plain(whole_total, whole_weight)
    # Its slopes in `total` and `weight` are those of the mean.
    tangent = plain(total - mean * weight, whole_weight) * _count()
    return mean + (tangent - tangent.detach())


mean_to_add = part_of_mean


def part_of_sum(total: Any) -> Any:
    """In a loop of one's own, a sum is each process's, as PyTorch's losses are."""
    if not (is_shared(total) and total.requires_grad and in_compiled_loss()):
        return total
    return _added_up(total) + (total - total.detach()) * _count()


def from_each_replica(own: Any, instead: str) -> Any:
    if not is_shared(own):
        return own[None]
    return _summed(
        torch.stack([own if r == rank() else torch.zeros_like(own) for r in range(_count())])
    )


@torch.compiler.disable
def _summed(own: Any) -> Any:
    return _Sum.apply(own)


class _Sum(torch.autograd.Function):
    """Every process uses the sum, so the gradient of each one's term is a sum too."""

    @staticmethod
    def forward(own: Any) -> Any:
        return _added_up(own)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, change: Any) -> Any:
        return _Sum.apply(change)

    jvp = backward


@torch.compiler.disable
def _added_up(own: Any) -> Any:
    return _adders[-1](own).clone()  # What is noted must stay out of autograd's graph.


def _all_reduce(own: Any) -> Any:
    whole = own.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(whole)
    return whole


# The last of these takes the sums. `None` stands for working alone.
_adders: list[Any] = [_all_reduce]


@contextlib.contextmanager
def _added_by(adder: Callable[[Any], Any] | None) -> Iterator[None]:
    _adders.append(adder)
    try:
        yield
    finally:
        _adders.pop()


def alone() -> Any:
    return _added_by(None)


class Sums:
    """Those of a block's first pass. Its replay must not wait for processes that have none."""

    def __init__(self) -> None:
        self._outer, self._found = _adders[-1], list[Any]()

    def noted(self) -> Any:
        def add(own: Any) -> Any:
            self._found.append(self._outer(own))
            return self._found[-1]

        return _added_by(self._outer and add)

    def repeated(self) -> Any:
        found = iter(self._found)  # A replay that runs past them is refused for its other ops.
        return _added_by(self._outer and (lambda own: next(found, own)))
