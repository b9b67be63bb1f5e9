"""Measures the activation memory of a block by running it."""

from typing import Any

import keras
import torch

from layers_lib._backends.torch.recomputation.trail import DispatchMode, storage_of, tensors_in
from layers_lib._core.dtypes import dtype_of
from layers_lib._core.replay import Footprint, LiveBytes


class _Meter(DispatchMode, LiveBytes):
    """Counts the bytes of the live tensors that ops have made."""

    def __init__(self) -> None:
        DispatchMode.__init__(self)
        LiveBytes.__init__(self)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = {id(storage_of(x)) for x in tensors_in([args, [*(kwargs or {}).values()]])}
        for tensor in tensors_in(result):
            if id(storage := storage_of(tensor)) not in given:
                self.count(storage, tensor.numel() * tensor.element_size())
        return result


def footprint(block: Any, specs: Any) -> tuple[Footprint, Any]:
    """Returns a block's footprint and outputs. These and `specs` are `KerasTensor`s."""
    with keras.StatelessScope(), torch.random.fork_rng(), _Meter() as meter:
        inputs = keras.tree.map_structure(lambda x: keras.ops.zeros(x.shape, x.dtype), specs)
        input_bytes = meter.live
        sources = [x.requires_grad_() for x in keras.tree.flatten(inputs) if x.is_floating_point()]
        outputs = block(inputs, training=True)
        targets = [y for y in keras.tree.flatten(outputs) if y.requires_grad]
        # The outputs count for the next block.
        kept = max(input_bytes, meter.live - sum(y.nbytes for y in targets))
        if targets and sources:
            torch.autograd.grad(
                targets, sources, [*map(torch.ones_like, targets)], allow_unused=True
            )
    outputs = keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, dtype_of(y)), outputs)
    return Footprint(input_bytes, kept, meter.peak), outputs
