"""Gradients of one's own, and taking gradients. TensorFlow's file says what each is for."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from layers_lib._backends.jax.recomputation import recording

unrecorded = contextlib.nullcontext
vjp = jax.vjp


@jax.custom_jvp
def scaled(x: Any, forward: Any, backward: Any) -> Any:
    return x * forward


@scaled.defjvp
def _scaled_tangent(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return scaled(*primals), tangents[0] * primals[2]


def with_gradient(
    forward: Callable[..., tuple[Any, Sequence[Any]]],
    backward: Callable[..., Sequence[Any]],
    tensors: Sequence[Any],
    constants: Sequence[Any],
) -> Any:
    @jax.custom_vjp
    def custom(tensors: Any, constants: Any) -> Any:
        return forward(tensors, constants)[0]

    def saving(tensors: Any, constants: Any) -> Any:
        output, saved = forward(tensors, constants)
        return output, (tensors, constants, saved)

    custom.defvjp(saving, lambda kept, d_output: (list(backward(*kept, d_output)), None))
    return custom(list(tensors), list(constants))


def with_early_gradient(plain: Callable[..., Any], forward: Any, backward: Any, *given: Any) -> Any:
    """Its one use is a loop over examples, which would undo their sharding."""
    return plain(*given)


def tapped(x: Any, report: Callable[[Any], None]) -> Any:
    def backward(_: Any, gradient: Any) -> tuple[Any]:
        report(gradient)
        return (gradient,)

    copy = jax.custom_vjp(lambda x: x)
    copy.defvjp(lambda x: (x, None), backward)
    return jnp.copy(copy(x))


def eager_pullback(
    run: Callable[[Sequence[Any]], Sequence[Any]], weights: Sequence[Any], inputs: Sequence[Any]
) -> Callable[[], Sequence[Any]]:
    def targets_of(values: Any, inputs: Any) -> list[Any]:
        with keras.StatelessScope(zip(weights, values, strict=True), collect_losses=True):
            return list(run(inputs))

    with recording.suspended():  # A recomputed block is traced, and has no values to look at.
        targets, pull = jax.vjp(targets_of, [weight.value for weight in weights], list(inputs))
    return lambda: pull([jnp.ones_like(target) for target in targets])[0]


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()) + 0, jax.core.Tracer)


def entries_of(value: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array)]
