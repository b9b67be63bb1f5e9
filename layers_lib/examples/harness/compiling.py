"""Runs a function of a model's layers at inference, compiled where the backend usually does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras


def compiled(function: Callable[..., Any], variables: Sequence[Any]) -> Callable[..., Any]:
    """`function` takes and returns tensors, in any nesting, and only reads `variables`."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True, autograph=False)
    if backend == "torch":
        import torch

        return torch.no_grad()(function)
    import jax

    # XLA stops at 256 bits, where a vector's product with a matrix cannot keep up with the memory.
    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None

    # Weights that it closed over would be copied into the program.
    @functools.partial(jax.jit, compiler_options=options)
    def pure(values: Any, *arguments: Any) -> Any:
        with keras.StatelessScope(zip(variables, values, strict=True)):
            return function(*arguments)

    return lambda *arguments: pure([variable.value for variable in variables], *arguments)
