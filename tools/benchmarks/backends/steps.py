"""A training step as each backend's `fit` runs it on a CPU: a graph, compiled, or eager.

With `XLA=1` in the environment, TensorFlow compiles it too.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import keras

BACKEND = keras.backend.backend()
IS_JAX = BACKEND == "jax"
WITH_XLA = os.environ.get("XLA") == "1"


@dataclasses.dataclass(frozen=True)
class Step:
    """`compile` traces it and runs the compiler, where there is one."""

    run: Callable[[], Any]
    compile: Callable[[], Any] | None = None


def training_step(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    variables: Sequence[Any],
    *,
    mean: bool,
    shape: Any = None,
) -> Step:
    """Returns what gives the outputs and the gradients, for the weights and the first input.

    They are those of the outputs' mean or else, as inside a model, of their product with a tensor
    of their `shape`, by default that of the first input.
    """
    trained = [v for v in variables if v.trainable]
    others = [v for v in variables if not v.trainable]
    x, *rest = map(keras.ops.convert_to_tensor, inputs)
    incoming = keras.ops.ones(()) if mean else keras.random.normal(shape or x.shape, seed=0)
    reduced = (lambda *given: keras.ops.mean(function(*given))) if mean else function
    if BACKEND == "tensorflow":
        import tensorflow as tf

        @tf.function(jit_compile=WITH_XLA, autograph=False)
        def traced(x: Any, rest: Any, incoming: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                outputs = reduced(x, *rest)
            return outputs, tape.gradient(outputs, [x, *(v.value for v in trained)], incoming)

        def compile_it() -> Any:
            if WITH_XLA:
                return traced.experimental_get_compiler_ir(x, rest, incoming)("optimized_hlo")
            return traced.get_concrete_function(x, rest, incoming)

        return Step(lambda: traced(x, rest, incoming), compile_it)
    if BACKEND == "torch":
        import torch

        sources = [x.requires_grad_(), *(v.value for v in trained)]
        return Step(
            lambda: torch.autograd.grad(reduced(x, *rest), sources, incoming, allow_unused=True)
        )
    import jax

    @jax.jit
    def step(x: Any, weights: Any, state: Any, rest: Any, incoming: Any) -> Any:
        def pure(x: Any, weights: Any) -> Any:
            with keras.StatelessScope(
                zip([*trained, *others], [*weights, *state], strict=True), collect_losses=True
            ):
                return reduced(x, *rest)

        outputs, pull = jax.vjp(pure, x, weights)
        return outputs, pull(incoming)

    values = [[v.value for v in group] for group in (trained, others)]
    given = x, *values, rest, incoming
    return Step(lambda: jax.block_until_ready(step(*given)), lambda: step.lower(*given).compile())


def own_checkpoint(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The framework's own recomputation, which knows nothing of Keras's seeds."""
    if IS_JAX:
        import jax

        return lambda x: jax.checkpoint(lambda x: function(x))(x)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.recompute_grad(function)
    from torch.utils.checkpoint import checkpoint

    return lambda x: checkpoint(function, x, use_reentrant=False)
