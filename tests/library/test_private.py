"""Each thing that the library assumes of the private API of TensorFlow and Keras.

After an upgrade, a failure here says which assumption broke.
"""

import inspect
import weakref
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from layers_lib._backends.private_keras import attachments as keras_attachments
from layers_lib._backends.private_keras import calls as keras_calls
from layers_lib._backends.private_keras import files as keras_files
from layers_lib._backends.private_keras import models as keras_models
from layers_lib._backends.private_keras import scopes as keras_scopes
from layers_lib._backends.private_keras import sharing as keras_sharing
from layers_lib._backends.tensorflow import private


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
    modules = [keras_attachments, keras_calls, keras_files, keras_models, keras_scopes]
    names = [name for name, value in vars(private).items() if not inspect.ismodule(value)]
    names += [
        n for m in modules for n, f in vars(m).items() if getattr(f, "__module__", 0) == m.__name__
    ]
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("test_private*.py"))
    assert [n for n in names if n[0] != "_" and f".{n}" not in source] == []


def test_logits():
    logits = tf.constant([[0.0, 40.0]])
    probabilities = keras.activations.softmax(logits)
    assert keras_attachments.get_logits(probabilities) is logits
    copy, loss = tf.identity(probabilities), keras.losses.sparse_categorical_crossentropy
    assert loss(np.array([0]), copy) < 17
    keras_attachments.set_logits(copy, logits)
    assert loss(np.array([0]), copy) == 40


def test_masks():
    x = layers.Embedding(2, 1, mask_zero=True)(np.array([[1, 0]]))
    np.testing.assert_array_equal(keras_attachments.get_mask(x), [[True, False]])
    keras_attachments.set_mask(x, tf.constant([[False, True]]))
    np.testing.assert_array_equal(layers.GlobalAveragePooling1D()(x), x[:, 1])


def test_direction_of_a_metric():
    assert keras.metrics.MeanSquaredError()._direction == "down"
    metric = keras.metrics.Mean()
    keras_attachments.mark_lower_is_better(metric)
    assert metric._direction == "down"


def test_symbolic_scope():
    with keras.SymbolicScope():
        assert keras_calls.in_symbolic_scope()
    assert not keras_calls.in_symbolic_scope()


def test_build_is_told_from_call():
    seen = []
    Running(*[lambda *_: seen.append(keras_calls.in_build())] * 2)(tf.ones(1))
    assert seen == [True, False]


def test_the_innermost_autocast_dtype_is_the_one_that_weights_are_read_in():
    variable = keras.Variable(1.0)
    with keras_calls.autocast_to("float16"):
        assert tf.convert_to_tensor(variable).dtype == tf.float16
        with keras_calls.autocast_to("float32"):
            assert tf.convert_to_tensor(variable).dtype == tf.float32


def test_call_context_holds_training_and_the_autocast_dtype():
    contexts, seen, variable = [], [], keras.Variable(1.0)
    inner = Running(seen.append)

    def capture(_):
        contexts.append(keras_calls.CallContext())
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
        assert keras_calls.initialize_new_variables()
        assert not keras_calls.initialize_new_variables()
        keras_calls.write_through(None, variable, 2.0)
        variable.assign(3.0)
        assert keras_calls.backing_variable(variable).numpy() == 2


def test_losses():
    layer, loss = layers.Identity(), tf.ones(())

    class Scope(keras.StatelessScope):
        def add_loss(self, loss):
            super().add_loss(loss)
            self.owner = keras_calls.layer_adding_loss()

    with Scope(collect_losses=True) as scope:
        layer.add_loss(loss)
        assert (scope.owner, len(layer.losses)) == (layer, 1)
        keras_calls.forget_loss(layer, loss)
        assert not layer.losses
    layer.add_loss(loss)
    with keras_calls.losses_kept([layer]):
        layer(loss)
        assert not layer.losses
    assert len(layer.losses) == 1


def test_building_without_a_call():
    layer, x = layers.MultiHeadAttention(1, 2), tf.ones((1, 2, 3))
    keras_models.build_for_call(layer, [x], {"value": x, "training": True})
    assert len(layer.weights) == 8


def test_functional_graphs():
    class Doubled(keras_models.GraphModel):
        def run_graph(self, inputs, prepare):
            return [2 * inputs[0]]

    model = keras.Sequential([keras.Input((1,)), layers.Dense(1), layers.ReLU()])
    graph = keras_models.functional_graph(model)
    assert (keras_models.saved_kind(model), keras_models.saved_kind(graph)) == (
        "Sequential",
        "Functional",
    )
    nodes = keras_models.graph_nodes(graph)
    assert [node.operation for node in nodes] == model.layers
    assert keras_models.node_arguments(nodes[1], {id(nodes[0].outputs[0]): 5}) == ((5,), {})
    assert keras_models.inputs_of(graph) is graph.inputs[0]
    assert keras_models.last_call(graph.outputs[0])[:2] == (model.layers[1], nodes[0].outputs[0])
    assert Doubled.sharing(model)(np.ones((1, 1))) == 2


def test_tapes():
    x, variable = tf.ones(()), tf.Variable(1.0)
    assert not private.any_tape()
    with tf.GradientTape(), private.variable_watcher() as watcher:
        assert private.any_tape()
        assert private.is_recorded([variable * x])
        with private.stop_recording():
            y = variable * x
        assert not private.is_recorded([y])
        assert [id(v) for v in watcher.watched_variables()] == [id(variable)]
    with tf.autodiff.ForwardAccumulator(x, y):
        assert private.has_tangent([x]) and private.gradient_order(x)
        assert (private.has_tangent([y]), private.gradient_order(y)) == (False, 0)


def test_a_persistent_tape_counts_as_several():
    x, orders = tf.ones(()), []
    for persistent in (False, True):
        with tf.GradientTape(persistent) as tape:
            tape.watch(x)
            orders.append(private.gradient_order(x))
    assert orders == [1, 2]


def test_a_tensor_recorded_as_a_copy_forgets_its_op():
    x, other = tf.Variable(1.0), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = 5 * other
        private.record_as_copy(y, 3 * x, lambda gradient: 2 * gradient)
    assert tape.gradient(y, [x, other]) == [6, None]


def test_layer_calls_are_reported_to_every_listener():
    inner, outer_seen, inner_seen = layers.ReLU(), [], []
    outer = Running(lambda _: inner(tf.ones(1)))
    outer(tf.ones(1))
    with (
        keras_calls.on_layer_calls(outer_seen.append),
        keras_calls.on_layer_calls(inner_seen.append),
    ):
        outer(tf.ones(1))
    assert outer_seen == inner_seen and [*dict.fromkeys(outer_seen)] == [outer, inner]


def test_erased_tensors_are_released():
    variable = tf.Variable(1.0)
    with tf.GradientTape():
        start = private.next_serial()
        y = tf.tanh(variable)
        reference, y = weakref.ref(y), tf.tanh(y)
        assert start < private.serial(y) < private.next_serial()
        assert reference() is not None
        private.erase_from_tapes(range(private.serial(y), start, -1))
        assert reference() is None


def test_eager_ops_and_function_calls_are_reported():
    x, seen = tf.ones(2), []
    shuffle = tf.function(tf.random.shuffle).get_concrete_function(x)
    with private.on_eager_ops(lambda kind, inputs, outputs, attributes: seen.append(kind)):
        shuffle(tf.tanh(x))
    assert [private.is_stateful_op(kind) for kind in seen] == [False, None]
    nodes = private.function_definition(seen[1]).node_def
    assert any(private.is_stateful_op(node.op) for node in nodes)


def test_graphs():
    variable = tf.Variable(1.0, dtype="float64")
    assert private.variable_dtype(variable.handle) == tf.float64

    def trace(x):
        graph, handle = tf.compat.v1.get_default_graph(), private.captured(variable.handle)
        assert [id(t) for t in private.captures(graph)[0]] == [id(variable.handle), id(handle)]
        assert private.variable_dtype(handle) == tf.float64
        assert private.enclosing_graph(graph) is None

        def branch():
            assert private.enclosing_graph(tf.compat.v1.get_default_graph()) is graph
            return private.in_xla_context()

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
        return opaque(private.converted_like_caller(absolute), x)

    assert outer(tf.constant(-1)) == 1


def test_a_layer_shared_across_nested_models_loads_once(tmp_path):
    tracking = []

    class Noting(layers.Dense):
        def get_config(self):
            tracking.append(keras_sharing.is_saving_or_loading())
            return super().get_config()

    shared, x = Noting(2), keras.Input((2,))
    keras_sharing.keep_shared(shared)
    y = keras.Sequential([shared])(keras.Sequential([shared])(x))
    keras.Model(x, y).save(tmp_path / "m.keras")
    assert all(tracking) and not keras_sharing.is_saving_or_loading()
    assert len(keras.saving.load_model(tmp_path / "m.keras", {"Noting": Noting}).weights) == 2


def test_a_call_off_the_graph_leaves_no_node():
    dense, x = layers.Dense(2), keras.Input((3,))
    assert keras_models.call_off_graph(dense, x).shape == (None, 2)
    y = dense(x)
    assert dense.output is y


def test_a_lambda_is_copied_whole():
    layer = layers.Lambda(lambda x, by: x * by, (3,), arguments={"by": 2.0}, dtype="float64")
    copy = keras_models.copy_of_lambda(layer, "copy")
    assert (copy.name, copy.compute_output_shape((5, 1))) == ("copy", (5, 3))
    np.testing.assert_array_equal(copy(np.ones(1)).numpy(), np.array([2.0]), strict=True)


def test_parts_include_nested_layers_and_bare_ops():
    x, dense = keras.Input([2]), layers.Dense(1)
    model = keras.Sequential([keras.Model(x, keras.ops.sqrt(dense(x)))])
    parts = keras_models.parts(model)
    assert model in parts and dense in parts and "Sqrt" in [type(p).__name__ for p in parts]


def test_eager_device_scope():
    seen = [private.eager_device_scope()]
    with tf.device("CPU:1"):
        tf.function(lambda: seen.append(private.eager_device_scope()), autograph=False)()
    assert seen[0] == "" and seen[1].endswith("CPU:1")


def test_settings_of_a_thread():
    with keras.StatelessScope() as scope:
        assert keras_calls.stateless_scope() is scope
        with keras_calls.keras_globals(stateless_scope=None):
            variable = keras.Variable(1.0)  # A stateless scope refuses this.
    assert variable.numpy() == 1
    seen = []
    layer = Running(lambda _: seen.append(keras_calls.in_stateless_call()))
    layer(tf.ones(1))
    layer.stateless_call([], [], tf.ones(1))
    assert seen == [False, True]
    keras.random.normal([1])
    assert isinstance(
        keras_calls.thread_settings()["global_seed_generator"], keras.random.SeedGenerator
    )
