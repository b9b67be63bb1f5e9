import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll
from layers_specs.normalization import layer_normalization as specs


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def with_gradient(function, x):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y, tape.gradient(y, x, tf.cast(normal(*y.shape), y.dtype))


def inferred_and_trained(function, x):
    """A tape switches to the hand-derived path."""
    return [function(x), with_gradient(function, x)[0]]


def test_float32_inputs_beyond_the_range_of_float16():
    layer = ll.LayerNorm(epsilon=1e-12, dtype="mixed_float16")
    for y in inferred_and_trained(layer, np.array([[60000, 70000]], np.float32)):
        assert y.dtype == tf.float16
        np.testing.assert_array_equal(y, [[-1, 1]])


@pytest.mark.parametrize("value", [0.1, 1e6 + 0.0625, 3e30])
def test_a_constant_row_gives_exactly_beta(value):
    x, beta = np.full((2, 77), value, np.float32), normal(77)
    for y in inferred_and_trained(lambda x: ll.layer_norm(x, beta=beta), x):
        np.testing.assert_array_equal(y, [beta, beta])


def test_an_overflowing_variance_is_nan_and_spares_other_rows():
    for y in inferred_and_trained(ll.layer_norm, np.array([[1e25, -1e25], [1, 3]], np.float32)):
        np.testing.assert_allclose(y, [[np.nan, np.nan], [-1, 1]], atol=1e-5)


@pytest.mark.parametrize("axis", [-1, 1, (3, 1), (-2, -1)])
@pytest.mark.parametrize(("center", "scale"), [(True, True), (True, False), (False, True)])
def test_takes_the_weights_of_keras_and_gives_its_results(axis, center, scale):
    x = normal(2, 3, 4, 5)
    options = {"axis": axis, "epsilon": 1e-3, "center": center, "scale": scale}
    ours, theirs = ll.LayerNorm(**options), keras.layers.LayerNormalization(**options)
    ours.build(x.shape)
    theirs.build(x.shape)
    theirs.set_weights([normal(*w.shape) + i for i, w in enumerate(theirs.weights)])
    ours.set_weights(theirs.get_weights())
    np.testing.assert_allclose(with_gradient(ours, x), with_gradient(theirs, x), atol=2e-5)


def test_padding_stays_out_of_statistics_over_time():
    model = keras.Sequential(
        [keras.layers.Masking(-9.0), ll.LayerNorm((1, 2), 0, center=False, scale=False)]
    )
    np.testing.assert_allclose(model(np.array([[[1.0], [3], [-9]]]))[0, :2, 0], [-1, 1])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = ll.LayerNorm()

    def call(self, inputs):
        return self.norm(inputs)


def functional():
    inputs = keras.Input((4,))
    return keras.Model(inputs, ll.LayerNorm()(inputs))


@pytest.mark.parametrize(
    "make", [lambda: keras.Sequential([ll.LayerNorm()]), functional, Subclassed]
)
def test_learns_its_weights_in_every_kind_of_model(make):
    x, model = normal(64, 4), make()
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(x, 3 * specs.layer_norm(x) - 2, batch_size=24, epochs=8, verbose=0)
    np.testing.assert_allclose(model.get_weights(), [[3] * 4, [-2] * 4], atol=0.01)


def test_the_function_in_a_functional_model_survives_saving(tmp_path):
    inputs, x, gamma = keras.Input((None, 3)), normal(2, 5, 3), normal(3)
    outputs = ll.layer_norm(inputs, gamma, beta=[1.0, 2.0, 3.0], axis=(2,), epsilon=0.5)
    keras.Model(inputs, outputs).save(tmp_path / "model.keras")
    expected = specs.layer_norm(x, gamma, [1.0, 2.0, 3.0], epsilon=0.5)
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(x), expected, atol=1e-5)


def test_a_bad_argument_with_a_keras_tensor_gets_the_plain_message():
    with pytest.raises(ValueError, match="`axis` must name different axes") as raised:
        ll.layer_norm(keras.Input((3,)), axis=5)
    assert "compute_output_spec" not in str(raised.value)


def test_weights_need_known_sizes():
    with pytest.raises(ValueError, match="`axis` need known sizes"):
        ll.LayerNorm(axis=1)(keras.Input((None, 3)))


def test_a_built_layer_refuses_another_size_even_if_it_would_broadcast():
    layer = ll.LayerNorm()
    layer.build((None, 3))
    with pytest.raises(ValueError, match="`gamma` must have the shape"):
        layer(normal(2, 1))
    traced = tf.function(lambda x: layer(x), input_signature=[tf.TensorSpec([None, None])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        traced(normal(2, 1))


@pytest.mark.parametrize("make", [lambda **k: ll.GroupNorm(2, **k), ll.InstanceNorm])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_group_norms_leave_padding_out_on_unknown_sizes(make, jit_compile):
    layer, x = make(epsilon=1e-9), np.tile(np.float32([[[1], [3], [np.nan]]]), 4)
    signature = [tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None), tf.bool)]
    run = tf.function(lambda x, mask: layer(x, mask=mask), signature, jit_compile=jit_compile)
    y = run(x, [[True, True, False]])
    np.testing.assert_allclose(y[0, :2], [[-1] * 4, [1] * 4], atol=1e-6)


@pytest.mark.parametrize("make", [lambda **k: ll.GroupNorm(1, **k), ll.InstanceNorm])
def test_group_norms_take_float32_inputs_beyond_float16(make):
    y = make(epsilon=1e-12, dtype="mixed_float16")(np.float32([[[60000], [70000]]]))
    np.testing.assert_array_equal(y[0, :, 0], [-1, 1])


@pytest.mark.parametrize("groups", [4, -1])
def test_compiled_group_norms_train_like_kerass_with_its_weights(groups):
    x, cotangent = (keras.random.normal((8, 64, 64, 16), seed=seed) for seed in (0, 1))
    weights = [np.linspace(0.5, 2, 16), np.linspace(-1, 1, 16)]

    @tf.function
    def step(layer, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, *tape.gradient(y, [x, *layer.weights], cotangent)

    ours = ll.GroupNorm(groups) if groups > 0 else ll.InstanceNorm()
    pair = ours, keras.layers.GroupNormalization(groups, epsilon=1e-5)
    for layer in pair:
        layer.build(x.shape)
        layer.set_weights(weights)
    for found, expected in zip(*(step(layer, x) for layer in pair), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
