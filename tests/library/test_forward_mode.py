"""Forward mode, nested and mixed with tapes, gives what tapes alone give."""

import functools
import sys

import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll
from layers_lib._backends.tensorflow.derived import with_derived_gradient
from layers_lib._backends.tensorflow.private import forward_mode

X, *WAYS = np.random.default_rng(0).normal(size=(3, 2, 3, 4))
RUNS = {
    "graph": functools.partial(tf.function, autograph=False),
    "xla": functools.partial(tf.function, autograph=False, jit_compile=True),
    "unknown sizes": lambda f: tf.function(
        f, [tf.TensorSpec([None, None, 4], tf.float64)], autograph=False
    ),
}
LAYERS = {
    "LayerNorm": lambda: ll.LayerNorm(dtype="float64"),
    "Pool": lambda: ll.Pool(2, mode="max", dtype="float64"),
    "SRU": lambda: ll.SRU(2, dtype="float64"),
}


def forward(function, way):
    def slope(x):
        with tf.autodiff.ForwardAccumulator(x, tf.constant(way)) as accumulator:
            y = function(x)
        return accumulator.jvp(y)

    return slope


def reverse(function, way):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tf.reduce_sum(tape.gradient(y, x) * way)

    return slope


def curvature(layer, inner=reverse, outer=reverse):
    return outer(inner(lambda x: tf.reduce_sum(tf.sin(layer(x))), WAYS[0]), WAYS[1])


# The `second_order` check nests accumulators in a graph around every layer.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inner", "outer", "run"),
    [
        ("LayerNorm", forward, forward, "xla"),
        ("LayerNorm", forward, reverse, "xla"),
        ("LayerNorm", reverse, forward, "graph"),
        ("Pool", forward, forward, "unknown sizes"),
        ("SRU", forward, reverse, "graph"),
        ("SRU", reverse, forward, "xla"),
    ],
)
def test_each_mix_of_modes(name, inner, outer, run):
    layer, x = LAYERS[name](), tf.constant(X)
    expected = curvature(layer)(x)
    np.testing.assert_allclose(RUNS[run](curvature(layer, inner, outer))(x), expected, 1e-9)


def test_an_accumulator_around_a_traced_derived_gradient():
    weight = tf.Variable(np.float64(2))  # Which makes the trace take the derived gradient.

    def cube(x):
        def tuned(x):
            return x * x * x, lambda dy: [3 * x * x * dy]

        return with_derived_gradient(lambda x: x * x * x, tuned, x * weight)

    found = curvature(RUNS["graph"](cube), reverse, forward)(tf.constant(X))
    np.testing.assert_allclose(found, curvature(lambda x: (2 * x) ** 3)(tf.constant(X)), 1e-9)


def test_the_rules_that_tensorflow_lacks():
    def ramp(x):
        return tf.ensure_shape(tf.where(x > 0, x * x, 0), X.shape)

    nested = forward(forward(ramp, WAYS[0]), WAYS[1])
    expected = 2 * (X > 0) * WAYS[0] * WAYS[1]
    np.testing.assert_allclose(RUNS["graph"](nested)(tf.constant(X)), expected)


def test_rules_that_have_moved_stop_nothing_else(monkeypatch):
    monkeypatch.delattr(sys.modules["tensorflow.python.eager.forwardprop"], "_jvp_dispatch")
    forward_mode.add_missing_rules()
    assert forward(tf.square, 3.0)(tf.constant(2.0)) == 12
