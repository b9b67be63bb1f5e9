"""Hand-derived gradients that leave higher orders right."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib import _private

Backward = Callable[[Any], Sequence[Any]]


def with_derived_gradient(
    plain: Callable[..., Any], tuned: Callable[..., tuple[Any, Backward]], *inputs: Any
) -> Any:
    """Returns `plain(*inputs)`, computed by `tuned` if a gradient tape is recording.

    Inference and exported models therefore hold only the ordinary ops of `plain`.

    Args:
        plain: A formula that TensorFlow can differentiate to any order.
        tuned: Returns the same value, and a function from its cotangent to those of `inputs`.
            TensorFlow never differentiates either, so they may share whatever they like.
        *inputs: Float tensors: all that the result should be differentiable in.
    """
    # Forward mode differentiates a custom gradient with tapes disabled, so it gets `plain` too.
    if not _private.is_recorded(inputs) or _private.has_tangent(inputs):
        return plain(*inputs)

    @tf.custom_gradient
    def forward(*inputs: Any) -> tuple[Any, Backward]:
        with _private.stop_recording():
            output, derived = tuned(*inputs)

        @tf.custom_gradient
        def derived_backward(*sources: Any) -> tuple[Sequence[Any], Callable[..., Any]]:
            with _private.stop_recording():
                gradients = derived(sources[0])
            return gradients, lambda *cotangents: _second_order(plain, sources, cotangents)

        def backward(d_output: Any) -> Sequence[Any]:
            d_output = tf.convert_to_tensor(d_output)
            if _private.has_tangent([d_output]):
                return _first_order(plain, d_output, *inputs)
            # Copies belong to the backward graph: all that a second-order graph can reach.
            return derived_backward(d_output, *map(tf.identity, inputs))

        return output, backward

    return forward(*inputs)


def _first_order(plain: Callable[..., Any], d_output: Any, *inputs: Any) -> Sequence[Any]:
    copies = [tf.identity(x) for x in inputs]  # In case one tensor was passed twice.
    with tf.GradientTape() as tape:
        tape.watch(copies)
        output = plain(*copies)
    return tape.gradient(output, copies, d_output)


def _second_order(
    plain: Callable[..., Any], sources: Sequence[Any], cotangents: Sequence[Any]
) -> Sequence[Any]:
    copies = [tf.identity(x) for x in sources]
    with tf.GradientTape() as tape:
        tape.watch(copies)
        gradients = _first_order(plain, *copies)
    return tape.gradient(gradients, copies, list(cotangents), unconnected_gradients="zero")
