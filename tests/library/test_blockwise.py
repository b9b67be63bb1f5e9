"""The tuned paths of layer norm and the logistic loss, at sizes that reach them."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import layers_lib as ll
from layers_lib._backends.tensorflow import blockwise, private

DEPTH = 500  # Which is also 50 components of 3 channels.
BLOCK = 1040  # Rows in a block of layer norm; the loss has 512.
GAMMA, BETA = np.random.default_rng(0).normal(size=(2, DEPTH))


def layer_norm(x):
    return ll.layer_norm(x, GAMMA, BETA)


def logistic_loss(x):
    labels = tf.reshape(tf.range(3 * tf.shape(x)[0]) * 51 % 256, [-1, 3])
    return ll.discretized_mix_logistic_loss(labels, x)


FUNCTIONS = pytest.mark.parametrize("function", [layer_norm, logistic_loss])


def rows(count):
    return tf.constant(np.random.default_rng(count).normal(size=(count, DEPTH)))


def two_orders(function, x):
    """The value, a gradient, and the gradient of a penalty on it."""
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = function(x)
            loss = tf.sin(y)
        first = inner.gradient(loss, x)
        penalty = tf.square(first)
    return y, first, outer.gradient(penalty, x)


def by_autodiff(function, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private, "is_recorded", lambda _: False)
        return two_orders(function, x)


def assert_all_close(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-8, atol=1e-9)


def traced(function, count, **options):
    signature = [tf.TensorSpec([count, DEPTH], tf.float64)]
    return tf.function(function, signature, autograph=False, **options)


def nodes(concrete):
    graph = concrete.graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def calls_xla(function):
    attributes = (node.attr for node in nodes(function.get_concrete_function()))
    return any("_XlaMustCompile" in each and each["_XlaMustCompile"].b for each in attributes)


def test_the_private_api_that_chooses_a_path():
    x, other = tf.ones(2), tf.ones(2)
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(other, other):
        tape.watch(x)
        with private.stop_recording():
            hidden = 2 * x
        assert [private.is_recorded([t]) for t in (2 * x, hidden, other)] == [True, False, False]
        assert [private.has_tangent([t]) for t in (x, 2 * other)] == [False, True]
    for jit_compile in (False, True):
        probe = tf.function(lambda: private.in_xla_context(), jit_compile=jit_compile)
        assert bool(probe()) is jit_compile


def test_blocks_and_remainder_are_joined_in_order_and_summed():
    def function(x, scale):
        return [x * scale], [tf.reduce_sum(x, 0)]

    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def run(x):
        return blockwise.run(function, [x], [tf.constant(3.0)], block_elements=32)

    for count in [0, 1, 15, 16, 17, 48, 53]:
        x = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
        (scaled,), (total,) = run(x)
        np.testing.assert_array_equal(scaled, 3 * x)
        np.testing.assert_array_equal(total, x.sum(0))


@pytest.mark.slow
@FUNCTIONS
def test_one_trace_is_right_to_second_order_at_any_size(function):
    step = traced(lambda x: two_orders(function, x), None)
    assert calls_xla(step)
    for count in [0, 3, 1024, BLOCK, BLOCK + 7]:
        assert_all_close(step(rows(count)), by_autodiff(function, rows(count)))


@pytest.mark.slow
@FUNCTIONS
def test_eager_mode_and_fixed_shapes_are_right_to_second_order(function):
    x = rows(BLOCK + 7)
    expected, step = by_autodiff(function, x), traced(lambda x: two_orders(function, x), len(x))
    assert calls_xla(step)
    assert_all_close(step(x), expected)
    assert_all_close(two_orders(function, x), expected)


@FUNCTIONS
def test_a_tape_around_a_traced_function(function):
    x = rows(5)
    assert_all_close(two_orders(traced(function, None), x), by_autodiff(function, x))


@pytest.mark.slow
@pytest.mark.parametrize("count", [None, BLOCK + 7])
def test_a_tape_around_a_traced_layer_sees_its_weights(count):
    layer, x = ll.LayerNorm(dtype="float64"), rows(BLOCK + 7)
    layer.build(x.shape)
    layer.set_weights([GAMMA, BETA])
    step = traced(lambda x: layer(x), count)
    assert_all_close(two_orders(step, x), by_autodiff(layer_norm, x))
    assert calls_xla(step)


@FUNCTIONS
def test_a_tape_around_a_traced_gradient(function):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(function(x))
        return tape.gradient(loss, x)

    x = rows(BLOCK + 7)
    with tf.GradientTape() as tape:
        tape.watch(x)
        penalty = tf.square(traced(gradient, None)(x))
    assert_all_close([tape.gradient(penalty, x)], by_autodiff(function, x)[2:])


@FUNCTIONS
def test_hessian_vector_products_in_forward_mode(function):
    x = rows(3)
    _, first, second = by_autodiff(function, x)
    with tf.autodiff.ForwardAccumulator(x, 2 * first) as accumulator:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(function(x))
        gradient = tape.gradient(loss, x)
    assert_all_close([accumulator.jvp(gradient)], [second])


def test_a_tangent_that_enters_after_the_layer():
    x, factor = rows(3), tf.constant(2.0, tf.float64)
    with tf.autodiff.ForwardAccumulator(factor, factor) as accumulator:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = factor * tf.sin(layer_norm(x))
        gradient = tape.gradient(loss, x)
    assert_all_close([accumulator.jvp(gradient)], [2 * by_autodiff(layer_norm, x)[1]])


def test_one_tensor_as_input_and_weight():
    def function(x):
        return ll.layer_norm(x, x, x)

    assert_all_close(two_orders(function, rows(1)[0]), by_autodiff(function, rows(1)[0]))


@FUNCTIONS
def test_a_vectorized_jacobian(function):
    def summed(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(function(x))) * tf.constant([1, 2], tf.float64)
        return tape.jacobian(loss, x)

    x = rows(BLOCK + 7)
    first = by_autodiff(function, x)[1]
    assert_all_close(traced(summed, None)(x), [first, 2 * first])


@pytest.mark.parametrize("count", [0, 7, BLOCK + 7])
def test_a_step_that_was_traced_with_blocks_can_be_compiled_whole(count):
    x, step = rows(count), traced(lambda x: two_orders(layer_norm, x)[:2], None)
    assert_all_close(step(x), traced(lambda x: step(x), None, jit_compile=True)(x))


def loops(function):
    return any("While" in node.op for node in nodes(function.get_concrete_function()))


@pytest.mark.slow
@pytest.mark.parametrize("count", [5 * 512, 5 * 512 + 7])
def test_a_large_loss_runs_in_blocks_within_xla(count):
    x, step = rows(count), traced(lambda x: two_orders(logistic_loss, x), count, jit_compile=True)
    assert loops(step)
    assert_all_close(step(x), by_autodiff(logistic_loss, x))


@pytest.mark.slow
def test_blocks_within_xla_can_be_vectorized():
    def each(x):
        return tf.vectorized_map(lambda x: two_orders(logistic_loss, x)[1], tf.stack([x, -x]))

    x = rows(5 * 512 + 7)
    expected = [by_autodiff(logistic_loss, sign * x)[1] for sign in (1, -1)]
    assert_all_close(traced(each, len(x), jit_compile=True)(x), expected)


@pytest.mark.slow
def test_a_count_that_depends_on_data_compiles():
    def of_chosen_rows(x):
        chosen = tf.boolean_mask(x, x[:, 0] > 0)
        return tf.reduce_sum(
            ll.discretized_mix_logistic_loss(tf.cast(chosen[:, :3] > 0, "int32"), chosen)
        )

    x = rows(5 * 512)
    step = traced(lambda x: two_orders(of_chosen_rows, x)[:1], len(x), jit_compile=True)
    assert_all_close(step(x), [of_chosen_rows(x)])


def test_replicas_share_the_cached_traces(mirrored):
    strategy, x = mirrored, rows(BLOCK + 7)
    parts = strategy.experimental_distribute_values_from_function(
        lambda context: x[context.replica_id_in_sync_group :]
    )
    step = tf.function(lambda: strategy.run(lambda x: two_orders(layer_norm, x)[1], [parts]))
    first = by_autodiff(layer_norm, x)[1]
    assert_all_close(strategy.experimental_local_results(step()), [first, first[1:]])


def test_a_trained_model_exports_with_ordinary_ops(tmp_path):
    x = rows(BLOCK + 7).numpy().astype(np.float32)[None]
    model = keras.Sequential([keras.Input((None, DEPTH)), ll.LayerNorm()])
    model.compile("sgd", "mse")
    model.fit(x, x + 1, verbose=0)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert not calls_xla(loaded.serve)
    np.testing.assert_allclose(loaded.serve(x), model(x), atol=1e-5)

    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    runner = Interpreter(model_content=converted).get_signature_runner()
    (y,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    np.testing.assert_allclose(y, model(x), atol=1e-5)


COUNT_COMPILATIONS = """
import pathlib, sys
import keras, numpy as np, tensorflow as tf
import layers_lib as ll

model = keras.Sequential([keras.Input((None, 500)), ll.LayerNorm(), ll.LayerNorm()])
model.compile("sgd", ll.DiscretizedMixLogisticLoss(), jit_compile=False)
signature = tf.TensorSpec([1, None, 500]), tf.TensorSpec([1, None, 3])

def train(lengths):
    batches = [(tf.ones([1, n, 500]), tf.ones([1, n, 3])) for n in lengths]
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)
    model.fit(data, verbose=0, shuffle=False)
    for batch in batches:
        model.train_step(batch)  # Eagerly.

def report():
    print(len(list(pathlib.Path(sys.argv[1]).glob("*before_optimizations.txt"))))

train([1100, 1200])  # Keras traces the first shape as it is, and then for any length.
report()
train([5, 700, 1101, 2200])
report()
"""


@pytest.mark.slow
def test_batches_of_varying_length_compile_nothing_new(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", COUNT_COMPILATIONS, tmp_path],
        env={**os.environ, "XLA_FLAGS": f"--xla_dump_to={tmp_path}", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    # The loss; and for each trace, a forward and a backward pass that the two layers share.
    assert result.stdout.split() == ["5", "5"]
