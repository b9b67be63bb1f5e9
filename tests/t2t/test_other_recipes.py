"""What the recordings leave out of the other recipes: noise, plumbing and crashes."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll
from tests.t2t import page
from tests.t2t.replay import loading


@pytest.fixture(scope="module")
def t2t():
    return types.SimpleNamespace(**page.recipes())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model_of(recipe, *arrays):
    inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype.name) for x in arrays]
    return keras.Model(inputs, keras.tree.flatten(recipe(*inputs))[0])


def trained(recipe, *arrays):
    return model_of(recipe, *arrays)(list(arrays), training=True).numpy()


def test_dropouts(t2t):
    x = np.ones((400, 3, 2), np.float32)
    y = trained(lambda x: t2t.dropout_with_broadcast_dims(x, 0.8, [1, -1]), x)
    np.testing.assert_allclose(np.unique(y.reshape(400, 6), axis=0), [[0] * 6, [1.25] * 6])
    ids = trained(lambda x: t2t.dropout_no_scaling(x, 0.8), np.full((400, 3), 7, np.int32))
    assert set(ids.flat) == {0, 7}
    assert (np.mean(y > 0), np.mean(ids > 0)) == pytest.approx((0.8, 0.8), abs=0.06)


def test_drop_connect_and_targeted_dropout_drop_in_training(t2t):
    ones = {"kernel_initializer": "ones"}
    y = trained(lambda x: t2t.dense_dropconnect(x, 99, 0.5, **ones), np.ones((1, 1), np.float32))
    assert set(y.flat) == {0, 2}
    w = np.tile(np.float32([[1], [5], [3]]), 99)
    y = t2t.targeted_dropout(w, 2, 0.5, t2t.weight_targeting, True).numpy()
    assert [set(row) for row in y] == [{0, 2}, {5}, {0, 6}]
    y = t2t.td_conv(np.ones((1, 1, 1, 1)), 99, 1, 50, t2t.unit_targeting, 0.5, True, **ones)
    assert (set(np.ravel(y)[:50]), set(np.ravel(y)[50:])) == ({0, 2}, {1})


@pytest.mark.parametrize(
    ("name", "options", "forward", "backward"),
    [
        ("shakeshake2", {}, 1, "fresh"),
        ("shakeshake2_indiv", {}, 5, "fresh"),
        ("shakeshake2_eqgrad", {}, 1, "even"),
        ("shakeshake2_py", {}, 1, "same"),
        ("shakeshake2_py", {"individual": True}, 5, "same"),
        ("shakeshake2_py", {"equal": True}, 1, "even"),
    ],
)
def test_shake_shakes(t2t, name, options, forward, backward):
    x, zeros = tf.ones((5, 2)), np.zeros((5, 2), np.float32)
    model = model_of(lambda *pair: getattr(t2t, name)(*pair, **options), zeros, zeros)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model([x, tf.constant(zeros)], training=True)
    gradient = tape.gradient(y, x)
    assert len(np.unique(y)) == forward
    assert np.allclose(gradient, 0.5) == (backward == "even")
    assert np.allclose(gradient, y) == (backward == "same" or "equal" in options)


def test_three_shaken_branches_weigh_the_same(t2t):
    np.testing.assert_allclose(t2t.shakeshake(list(np.eye(3)[:, None])), [[1 / 3] * 3], rtol=1e-6)
    assert t2t.shakeshake(["alone"]) == "alone"


def test_batch_norm_uses_the_batch_in_training(t2t):
    y = trained(lambda x: t2t.apply_norm(x, "batch", None, 1e-9), np.float32([[1], [5]]))
    np.testing.assert_allclose(y, [[-1], [1]], rtol=1e-5)


def test_samplers(t2t):
    logits = tf.constant([[[1.0, 1.0, 1.0, 0.0]] * 99, [[0.0, 1.0, 2.0, 3.0]] * 99])
    assert set(np.ravel(t2t.sample_with_temperature(logits[:1], 1.0, 2))) == {0, 1}
    assert set(np.ravel(t2t.sample_with_temperature(logits[:1], 1.0, 4))) == {0, 1, 2, 3}
    drawn = t2t.sample_temperature_per_example(
        logits, tf.constant([9.0, 9.0]), tf.constant([-1, 1])
    )
    assert [set(row) for row in drawn.numpy()] == [{0, 1, 2, 3}, {3}]
    levels = (t2t.sample_from_discretized_mix_logistic(normal(2, 4, 4, 20), seed=0) + 1) * 127.5
    assert levels.shape == (2, 4, 4, 3)
    np.testing.assert_allclose(levels, np.clip(np.round(levels), 0, 255), atol=1e-4)


def test_what_the_original_crashes_on_or_makes_nan(t2t):
    with loading([tf.zeros(3), tf.zeros(3)]):
        y = t2t.sru(np.zeros((1, 2, 1)), 1)
    np.testing.assert_array_equal(y, 0)
    from_state = t2t.sru(np.zeros((1, 2, 1), np.float32), 1, initial_state=np.full((1, 1), 8.0))
    np.testing.assert_array_equal(from_state[0, :, 0], [2, 1])
    assert np.isfinite(t2t.nalu(np.zeros((2, 9), np.float32), 30)).all()
    assert float(t2t.smoothing_cross_entropy([0.0, 0.0], 0, 2, 0.0)) == pytest.approx(np.log(2))
    signal = t2t.get_timing_signal(2, num_timescales=1)
    np.testing.assert_allclose(signal, [[0, 1], [np.sin(1), np.cos(1)]], atol=1e-6)
    half = ll.LayerNorm(dtype="float16")(np.float16([[300, -300]]))
    np.testing.assert_array_equal(half, [[1, -1]])


def test_recompute_grad_replays_dropout(t2t):
    dropout, x = keras.layers.Dropout(0.5), tf.ones((1, 99))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = t2t.recompute_grad(lambda x: dropout(x, training=True))(x)
    np.testing.assert_array_equal(tape.gradient(y, x), y)


def test_the_sliced_loss_with_random_directions(t2t):
    x, y = np.float32([[2, 0], [3, 0]]), np.float32([[-1, 0], [-5, 0]])
    distance, *logits = t2t.sliced_gan_loss(x, y, tf.identity, 9999, True, False, True)
    np.testing.assert_array_equal(logits, [x, y])
    assert float(distance) == pytest.approx(2, abs=0.05)  # The mean of (2 cos)².


def test_feed_forward_is_the_two_convolutions(t2t):
    x, mask = normal(2, 6, 3), np.arange(6) < np.array([[6], [4]])
    block = ll.FeedForward(5, 2, kernel_sizes=(3, 2), padding="causal", separable=True)
    expected = block(x, mask=mask)
    with loading(map(tf.constant, block.get_weights())):
        y = t2t.sepconv_relu_sepconv(x, 5, 2, (3, 1), (2, 1), nonpadding_mask=np.float32(mask))
    np.testing.assert_allclose(y, expected, atol=1e-6)


def test_residual_is_the_sequences_that_the_page_says(t2t):
    x, sublayer = normal(2, 3, 4), keras.layers.Dense(4)

    def process(previous, x, sequence):
        return t2t.layer_prepostprocess(previous, x, sequence, 0.0, "layer", None, 1e-6)

    pre = process(x, sublayer(process(None, x, "n")), "da")
    np.testing.assert_allclose(ll.Residual(sublayer)(x), pre, atol=1e-6)
    post = process(x, sublayer(x), "dan")
    np.testing.assert_allclose(ll.Residual(sublayer, norm_first=False)(x), post, atol=1e-6)


def test_sparse_tensors(t2t):
    x = tf.sparse.from_dense([[0, 2], [3, 0]])
    for found, expected in [
        (t2t.sparse_eye(2), np.eye(2)),
        (t2t.sparse_expand_dims(x, 2, -1), [[[0], [2]], [[3], [0]]]),
        (t2t.sparse_add_constant(1, x), [[0, 3], [4, 0]]),
        (t2t.sparse_equals_constant(2, x), [[False, True], [False, False]]),
    ]:
        np.testing.assert_array_equal(tf.sparse.to_dense(found), expected)


def test_plumbing(t2t):
    assert t2t.to_float([1]).dtype == tf.float32
    assert t2t.cast_like(1.0, tf.zeros(1, tf.float16)).dtype == tf.float16
    assert t2t.list_product([2, tf.constant(3)]) == 6
    assert t2t.comma_separated_string_to_integer_list("1,,20") == [1, 20]
    shape = tf.function(t2t.shape_list, [tf.TensorSpec((None, 3))], autograph=False)(
        tf.ones((2, 3))
    )
    assert shape == [2, 3]
    with pytest.raises(tf.errors.InvalidArgumentError):
        t2t.weights_multi_problem(tf.constant([[1]]))


@pytest.mark.parametrize(
    "build",
    [
        lambda t2t, x: t2t.layer_prepostprocess(x, t2t.dense(x, 4), "dzna", 0.1, "layer", 4, 1e-6),
        lambda t2t, x: t2t.apply_norm(x, "noam", 4, 1.0) + t2t.l2_norm(x),
        lambda t2t, x: t2t.batch_dense(t2t.gated_linear_unit_layer(x), 2),
        lambda t2t, x: t2t.dense_relu_dense(x, 3, 2, "tanh", 0.1, [1]),
        lambda t2t, x: t2t.conv_relu_conv(t2t.sepconv_relu_sepconv(x, 2, 3), 2, 3, dropout=0.1),
        lambda t2t, x: t2t.conv_hidden_relu(x, 3, 2, (2, 1)),
        lambda t2t, x: t2t.conv_lstm(t2t.conv_gru(t2t.sru(x, initial_state=x[:, 0]), 3, 4), 3, 4),
        lambda t2t, x: t2t.diagonal_conv_gru(t2t.gru_feedfwd(x, x, 4), 3, 4),
        lambda t2t, x: t2t.linear_set_layer(2, t2t.ravanbakhsh_set_layer(2, x), x[:, 0]),
        lambda t2t, x: t2t.add_timing_signal_1d(t2t.shift_right_3d(x), 2),
        lambda t2t, x: t2t.conv_hidden_relu_memory_efficient(x, 3),
    ],
)
def test_recipes_with_weights_make_models_that_train(t2t, build):
    x = normal(2, 5, 4)
    model = model_of(lambda x: t2t.nac(keras.tree.flatten(build(t2t, x))[0], 2), x)
    with tf.GradientTape() as tape:
        y = model([x], training=True)
    assert all(np.isfinite(d).all() for d in tape.gradient(y, model.trainable_weights))


def test_arguments_that_the_original_takes_and_no_recording_has(t2t):
    x = normal(2, 5, 3, 4)
    np.testing.assert_array_equal(t2t.global_pool_1d(x), x.max(1))
    np.testing.assert_array_equal(t2t.running_global_pool_1d(x), np.maximum.accumulate(x, 1))
    np.testing.assert_array_equal(t2t.zero_add(x[:, :1], x), np.repeat(x[:, :1], 5, 1))
    np.testing.assert_array_equal(t2t.mix(x, x[:1], 0, False), x)
    np.testing.assert_array_equal(t2t.noam_norm(tf.constant([300, -300], tf.float16)), [1, -1])
    assert t2t.conv_relu_conv(x[0, 0], 2, 6, 1, 1).shape == (3, 6)
    assert t2t.conv_gru(x, (1, 1), 4, "VALID").shape == x.shape
    named = t2t.conv_block(x, 2, [(1, 1)], normalizer_fn=lambda x, name: 0 * x + len(name))
    np.testing.assert_array_equal(named, 16)
