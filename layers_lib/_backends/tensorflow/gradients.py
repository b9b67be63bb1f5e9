"""Gradients of one's own, and taking gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import derived, private

unrecorded = private.stop_recording


@tf.custom_gradient
def scaled(x: Any, forward: Any, backward: Any) -> tuple[Any, Any]:
    """Returns `x * forward`, whose gradient for `x` is as if it were `x * backward`."""
    return x * forward, lambda upstream: (upstream * backward, None, None)


def with_gradient(
    forward: Callable[..., tuple[Any, Sequence[Any]]],
    backward: Callable[..., Sequence[Any]],
    tensors: Sequence[Any],
    constants: Sequence[Any],
) -> Any:
    """Returns the output of `forward`, with the gradient of `backward`.

    Args:
        forward: `forward(tensors, constants)` returns one tensor, and a list of others to save.
        backward: `backward(tensors, constants, saved, d_output)` returns a gradient for each of
            `tensors`. Higher orders differentiate it, and may hold `saved` constant.
        tensors: Those in which the output is differentiable.
        constants: All other tensors that the two use. Neither may close over one.
    """
    if private.has_tangent(tensors):  # Forward mode cannot follow a custom gradient.
        return derived.for_tangents(lambda *copies: forward(copies, constants)[0], *tensors)

    @tf.custom_gradient
    def custom(*given: Any) -> Any:
        output, saved = forward([tf.stop_gradient(x) for x in given], constants)
        return output, lambda d: backward(given, constants, saved, tf.convert_to_tensor(d))

    return custom(*tensors)


def with_early_gradient(
    plain: Callable[..., Any],
    forward: Callable[..., tuple[Any, Sequence[Any]]],
    backward: Callable[..., Sequence[Any]],
    tensors: Sequence[Any],
    constants: Sequence[Any],
) -> Any:
    """Returns `plain(tensors, constants)`, by `forward` if a backward pass is being recorded.

    The passes are as in `with_gradient`, but are never differentiated: higher orders use `plain`.
    So `forward` may save parts of the gradient itself.
    """
    if private.in_xla_context():  # It would hold the buffers of both ways to the gradient.
        return plain(tensors, constants)

    def tuned(*given: Any) -> tuple[Any, derived.Backward]:
        output, saved = forward(given, constants)
        return output, lambda d_output: backward(given, constants, saved, d_output)

    def of_all(*given: Any) -> Any:
        return plain(given[len(constants) :], given[: len(constants)])

    return derived.with_derived_gradient(of_all, tuned, *tensors, constants=constants)


def vjp(function: Callable[..., Any], *inputs: Any) -> tuple[Any, Callable[[Any], Sequence[Any]]]:
    """Returns `function(*inputs)`, and a function from its cotangent to those of `inputs`."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs)
    return output, lambda d_output: tape.gradient(output, inputs, d_output)


def tapped(x: Any, report: Callable[[Any], None]) -> Any:
    """Returns a copy of `x`, whose gradient is shown to `report`."""

    def backward(gradient: Any) -> Any:
        report(gradient)
        return gradient

    return tf.custom_gradient(lambda x: (x, backward))(x)


def eager_pullback(
    run: Callable[[Sequence[Any]], Sequence[Any]], weights: Sequence[Any], inputs: Sequence[Any]
) -> Callable[[], Sequence[Any]]:
    """Calls `run(inputs)`. Returns what takes the gradients of its results' sum for `weights`."""
    with tf.GradientTape() as tape:
        tape.watch(list(inputs))
        targets = run(inputs)
    sources = [*(weight.value for weight in weights), *inputs]
    return lambda: tape.gradient(targets, sources)[: len(weights)]


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def entries_of(value: Any) -> list[Any]:
    """Returns the dense tensors in a sparse or ragged one, or in any other value."""
    parts = tf.nest.flatten(value, expand_composites=True)
    return [part for part in parts if isinstance(part, tf.Tensor)]
