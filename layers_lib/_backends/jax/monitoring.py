"""Copies the gradients that a training step gives its optimizer, when asked to."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from layers_lib._backends.jax.sparse import all_entries
from layers_lib._core.wrapping import method_replaced


class Capture:
    """A second training function for a compiled model, which hands its gradients to Python."""

    def __init__(self, model: Any) -> None:
        self.model, self.stock_function = model, model.train_function
        self.logs_here = jax.process_index() == 0
        self._gradients: list[Any] = []
        # `jax.jit` would give the same method the same trace.
        with method_replaced(
            model, "train_step", lambda *given, step=model.train_step: step(*given)
        ):
            model.make_train_function(force=True)
        self._function, model.train_function = model.train_function, self.stock_function

    def run(self, *arguments: Any, keep: bool) -> Any:
        """Does what the model's own training function does."""
        if not keep:
            return self.stock_function(*arguments)
        optimizer, stock = self.model.optimizer, self.model.optimizer.stateless_apply

        def apply(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            with keras.StatelessScope(zip(optimizer.variables, optimizer_variables, strict=True)):
                scale = optimizer.scale_loss(jnp.ones(()))
            jax.debug.callback(self._keep, [all_entries(g) / scale for g in grads])
            return stock(optimizer_variables, grads, trainable_variables)

        with method_replaced(optimizer, "stateless_apply", apply):
            return jax.block_until_ready(self._function(*arguments))

    def _keep(self, gradients: Sequence[Any]) -> None:
        self._gradients = [np.array(gradient) for gradient in gradients]

    def kept(self) -> tuple[list[Any], list[Any]]:
        """Hands over the last gradients that were kept, and their variables."""
        jax.effects_barrier()
        gradients, self._gradients = self._gradients, []
        return gradients, self.model.trainable_variables if gradients else []


summed = all_entries


def on_the_chief(write: Callable[..., None], tensors: Sequence[Any]) -> None:
    """Calls `write` on the values of `tensors`, which may be traced."""
    if jax.process_index() == 0:
        values = [x.value if isinstance(x, keras.Variable) else x for x in tensors]
        if any(isinstance(x, jax.core.Tracer) for x in values):
            jax.debug.callback(write, *values)
        else:
            write(*values)
