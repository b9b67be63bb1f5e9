"""In forward mode, `second_order` excuses only a deliberate refusal or a gap in TensorFlow."""

import pytest
import tensorflow as tf

from layers_lib._backends.tensorflow import private
from layers_lib._backends.tensorflow.private import forward_mode


def raising(error):
    def target(x):
        if private.has_tangent([x]):
            raise error
        return tf.nn.softplus(x)

    return target


def through_a_loop(x):
    return tf.map_fn(tf.nn.softplus, x)


def detached_in_a_graph(x):
    is_detached = private.has_tangent([x]) and not tf.executing_eagerly()
    return tf.nn.softplus(tf.stop_gradient(x) if is_detached else x)


@pytest.mark.parametrize(
    ("target", "saying"),
    [
        (raising(ValueError("Forward-mode differentiation is not supported.")), ""),
        (raising(NotImplementedError()), ""),
        (through_a_loop, ""),
        (raising(ValueError("Shapes differ.")), "In forward mode: ValueError"),
        (raising(IndexError("list index out of range")), "In forward mode: IndexError"),
        (detached_in_a_graph, "In a graph, in nested forward mode: The second-order gradient"),
    ],
)
def test_what_counts_as_a_refusal(judge, target, saying):
    result = judge("softplus", "second_order", target)
    assert result.status == ("failed" if saying else "passed"), result.message
    assert saying in result.message


def test_a_gap_in_tensorflow_does_not_excuse_the_library(judge, request):
    request.addfinalizer(forward_mode.add_missing_rules)
    forward_mode.pywrap_tfe.TFE_Py_RegisterJVPFunction(forward_mode.forwardprop._jvp_dispatch)
    assert "in nested forward mode: " in judge("layer_norm", "second_order").message
