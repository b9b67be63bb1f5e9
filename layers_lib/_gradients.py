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
    if not _private.is_recorded(inputs):
        return plain(*inputs)

    def second_order(cotangents: Sequence[Any], *sources: Any) -> Sequence[Any]:
        # Copies, in case one tensor was passed twice.
        d_output, *arguments = sources = tuple(tf.identity(source) for source in sources)
        with tf.GradientTape(watch_accessed_variables=False) as outer:
            outer.watch(sources)
            with tf.GradientTape(watch_accessed_variables=False) as inner:
                inner.watch(arguments)
                output = plain(*arguments)
            gradients = inner.gradient(output, arguments, d_output)
        return outer.gradient(gradients, sources, list(cotangents), unconnected_gradients="zero")

    @tf.custom_gradient
    def forward(*inputs: Any) -> tuple[Any, Backward]:
        with _private.stop_recording():
            output, derived = tuned(*inputs)

        @tf.custom_gradient
        def backward(d_output: Any, *inputs: Any) -> tuple[Sequence[Any], Callable[..., Any]]:
            with _private.stop_recording():
                gradients = derived(d_output)
            return gradients, lambda *cotangents: second_order(cotangents, d_output, *inputs)

        return output, lambda d_output: backward(tf.convert_to_tensor(d_output), *inputs)

    return forward(*inputs)
