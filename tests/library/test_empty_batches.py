"""A graph for any batch size, given no examples: a replica's share of a short last batch."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import layers_lib as ll

X = np.random.default_rng(0).standard_normal((5, 6, 6, 4), np.float32)


def causal(filters, **options):
    return ll.Conv(filters, 2, padding="causal", **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [causal(4, groups=4), ll.Conv(3, 3, padding="valid"), ll.Pool(2)],
        lambda: [ll.Recompute(causal(5, separable=True)), ll.Pool(2, mode="average")],
        lambda: [ll.ReversibleStack([(causal(2), causal(2)), (causal(2), causal(2, groups=2))])],
    ],
    ids=["convolutions", "recomputed", "reversible"],
)
def test_a_replica_with_no_examples_changes_nothing(make, mirrored):
    results = []
    for scope in (mirrored.scope(), contextlib.nullcontext()):
        keras.utils.set_random_seed(0)
        with scope:
            model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(4), *make()])
            model.compile("sgd", ll.CrossEntropyLoss(), jit_compile=False)
        labels = np.zeros((5, *model.output_shape[1:-1]), int)
        model.fit(X, labels, batch_size=4, shuffle=False, verbose=0)
        results.append([*model.get_weights(), model.predict(X, batch_size=4, verbose=0)])
    for found, due in zip(*results, strict=True):
        np.testing.assert_allclose(found, due, atol=1e-5)


@pytest.mark.parametrize("tape_is_inside", [True, False])
def test_a_depthwise_kernel_gets_no_gradient_from_no_examples(tape_is_inside):
    layer = ll.Conv(8, 3, groups=8, dtype="float64")  # Not oneDNN's op, which writes zeros.
    layer.build((None, 6, 8))
    traced = tf.function(input_signature=[tf.TensorSpec((None, 6, 8), "float64")])
    forward = layer if tape_is_inside else traced(layer)

    def slope(x):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(forward(x))
        return tape.gradient(total, layer.kernel)

    run = traced(slope) if tape_is_inside else slope
    for rows in [2, 0] * 10:  # Each leaves memory behind for the next.
        due = np.broadcast_to(rows * np.array([5, 6, 5])[:, None, None], (3, 1, 8))
        np.testing.assert_array_equal(run(tf.ones((rows, 6, 8), "float64")), due)


def test_an_exported_convolution_does_not_look_at_the_batch_size(tmp_path):
    model = keras.Sequential([keras.Input(X.shape[1:]), ll.Conv(5, 3, separable=True)])
    model.export(tmp_path, verbose=False)
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    ops = Interpreter(model_content=converted)._get_ops_details()
    assert [op["op_name"] for op in ops] == ["DEPTHWISE_CONV_2D", "CONV_2D"]
