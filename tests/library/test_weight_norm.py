import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_specs.convolution.conv import Conv as ConvSpec
from layers_specs.normalization.weight_normalization import WeightNorm as WeightNormSpec


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def ones_dense(**kwargs):
    return layers.Dense(1, kernel_initializer="ones", **kwargs)


# Each layer, the shape of its inputs, and the axes of its last kernel that one unit spans.
AFFINE = {
    "dense": (lambda **k: layers.Dense(3, **k), (16, 2, 4), (0,)),
    "conv": (lambda **k: layers.Conv2D(3, 2, strides=2, **k), (4, 6, 6, 2), (0, 1, 2)),
    "transposed": (lambda **k: layers.Conv2DTranspose(3, 3, 2, **k), (4, 3, 3, 2), (0, 1, 3)),
    "depthwise": (lambda **k: layers.DepthwiseConv1D(3, depth_multiplier=2, **k), (4, 9, 2), (0,)),
    "separable": (lambda **k: layers.SeparableConv1D(3, 3, **k), (4, 9, 2), (0, 1)),
    "grouped": (lambda **k: ll.Conv(4, 2, groups=2, **k), (4, 9, 4), (0, 1)),
    "masked": (lambda **k: ll.MaskedConv(3, 3, mask_type="A", **k), (4, 4, 4, 2), (0, 1, 2)),
}
RECURRENT = {
    "lstm": lambda **k: layers.LSTM(3, return_sequences=True, **k),
    "gru": lambda **k: layers.GRU(3, **k),
    "simple": lambda **k: layers.SimpleRNN(3, **k),
    "bidirectional": lambda **k: layers.Bidirectional(layers.GRU(3, **k), **k),
    "sru": lambda **k: ll.SRU(3, **k),
}
EVERY_KIND = pytest.mark.parametrize(
    ("make", "shape"),
    [(make, shape) for make, shape, _ in AFFINE.values()]
    + [(make, (4, 5, 2)) for make in RECURRENT.values()],
    ids=[*AFFINE, *RECURRENT],
)


def test_a_known_direction_and_gain_survive_saving_with_no_second_init(tmp_path):
    layer = ll.WeightNorm(layers.Dense(1, use_bias=False))
    model, x = keras.Sequential([keras.Input((2,)), layer]), np.ones((1, 2), np.float32)
    model(normal(8, 2), training=True)
    layer.gain.assign([10])
    layer.layer.kernel.assign([[3], [4]])
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded(normal(8, 2), training=True)
    exported = tf.saved_model.load(tmp_path / "exported")
    served = exported.serve(x)
    np.testing.assert_allclose([model(x), loaded(x), served], np.full((3, 1, 1), 14), rtol=1e-6)


def test_data_init_pools_the_replicas(mirrored):
    with mirrored.scope():
        layer = ll.WeightNorm(ones_dense())
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.SGD(0.0), "mse")
    x = np.array([[0.0], [2], [4], [6], [50], [60], [70], [80]])
    model.fit(x, x, batch_size=4, shuffle=False, verbose=0)
    for variable, due in ((layer.gain, 0.44721), (layer.layer.bias, -1.34164)):
        copies = mirrored.experimental_local_results(variable.value)
        np.testing.assert_allclose(copies, [[due], [due]], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("float32", {"run_eagerly": True}),
        ("float32", {"jit_compile": True}),
        ("mixed_float16", {"steps_per_execution": 2}),
        ("mixed_bfloat16", {"jit_compile": True}),
    ],
)
@pytest.mark.parametrize("wrap", [lambda layer: layer, ll.Recompute], ids=["plain", "recomputed"])
def test_data_init_happens_on_the_first_batch_of_fit_and_nowhere_else(policy, options, wrap):
    layer = ll.WeightNorm(ll.Conv(1, 1, kernel_initializer="ones", dtype=policy))
    model = keras.Sequential([keras.Input((2, 1)), wrap(layer)])
    model.compile(keras.optimizers.SGD(0.0), "mse", **options)
    x, before = np.reshape([0.0, 2, 4, 6, 50, 60, 70, 80], (4, 2, 1)), model.get_weights()
    model.predict(x, verbose=0)
    model.evaluate(x, x, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    model.fit(x, x, batch_size=2, shuffle=False, verbose=0)
    found = [np.ravel(weight)[0] for weight in layer.get_weights()]
    np.testing.assert_allclose(found, [0.44721, 1, 1, -1.34164], atol=1e-5)


@pytest.mark.parametrize("kind", AFFINE)
def test_data_init_standardizes_each_unit_before_the_activation(kind):
    make, shape, axes = AFFINE[kind]
    layer, x = ll.WeightNorm(make(activation="tanh"), init_scale=0.1), 3 * normal(*shape) + 2
    y = np.arctanh(layer(x, training=True))
    y = y.reshape(-1, y.shape[-1])
    np.testing.assert_allclose([y.mean(0), y.std(0) - 0.1], 0, atol=1e-5)
    *_, kernel, _ = layer.fold().get_weights()
    lengths = np.sqrt((kernel**2).sum(axes)).ravel()
    np.testing.assert_allclose(lengths, layer.get_weights()[-4 if kind != "separable" else 1], 1e-5)


@pytest.mark.parametrize("kind", RECURRENT)
def test_data_init_standardizes_the_real_inputs_projections_and_keeps_the_forget_bias(kind):
    layer, x = ll.WeightNorm(RECURRENT[kind]()), 3 * normal(4, 5, 2) + 2
    mask = np.arange(5) < np.array([[5], [3], [1], [4]])
    layer.build(x.shape)
    before = layer.fold().get_weights()
    layer(np.where(mask[..., None], x, 1e3), mask=mask, training=True)
    after = layer.fold().get_weights()
    y = x[mask] @ after[-2 if kind == "sru" else -3] + np.atleast_2d(after[-1])[0]
    np.testing.assert_allclose(y.mean(0), np.atleast_2d(before[-1])[0], atol=1e-5)
    np.testing.assert_allclose(y.std(0), 1, atol=1e-5)


@pytest.mark.parametrize("separable", [False, True])
@pytest.mark.parametrize("use_bias", [True, False])
def test_data_init_agrees_with_the_reference_on_random_weights_and_a_mask(separable, use_bias):
    options = {"padding": "valid", "separable": separable, "use_bias": use_bias}
    spec, layer = WeightNormSpec(ConvSpec(3, 2, **options)), ll.WeightNorm(ll.Conv(3, 2, **options))
    x, mask = normal(3, 6, 2), np.arange(6) < np.array([[6], [3], [1]])
    weights = {w.name: normal(*w.shape, seed=i) for i, w in enumerate(spec.weights(x.shape))}
    weights["initialized"] = np.zeros(())
    layer.build(x.shape)
    layer.set_weights(list(weights.values()))
    expected = spec.run(weights, inputs=x, mask=mask, training=True)
    np.testing.assert_allclose(layer(x, mask=mask, training=True), expected.outputs, atol=1e-4)
    for found, due in zip(layer.get_weights(), (weights | expected.state).values(), strict=True):
        np.testing.assert_allclose(found, due, atol=1e-4)


def step(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(tf.sin(layer(x, training=True)))
    return [loss, *tape.gradient(loss, [x, *layer.trainable_weights])]


@pytest.mark.parametrize("wrap", [lambda layer: layer, ll.Recompute], ids=["plain", "recomputed"])
def test_the_first_step_has_the_gradients_of_the_initialized_layer(wrap):
    layer, x = wrap(ll.WeightNorm(layers.Dense(3))), tf.constant(normal(5, 2))
    first = tf.function(step)(layer, x)
    for found, expected in zip(first, step(layer, x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_stateless_first_step_has_them_too():
    layer, x = ll.WeightNorm(layers.Dense(3)), tf.constant(normal(5, 2))
    layer.build(x.shape)
    values = [tf.constant(weight.numpy()) for weight in layer.trainable_weights]
    with tf.GradientTape() as tape:
        tape.watch(values)
        with keras.StatelessScope(zip(layer.trainable_weights, values, strict=True)):
            y = layer(x, training=True)
        loss = tf.reduce_sum(tf.sin(y))
    for found, expected in zip(tape.gradient(loss, values), step(layer, x)[2:], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("value", [0.0, 0.1, 1e4])
def test_a_constant_first_batch_keeps_the_gain_and_everything_finite(value):
    layer = ll.WeightNorm(layers.Dense(3))
    layer.build((7, 2))
    gain = layer.gain.numpy()
    assert all(np.isfinite(part).all() for part in step(layer, tf.fill((7, 2), value)))
    np.testing.assert_array_equal(layer.gain, gain)


@pytest.mark.parametrize("first", [np.zeros((0, 1)), [[1.0], [np.inf]], [[np.nan], [1.0]]])
def test_an_empty_or_overflowed_batch_does_not_count(first):
    layer = ll.WeightNorm(ones_dense())
    layer(np.array(first), training=True)
    np.testing.assert_allclose(layer(np.array([[1.0], [5.0]]), training=True), [[-1], [1]])


def test_a_frozen_layer_waits():
    layer, x = ll.WeightNorm(ones_dense(trainable=False)), np.array([[1.0], [5.0]])
    np.testing.assert_array_equal(layer(x, training=True), x)
    assert not layer.trainable_weights
    layer.trainable = True
    np.testing.assert_allclose(layer(x, training=True), [[-1], [1]])


def test_a_direction_of_zeros_can_still_learn():
    layer = ll.WeightNorm(layers.Dense(1, kernel_initializer="zeros"))
    _, _, _, d_kernel, _ = step(layer, tf.ones((3, 2)))
    np.testing.assert_array_equal(d_kernel, [[3], [3]])


@EVERY_KIND
def test_wrapping_a_trained_layer_changes_nothing_nor_does_a_longer_direction(make, shape):
    plain, x = make(), normal(*shape)
    expected = plain(x)
    layer = ll.WeightNorm(plain, data_init=False)
    np.testing.assert_allclose(layer(x, training=True), expected, atol=1e-5)
    for weight in plain.weights:
        weight.assign(weight * 7)  # The biases are zeros, but for the LSTM's.
        if weight.name == "bias":
            weight.assign(weight / 7)
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)


@EVERY_KIND
def test_it_trains_saves_and_folds_out_of_a_model(make, shape, tmp_path):
    inputs, x = keras.Input(shape[1:]), normal(*shape)
    model = keras.Model(inputs, ll.WeightNorm(make(), name="unit")(inputs))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, np.ones(model(x).shape), verbose=0)
    before = [weight.numpy() for weight in model.trainable_weights]
    model.fit(x, np.ones(model(x).shape), verbose=0)
    assert not any(map(np.array_equal, before, model.trainable_weights))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    folded = keras.models.clone_model(
        loaded, clone_function=lambda part: part.fold() if hasattr(part, "fold") else part
    )
    assert type(folded.get_layer("unit")) is type(make())
    np.testing.assert_allclose(folded(x), model(x), atol=1e-5)


def test_a_recurrent_layer_keeps_its_states_masks_and_regularizers():
    def model_around(wrap):
        keras.utils.set_random_seed(0)
        ids, state = keras.Input((None,), dtype="int32"), keras.Input((3,))
        gru = layers.GRU(3, return_state=True, activity_regularizer="l2", kernel_regularizer="l1")
        words = layers.Embedding(4, 2, mask_zero=True)(ids)
        return keras.Model([ids, state], wrap(gru)(words, initial_state=state))

    plain, wrapped = map(model_around, (lambda gru: gru, ll.WeightNorm))
    inputs = [np.array([[1, 2, 0], [3, 0, 0]]), normal(2, 3)]
    np.testing.assert_allclose(wrapped(inputs), plain(inputs), atol=1e-6)
    np.testing.assert_allclose(sum(wrapped.losses), sum(plain.losses), rtol=1e-6)


def test_a_convolutional_lstm_works_without_data_init():
    plain, x = layers.ConvLSTM1D(2, 3), normal(2, 3, 5, 2)
    expected, layer = plain(x), ll.WeightNorm(plain, data_init=False)
    np.testing.assert_allclose(layer(x), expected, atol=1e-6)
    layer.recurrent_gain.assign(2 * layer.recurrent_gain)
    assert not np.allclose(layer(x), expected, atol=1e-4)


def test_lora_is_refused_and_not_silently_left_unnormalized():
    dense = layers.Dense(2)
    dense.build((None, 2))
    dense.enable_lora(1)
    with pytest.raises(ValueError, match="plain floats"):
        ll.WeightNorm(dense)(normal(2, 2))


def test_data_init_takes_sparse_features():
    y = ll.WeightNorm(ones_dense())(tf.sparse.from_dense([[0.0, 1.0], [5.0, 0.0]]), training=True)
    np.testing.assert_allclose(y, [[-1], [1]], rtol=1e-6)
