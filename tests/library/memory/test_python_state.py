"""Blocks that lean on Python: names that are rebound, and tensors that leave by a side door."""

import dataclasses
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

MODES = ["eager", "graph"]
FACTOR = 1.0


def both(model):
    """Returns `model(wrap, x)` as functions of `x`: plain, and recomputed."""
    return [lambda x, wrap=wrap: model(wrap, x) for wrap in (lambda f: f, ll.recompute_grad)]


def test_loop_variable_in_fit():
    class Scales(keras.Layer):
        def call(self, x):
            for k in (2.0, 3.0, 4.0):
                x = ll.recompute_grad(lambda x: x * k)(x)  # noqa: B023
            return x

    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), dense, Scales()])
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: y)
    model.fit(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
    assert dense.kernel.numpy() == 1 - 24


@pytest.mark.parametrize("mode", MODES)
def test_layers_tensors_helpers_and_globals_of_a_loop(mode, x, assert_same):
    blocks = [layers.Dense(6, "tanh") for _ in range(2)]

    def model(wrap, x):
        global FACTOR

        def helper(h):
            return block(h) * skip

        for index, block in enumerate(blocks, 1):  # noqa: B007
            FACTOR, skip = index + 1.0, tf.cos(x)
            x = wrap(lambda h: helper(h) * FACTOR * index)(x)  # noqa: B023, F821
        del index
        return x

    assert_same(*both(model), [x], blocks, mode)
    assert FACTOR == 3


class Reversing(keras.Layer):
    """Only its gradient depends on `strength`, so no op of a pass shows that."""

    def __init__(self):
        super().__init__()
        self.strength = 1.0
        self.config = types.SimpleNamespace(gain=1.0)
        self.calls = 0

    def call(self, x):
        self.calls += 1
        strength = self.strength * self.config.gain
        return tf.custom_gradient(lambda x: (x, lambda dy: -strength * dy))(x)


@pytest.mark.parametrize("mode", MODES)
def test_attributes_that_change_after_the_call(mode, x, assert_same):
    reversing, dropout, norm = Reversing(), layers.Dropout(0.1), layers.BatchNormalization()
    block = keras.Sequential([keras.Input((4, 6)), reversing, dropout, norm])

    def model(wrap, x):
        norm.trainable, reversing.calls = True, 0
        for reversing.strength, dropout.rate in [(2.0, 0.2), (3.0, 0.5)]:
            reversing.config.gain = -reversing.strength
            x = wrap(block)(x, training=True)
        norm._trainable = False  # As `trainable` does, but leaves the weights to be compared.
        return x

    assert_same(*both(model), [x], [block], mode, tolerance=1e-4)
    assert (reversing.strength, dropout.rate, reversing.calls) == (3.0, 0.5, 4)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


class Opaque:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("mode", MODES)
def test_tensors_inside_objects(mode, x, assert_same):
    dense = layers.Dense(6, "tanh")

    def block(x):
        h = dense(x)
        return Record([types.SimpleNamespace(value=h * x), "text"]), Opaque(tf.sin(h))

    def model(wrap, x):
        record, opaque = wrap(block)(x)
        return record.value[0].value, opaque.value, wrap(lambda x: Opaque(dense(x)))(x).value

    assert_same(*both(model), [x], [dense], mode)


def test_a_dataclass_is_recomputed_in_a_graph(x):
    calls = []

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ll.recompute_grad(lambda x: calls.append(1) or Record(x * x))(x).value
        return tape.gradient(y, x)

    np.testing.assert_allclose(step(x), 2 * x)
    assert len(calls) == 2


class Keeps(keras.Layer):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = layers.Dense(3, "tanh"), layers.Dropout(0.3)

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, x):
        self.hidden = self.dropout(self.dense(x), training=True)
        self.unused = (self.hidden * 0) ** 0.5  # An infinite slope, which nobody asks for.
        self.returned = tf.sin(self.hidden)
        return self.returned


def reversible_formula(blocks):
    def formula(x):
        a, b = tf.split(x, 2, -1)
        for block in blocks:
            a, b = b, a + block(b)
        return tf.concat([a, b], -1)

    return formula


@pytest.mark.parametrize(("mode", "order"), [("eager", 1), ("eager", 2), ("graph", 1)])
@pytest.mark.parametrize("kind", ["stack", "reversible"])
def test_tensors_stored_on_layers(kind, mode, order, x, assert_same):
    blocks = [Keeps() for _ in range(4)]
    if kind == "stack":
        networks = lambda x: keras.Sequential.call(chain, x), ll.RecomputeStack(blocks)
        chain = keras.Sequential(blocks)
    else:
        networks = reversible_formula(blocks), ll.ReversibleStack([blocks[:2], blocks[2:]])
    plain, wrapped = (
        lambda x, f=f: [f(x), blocks[1].hidden, blocks[2].returned, blocks[3].hidden]
        for f in networks
    )
    assert_same(plain, wrapped, [x], blocks, mode, order=order, tolerance=1e-4)


def test_a_stored_tensor_does_not_keep_the_activations_behind_it(x):
    stored, hidden, weight = [], [], tf.Variable(2.0)

    def block(x):
        h = tf.tanh(x * weight)
        hidden.append(weakref.ref(h))
        stored.append(tf.reduce_sum(h * h))
        return x

    with tf.GradientTape() as tape:
        ll.recompute_grad(block)(tf.constant(x))
    assert hidden[0]() is None
    h = np.tanh(2 * x)
    np.testing.assert_allclose(
        tape.gradient(stored[0], weight), np.sum(2 * h * (1 - h * h) * x), 1e-5
    )


def test_a_tensor_handed_between_reversible_layers_is_refused_in_eager_mode(x):
    first, box = Keeps(), types.SimpleNamespace()
    second = layers.Lambda(lambda x: x * getattr(box.layer, "hidden", 1), output_shape=(4, 3))
    box.layer = first
    with tf.GradientTape(), pytest.raises(ValueError, match="an earlier layer of `blocks` stored"):
        ll.ReversibleStack([(first, second)])(x)


@pytest.mark.parametrize("traced", [False, True])
def test_another_route_in_the_replay_is_no_change(traced, x):
    norm, inner = ll.LayerNorm(), tf.function(tf.sin, autograph=False)
    norm.build(x.shape)
    norm.trainable, x, slopes = False, tf.constant(x), []
    for wrap in (lambda f: f, ll.recompute_grad):
        forward = lambda x, wrap=wrap: wrap(lambda x: inner(norm(x)))(x)  # noqa: E731
        with tf.GradientTape(persistent=not traced) as tape:
            tape.watch(x)
            y = tf.function(forward, autograph=False)(x) if traced else forward(x)
        slopes.append(tape.gradient(y, x))
    np.testing.assert_allclose(*slopes, atol=1e-5)


@pytest.mark.parametrize("kind", ["CrossReplicaSum", "AllToAll"])
def test_a_tpu_reduction_is_traced_in_both_passes(kind):
    splitting = {"concat_dimension": 0, "split_dimension": 0, "split_count": 1}

    def block(x):
        options = splitting if kind == "AllToAll" else {}
        return tf.sin(getattr(tf.raw_ops, kind)(input=x, group_assignment=[[0]], **options))

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ll.recompute_grad(block)(x)
        return tape.gradient(y, x)

    graph = step.get_concrete_function(tf.ones(2)).graph
    assert [op.type for op in graph.get_operations()].count(kind) == 3  # And the gradient's.


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    ("make", "key"),
    [(lambda: {"gain": 2.0}, "gain"), (lambda: [1.0, np.float32(2)], 1)],
    ids=["dict", "list"],
)
def test_a_number_in_a_container_that_only_a_custom_gradient_uses(make, key, graph):
    config = types.SimpleNamespace(nested={"settings": make()})

    def block(x):
        gain = config.nested["settings"][key]
        return tf.custom_gradient(lambda x: (x * 3, lambda dy: dy * 3 * gain))(x)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = ll.recompute_grad(block)(x)
        config.nested["settings"][key] = 3.0
        return tape.gradient(y, x)

    assert (tf.function(step, autograph=False) if graph else step)(tf.ones(())) == 6
    assert config.nested["settings"][key] == 3
