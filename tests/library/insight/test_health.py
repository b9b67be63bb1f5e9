import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import layers_lib as ll

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(
    ("values", "health"),
    [
        ([NAN, -INF, INF, -1, -0.0, 2, 3], [1, 2, 1, 1, 2, -1, 3, 1, 2.5]),
        ([NAN, INF], [1, 1, 0, 0, 0, NAN, NAN, NAN, NAN]),
        ([], [0, 0, 0, 0, 0, NAN, NAN, NAN, NAN]),
        ([-32768, 32768], [0, 0, 1, 0, 1, -32768, 32768, 0, 2**30]),
    ],
)
def test_health(values, health, dtype, jit_compile):
    found = tf.function(ll.tensor_health, jit_compile=jit_compile)(tf.constant(values, dtype))
    np.testing.assert_array_equal(found, health)
    assert found._fields[:5] == ("nan", "infinite", "negative", "zero", "positive")


@pytest.mark.parametrize("jit_compile", [False, True])
def test_only_a_result_that_is_too_large_overflows(jit_compile):
    health = tf.function(ll.tensor_health, jit_compile=jit_compile)
    assert health(tf.fill([1000], 3e38))[-2:] == (np.float32(3e38), 0)
    np.testing.assert_allclose(health(tf.constant([-1e19, 1e19] * 500)).variance, 1e38, 1e-5)
    assert health(tf.constant([-3e38, 3e38]))[-2:] == (0, INF)


@pytest.mark.parametrize(
    "x",
    [
        [0, 0, 1, 1],
        np.array([False, True, True, False]),
        np.array([0, 0, 1, 1], np.uint8),
        lambda: keras.Variable([0.0, 0, 1, 1]),
        lambda: tf.ragged.constant([[0.0], [0, 1, 1]]),
        lambda: tf.SparseTensor([[3], [0]], [1.0, 1.0], [4]),
        lambda: tf.IndexedSlices(
            tf.constant([0.5, 1, 0.5]), tf.constant([0, 1, 0]), tf.constant([4])
        ),
    ],
)
def test_any_kind_of_tensor(x):
    found = ll.tensor_health(x() if callable(x) else x)
    np.testing.assert_array_equal(found, [0, 0, 0, 2, 2, 0, 1, 0.5, 0.25])


X = np.array([[0.0, 1.0], [2.0, 3.0]])


def net(*parts, loss=None):
    model = keras.Sequential([keras.Input([2]), *parts], name="net")
    if loss:
        model.compile("sgd", loss)
    return model


def unit(name):
    return layers.Dense(2, kernel_initializer="identity", name=name)


def root():
    return layers.Lambda(ops.sqrt, name="root")


class Around(keras.Layer):
    def __init__(self, before, after):
        super().__init__(name="block")
        self.before, self.inner, self.after = before, unit("inner"), after

    def call(self, x):
        return self.after(self.inner(self.before(x)))


class RootOfAWeight(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight((), "zeros")

    def call(self, x):
        return x + ops.sqrt(self.w)


def functional(op):
    x = keras.Input([2])
    return keras.Model(x, unit("b")(op(unit("a")(x))), name="net")


@pytest.mark.parametrize(
    ("model", "name", "stage"),
    [
        (
            lambda: net(unit("a"), layers.Lambda(ops.log, name="log"), unit("b")),
            "net/log",
            "output",
        ),
        (lambda: net(unit("a"), root(), unit("b")), "net/root", "gradient"),
        (lambda: net(unit("a"), keras.Sequential([root()], name="in")), "net/in/root", "gradient"),
        (lambda: net(Around(ops.log, ops.copy)), "net/block", "output"),
        (lambda: net(Around(ops.copy, ops.log)), "net/block", "output"),
        (lambda: net(unit("a"), Around(ops.sqrt, ops.copy)), "net/block", "gradient"),
        (lambda: net(Around(ops.copy, ops.sqrt)), "net/block", "gradient"),
        (lambda: net(unit("a"), RootOfAWeight(name="w"), unit("b")), "net/w", "gradient"),
        (lambda: functional(ops.log), "net/log", "output"),
        (lambda: functional(ops.sqrt), "net/sqrt", "gradient"),
        (lambda: net(ll.RecomputeStack([unit("a"), root()], name="s")), "net/s/root", "gradient"),
        (lambda: net(unit("a"), ll.Recompute(root())), "net/root", "gradient"),
    ],
)
def test_the_first_layer_is_named(model, name, stage):
    keras.backend.clear_session()  # So that bare ops have no number.
    finding = ll.find_nonfinite(model(), X)
    assert (finding.name, finding.stage) == (name, stage)
    assert finding.layer.name == name.rpartition("/")[2]
    assert finding.health.nan + finding.health.infinite > 0
    assert name in str(finding)


def test_inputs_weights_and_losses():
    finding = ll.find_nonfinite(net(unit("a")), [[NAN, 1.0]])
    assert str(finding) == "The inputs of net are not finite: 1 NaN and 0 infinite, of 2 entries."
    for loss in (lambda _, y: ops.log(y), lambda _, y: ops.sqrt(y)):
        assert ll.find_nonfinite(net(unit("a"), loss=loss), X, X).stage == "loss"
    assert ll.find_nonfinite(net(unit("a"), loss="mse"), X, X, np.array([1, INF])).stage == "loss"
    model = net(unit("a"), unit("b"))
    model.layers[1].bias.assign([0, NAN])
    assert ll.find_nonfinite(model, X).layer is model.layers[1]


def test_a_healthy_model_is_left_as_it_was():
    ids = keras.Input([3], dtype="int32")
    x = layers.Embedding(4, 4, mask_zero=True)(ids)
    x = ll.Recompute(layers.Dropout(0.5))(ll.WeightNorm(layers.Dense(4))(x))
    x = layers.BatchNormalization()(layers.MultiHeadAttention(1, 2)(x, x))
    x = ll.ReversibleStack([(layers.Dense(2), layers.Dense(2))])(x)
    model = keras.Model(ids, layers.GRU(1)(x))
    model.compile("sgd", "mse")
    batch = np.array([[1, 2, 0], [3, 0, 0]])
    before, outputs = [v.numpy() for v in model.variables], model(batch)
    assert ll.find_nonfinite(model, batch, np.ones((2, 1))) is None
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
    np.testing.assert_array_equal(model(batch), outputs)


def test_masks_still_reach_the_layers():
    seen = []
    spy = layers.Lambda(lambda x, mask=None: (seen.append(mask), x)[1], lambda shape: shape)
    model = keras.Sequential([layers.Embedding(2, 1, mask_zero=True), spy])
    assert ll.find_nonfinite(model, np.array([[1, 0]])) is None
    np.testing.assert_array_equal(seen[-1], [[True, False]])
    spy.function = lambda x, mask: x / 0
    seen.clear()
    assert np.isinf(model(np.array([[1, 0]]))).all()  # And nothing is watching any more.


def test_the_loss_is_the_one_that_fit_takes_from_the_logits():
    huge = {"kernel_initializer": keras.initializers.Constant(1e20)}
    model = keras.Sequential([layers.Dense(1, **huge), layers.Dense(1, "sigmoid", **huge)])
    model.compile("sgd", "binary_crossentropy")
    batch = np.ones((1, 1)), np.zeros((1, 1))
    assert ll.find_nonfinite(model, *batch).stage == "loss"
    assert not np.isfinite(model.train_on_batch(*batch))


def test_a_gradient_that_training_never_takes_is_no_finding():
    root = layers.Lambda(ops.sqrt)
    assert ll.find_nonfinite(keras.Sequential([root, layers.Dense(1)]), np.zeros((1, 2))) is None
    assert ll.find_nonfinite(root, np.zeros((1, 2))).stage == "gradient"
