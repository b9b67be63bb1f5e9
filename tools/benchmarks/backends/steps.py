"""A training step on JAX, compiled, or on PyTorch, eager: as each one's `fit` runs by default."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

IS_JAX = keras.backend.backend() == "jax"


def training_step(
    function: Callable[..., Any], inputs: Sequence[Any], variables: Sequence[Any], *, mean: bool
) -> Callable[[], Any]:
    """Returns what gives the outputs and the gradients, for the weights and the first input.

    They are those of the outputs' mean or else, as inside a model, of their product with a tensor.
    """
    trained = [v for v in variables if v.trainable]
    others = [v for v in variables if not v.trainable]
    x, *rest = map(keras.ops.convert_to_tensor, inputs)
    incoming = keras.ops.ones(()) if mean else keras.random.normal(function(x, *rest).shape, seed=0)
    reduced = (lambda *given: function(*given).mean()) if mean else function
    if not IS_JAX:
        import torch

        sources = [x.requires_grad_(), *(v.value for v in trained)]
        return lambda: torch.autograd.grad(reduced(x, *rest), sources, incoming, allow_unused=True)
    import jax

    @jax.jit
    def step(x: Any, weights: Any, state: Any, rest: Any, incoming: Any) -> Any:
        def pure(x: Any, weights: Any) -> Any:
            with keras.StatelessScope(zip([*trained, *others], [*weights, *state], strict=True)):
                return reduced(x, *rest)

        outputs, pull = jax.vjp(pure, x, weights)
        return outputs, pull(incoming)

    values = [[v.value for v in group] for group in (trained, others)]
    return lambda: jax.block_until_ready(step(x, *values, rest, incoming))


def own_checkpoint(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The framework's own recomputation, which knows nothing of Keras's seeds."""
    if IS_JAX:
        import jax

        return lambda x: jax.checkpoint(lambda x: function(x))(x)
    from torch.utils.checkpoint import checkpoint

    return lambda x: checkpoint(function, x, use_reentrant=False)
