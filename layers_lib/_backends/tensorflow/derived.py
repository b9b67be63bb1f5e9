"""Hand-derived gradients that leave higher orders and forward mode right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.private import forward_mode

Backward = Callable[[Any], Sequence[Any]]


def with_derived_gradient(
    plain: Callable[..., Any],
    tuned: Callable[..., tuple[Any, Backward]],
    *inputs: Any,
    constants: Sequence[Any] = (),
) -> Any:
    """Returns `plain(*constants, *inputs)`, computed by `tuned` if a gradient tape is recording.

    Inference and exported models therefore hold only the ordinary ops of `plain`.

    Args:
        plain: A formula that TensorFlow can differentiate to any order.
        tuned: Returns the same value, and a function from its cotangent to those of `inputs`.
            TensorFlow never differentiates either, so they may share whatever they like.
        *inputs: Float tensors: all that the result should be differentiable in.
        constants: Any other tensors that `plain` uses. `tuned` is not given them.
    """
    formula, plain = plain, functools.partial(plain, *constants)
    # Forward mode differentiates a custom gradient with tapes disabled, so it gets `plain` too.
    in_forward_mode = functools.partial(for_tangents, plain)
    if private.has_tangent(inputs):
        return in_forward_mode(*inputs)
    if not private.is_recorded(inputs):
        return plain(*inputs)

    @tf.custom_gradient
    def forward(*inputs: Any) -> tuple[Any, Backward]:
        with private.stop_recording():
            output, derived = tuned(*inputs)

        @tf.custom_gradient
        def derived_backward(*sources: Any) -> tuple[Sequence[Any], Callable[..., Any]]:
            with private.stop_recording():
                gradients = derived(sources[0])
                fixed = [tf.identity(x) for x in constants]

            def second_order(*cotangents: Any) -> Sequence[Any]:
                again = functools.partial(formula, *map(tf.identity, fixed))
                return _second_order(again, sources, cotangents)

            return gradients, second_order

        def backward(d_output: Any) -> Sequence[Any]:
            d_output = tf.convert_to_tensor(d_output)
            if private.has_tangent([d_output]):
                return _first_order(in_forward_mode, d_output, *inputs)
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
    if private.has_tangent(cotangents):
        plain = functools.partial(for_tangents, plain)
    copies = [tf.identity(x) for x in sources]
    # An accumulator comes here as it differentiates a traced function.
    with forward_mode.tapes_enabled():
        with tf.GradientTape() as tape:
            tape.watch(copies)
            gradients = _first_order(plain, *copies)
        return tape.gradient(gradients, copies, list(cotangents), unconnected_gradients="zero")


def for_tangents(plain: Callable[..., Any], *inputs: Any) -> Any:
    """Returns `plain(*inputs)`, hiding any loop of a graph: forward mode cannot pass through it."""
    if not tf.executing_eagerly():
        specs = (tf.TensorSpec(x.shape, x.dtype) for x in inputs)
        graph = tf.function(plain, autograph=False).get_concrete_function(*specs).graph
        if any(op.type.endswith("While") for op in graph.get_operations()):
            return _as_one_op(lambda *copies: [plain(*copies)], *inputs)[0]
    return plain(*inputs)


def _as_one_op(function: Callable[..., Sequence[Any]], *inputs: Any) -> Sequence[Any]:
    """Calls `function` as one op whose gradient is such an op too, and so on to any order."""
    with private.stop_recording():
        outputs = [tf.identity(tf.convert_to_tensor(y)) for y in function(*inputs)]

    def pulled_back(*arguments: Any) -> Sequence[Any]:
        copies = [tf.identity(x) for x in arguments[: len(inputs)]]
        cotangents = list(arguments[len(inputs) :])
        return tf.gradients(function(*copies), copies, cotangents, unconnected_gradients="zero")

    def backward(*cotangents: Any) -> Sequence[Any]:
        pairs = zip(cotangents, outputs, strict=True)
        dense = (tf.zeros_like(y) if d is None else tf.convert_to_tensor(d) for d, y in pairs)
        return _as_one_op(pulled_back, *inputs, *dense)

    forward_mode.record_op(outputs, inputs, backward)
    return outputs
