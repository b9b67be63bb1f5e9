"""Each thing that `layers_lib._private` assumes of TensorFlow and Keras.

After an upgrade, a failure here says which assumption broke.
"""

import inspect
import weakref
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from layers_lib import _private


class Running(keras.Layer):
    def __init__(self, in_call, in_build=lambda: None, **kwargs):
        super().__init__(**kwargs)
        self.in_call, self.in_build = in_call, in_build

    def build(self, input_shape):
        self.in_build()

    def call(self, x, training=None):
        self.in_call(training)
        return x


def test_every_name_is_pinned_here():
    names = [name for name, value in vars(_private).items() if not inspect.ismodule(value)]
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_private*.py"))
    assert [n for n in names if n[0] != "_" and f"_private.{n}" not in source] == []


def test_logits():
    logits = tf.constant([[0.0, 40.0]])
    probabilities = keras.activations.softmax(logits)
    assert _private.get_logits(probabilities) is logits
    copy, loss = tf.identity(probabilities), keras.losses.sparse_categorical_crossentropy
    assert loss(np.array([0]), copy) < 17
    _private.set_logits(copy, logits)
    assert loss(np.array([0]), copy) == 40


def test_masks():
    x = layers.Embedding(2, 1, mask_zero=True)(np.array([[1, 0]]))
    np.testing.assert_array_equal(_private.get_mask(x), [[True, False]])
    _private.set_mask(x, tf.constant([[False, True]]))
    np.testing.assert_array_equal(layers.GlobalAveragePooling1D()(x), x[:, 1])


def test_direction_of_a_metric():
    assert keras.metrics.MeanSquaredError()._direction == "down"
    metric = keras.metrics.Mean()
    _private.mark_lower_is_better(metric)
    assert metric._direction == "down"


def test_symbolic_scope():
    with keras.SymbolicScope():
        assert _private.in_symbolic_scope()
    assert not _private.in_symbolic_scope()


def test_build_is_told_from_call():
    seen = []
    Running(*[lambda *_: seen.append(_private.in_build())] * 2)(tf.ones(1))
    assert seen == [True, False]


def test_the_innermost_autocast_dtype_is_the_one_that_weights_are_read_in():
    variable = keras.Variable(1.0)
    with _private.autocast_to("float16"):
        assert tf.convert_to_tensor(variable).dtype == tf.float16
        with _private.autocast_to("float32"):
            assert tf.convert_to_tensor(variable).dtype == tf.float32


def test_call_context_holds_training_and_the_autocast_dtype():
    contexts, seen, variable = [], [], keras.Variable(1.0)
    inner = Running(seen.append)

    def capture(_):
        contexts.append(_private.CallContext())
        inner(tf.ones(1), training=False)
        contexts[0].rewind()
        inner(tf.ones(1))

    Running(capture, dtype="mixed_float16")(tf.ones(1), training=True)
    with contexts[0].restored():
        assert variable.dtype == "float16"
        inner(tf.ones(1))
    inner(tf.ones(1))
    assert seen == [False, True, True, None]


def test_variables_in_a_stateless_scope():
    with keras.StatelessScope():
        variable = keras.Variable("ones", ())
        assert _private.initialize_new_variables()
        assert not _private.initialize_new_variables()
        _private.write_through(None, variable, 2.0)
        variable.assign(3.0)
        assert _private.backing_variable(variable).numpy() == 2


def test_losses():
    layer, loss = layers.Identity(), tf.ones(())

    class Scope(keras.StatelessScope):
        def add_loss(self, loss):
            super().add_loss(loss)
            self.owner = _private.layer_adding_loss()

    with Scope(collect_losses=True) as scope:
        layer.add_loss(loss)
        assert (scope.owner, len(layer.losses)) == (layer, 1)
        _private.forget_loss(layer, loss)
        assert not layer.losses
    layer.add_loss(loss)
    with _private.losses_kept([layer]):
        layer(loss)
        assert not layer.losses
    assert len(layer.losses) == 1


def test_building_without_a_call():
    layer, x = layers.MultiHeadAttention(1, 2), tf.ones((1, 2, 3))
    _private.build_for_call(layer, [x], {"value": x, "training": True})
    assert len(layer.weights) == 8


def test_functional_graphs():
    class Doubled(_private.GraphModel):
        def run_graph(self, inputs, prepare):
            return [2 * inputs[0]]

    model = keras.Sequential([keras.Input((1,)), layers.Dense(1), layers.ReLU()])
    graph = _private.functional_graph(model)
    assert (_private.saved_kind(model), _private.saved_kind(graph)) == ("Sequential", "Functional")
    nodes = _private.graph_nodes(graph)
    assert [node.operation for node in nodes] == model.layers
    assert _private.node_arguments(nodes[1], {id(nodes[0].outputs[0]): 5}) == ((5,), {})
    assert Doubled.sharing(model)(np.ones((1, 1))) == 2


def test_tapes():
    x, variable = tf.ones(()), tf.Variable(1.0)
    assert not _private.any_tape()
    with tf.GradientTape(), _private.variable_watcher() as watcher:
        assert _private.any_tape()
        assert _private.is_recorded([variable * x])
        with _private.stop_recording():
            y = variable * x
        assert not _private.is_recorded([y])
        assert [id(v) for v in watcher.watched_variables()] == [id(variable)]
    with tf.autodiff.ForwardAccumulator(x, y):
        assert _private.has_tangent([x]) and _private.gradient_order(x)
        assert (_private.has_tangent([y]), _private.gradient_order(y)) == (False, 0)


def test_a_persistent_tape_counts_as_several():
    x, orders = tf.ones(()), []
    for persistent in (False, True):
        with tf.GradientTape(persistent) as tape:
            tape.watch(x)
            orders.append(_private.gradient_order(x))
    assert orders == [1, 2]


def test_a_tensor_recorded_as_a_copy_forgets_its_op():
    x, other = tf.Variable(1.0), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = 5 * other
        _private.record_as_copy(y, 3 * x, lambda gradient: 2 * gradient)
    assert tape.gradient(y, [x, other]) == [6, None]


def test_layer_calls_are_reported_to_every_listener():
    inner, outer_seen, inner_seen = layers.ReLU(), [], []
    outer = Running(lambda _: inner(tf.ones(1)))
    outer(tf.ones(1))
    with _private.on_layer_calls(outer_seen.append), _private.on_layer_calls(inner_seen.append):
        outer(tf.ones(1))
    assert outer_seen == inner_seen and [*dict.fromkeys(outer_seen)] == [outer, inner]


def test_erased_tensors_are_released():
    variable = tf.Variable(1.0)
    with tf.GradientTape():
        start = _private.next_serial()
        y = tf.tanh(variable)
        reference, y = weakref.ref(y), tf.tanh(y)
        assert start < _private.serial(y) < _private.next_serial()
        assert reference() is not None
        _private.erase_from_tapes(range(_private.serial(y), start, -1))
        assert reference() is None


def test_eager_ops_and_function_calls_are_reported():
    x, seen = tf.ones(2), []
    shuffle = tf.function(tf.random.shuffle).get_concrete_function(x)
    with _private.on_eager_ops(lambda kind, inputs, outputs, attributes: seen.append(kind)):
        shuffle(tf.tanh(x))
    assert [_private.is_stateful_op(kind) for kind in seen] == [False, None]
    nodes = _private.function_definition(seen[1]).node_def
    assert any(_private.is_stateful_op(node.op) for node in nodes)


def test_graphs():
    variable = tf.Variable(1.0, dtype="float64")
    assert _private.variable_dtype(variable.handle) == tf.float64

    def trace(x):
        graph, handle = tf.compat.v1.get_default_graph(), _private.captured(variable.handle)
        assert [id(t) for t in _private.captures(graph)[0]] == [id(variable.handle), id(handle)]
        assert _private.variable_dtype(handle) == tf.float64
        assert _private.enclosing_graph(graph) is None

        def branch():
            assert _private.enclosing_graph(tf.compat.v1.get_default_graph()) is graph
            return _private.in_xla_context()

        return tf.cond(x, branch, branch)

    assert [tf.function(trace, jit_compile=jit)(tf.constant(True)) for jit in (False, True)] == [
        False,
        True,
    ]


def test_autograph_reaches_through_unconverted_code():
    def absolute(x):
        return x if x > 0 else -x

    opaque = tf.autograph.experimental.do_not_convert(lambda fn, x: fn(x))

    @tf.function
    def outer(x):
        return opaque(_private.converted_like_caller(absolute), x)

    assert outer(tf.constant(-1)) == 1


def test_a_layer_shared_across_nested_models_loads_once(tmp_path):
    tracking = []

    class Noting(layers.Dense):
        def get_config(self):
            tracking.append(_private.is_saving_or_loading())
            return super().get_config()

    shared, x = Noting(2), keras.Input((2,))
    _private.keep_shared(shared)
    y = keras.Sequential([shared])(keras.Sequential([shared])(x))
    keras.Model(x, y).save(tmp_path / "m.keras")
    assert all(tracking) and not _private.is_saving_or_loading()
    assert len(keras.saving.load_model(tmp_path / "m.keras", {"Noting": Noting}).weights) == 2


def test_a_call_off_the_graph_leaves_no_node():
    dense, x = layers.Dense(2), keras.Input((3,))
    assert _private.call_off_graph(dense, x).shape == (None, 2)
    y = dense(x)
    assert dense.output is y


def test_a_lambda_is_copied_whole():
    layer = layers.Lambda(lambda x, by: x * by, (3,), arguments={"by": 2.0}, dtype="float64")
    copy = _private.copy_of_lambda(layer, "copy")
    assert (copy.name, copy.compute_output_shape((5, 1))) == ("copy", (5, 3))
    np.testing.assert_array_equal(copy(np.ones(1)).numpy(), np.array([2.0]), strict=True)


def test_parts_include_nested_layers_and_bare_ops():
    x, dense = keras.Input([2]), layers.Dense(1)
    model = keras.Sequential([keras.Model(x, keras.ops.sqrt(dense(x)))])
    parts = _private.parts(model)
    assert model in parts and dense in parts and "Sqrt" in [type(p).__name__ for p in parts]


def test_eager_device_scope():
    seen = [_private.eager_device_scope()]
    with tf.device("CPU:1"):
        tf.function(lambda: seen.append(_private.eager_device_scope()), autograph=False)()
    assert seen[0] == "" and seen[1].endswith("CPU:1")
