"""Copies the gradients that a training step gives its optimizer, when asked to."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from layers_lib._backends.torch import replicas
from layers_lib._backends.torch.sparse import all_entries
from layers_lib._core.wrapping import method_replaced


class Capture:
    """Runs a compiled model's own training function, and listens to its optimizer."""

    def __init__(self, model: Any) -> None:
        self.model, self.stock_function = model, model.train_function
        self.logs_here = True  # Every process must help to gather a sharded gradient.
        self._kept: dict[int, tuple[Any, Any]] = {}
        self._stock_apply = model.optimizer.apply
        self._apply = torch.compiler.disable(self._keep_and_apply)

    def run(self, *arguments: Any, keep: bool) -> Any:
        """Does what the model's own training function does."""
        if not keep:
            return self.stock_function(*arguments)
        with method_replaced(self.model.optimizer, "apply", self._apply):
            return self.stock_function(*arguments)

    def _keep_and_apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        given = trainable_variables is not None
        variables = list(trainable_variables) if given else self.model.trainable_variables
        scale = self.model.optimizer.scale_loss(keras.ops.ones(()))
        for gradient, variable in zip(grads, variables, strict=True):
            if gradient is not None:
                self._kept[id(variable)] = gradient.detach() / scale, variable
        return self._stock_apply(grads, variables if given else None)

    def kept(self) -> tuple[list[Any], list[Any]]:
        """Hands over the last gradients that were kept, and their variables."""
        pairs, self._kept = self._kept.values(), {}
        return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


summed = all_entries  # `DistributedDataParallel` has combined them already.


@torch.compiler.disable
def on_the_chief(write: Callable[..., None], tensors: Sequence[Any]) -> None:
    """Calls `write` on the values of `tensors`, in the first process."""
    values = [keras.ops.convert_to_numpy(x) for x in tensors]  # A sharded one needs every process.
    if replicas.rank() == 0:
        write(*values)
