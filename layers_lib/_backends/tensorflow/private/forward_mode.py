"""TensorFlow's rules for forward-mode differentiation."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from layers_lib._backends.private_keras.lookup import Module, MovedError

backprop_util = Module("tensorflow.python.eager.backprop_util")
forwardprop = Module("tensorflow.python.eager.forwardprop")
forwardprop_util = Module("tensorflow.python.eager.forwardprop_util")
pywrap_tfe = Module("tensorflow.python.pywrap_tfe")
record = Module("tensorflow.python.eager.record")


def tapes_enabled() -> contextlib.AbstractContextManager[None]:
    """Lets new tapes record, as they do not while an accumulator is working out a tangent."""
    return forwardprop_util.push_forwardprop_state()


def record_op(outputs: Sequence[Any], inputs: Sequence[Any], backward: Callable[..., Any]) -> None:
    """Tells tapes and accumulators that one op, with this gradient, made `outputs`.

    In a graph, forward mode ignores the gradient that `tf.custom_gradient` would give it.
    """
    record.record_operation("layers_lib", list(outputs), list(inputs), backward)


def add_missing_rules() -> None:
    """Gives forward mode, in the whole process, two rules for want of which it crashes in a graph.

    Nested accumulators crash on an op with no float output, such as a comparison or `tf.shape`,
    and a single one on `tf.ensure_shape`. Every other op keeps TensorFlow's rule.
    """
    with contextlib.suppress(MovedError):  # Then forward mode stays as TensorFlow has it.
        stock, has_tangents = forwardprop._jvp_dispatch, backprop_util.IsTrainable

        def rule(kind: str, attributes: Any, inputs: Any, outputs: Any, *rest: Any) -> Any:
            if not any(map(has_tangents, outputs)):
                return [None] * len(outputs)
            if kind == "EnsureShape":
                kind, attributes = "Identity", ()
            return stock(kind, attributes, inputs, outputs, *rest)

        pywrap_tfe.TFE_Py_RegisterJVPFunction(rule)
