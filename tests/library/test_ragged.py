"""Ragged inputs, beyond the single ragged axis that the judge tries."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll

VALUES = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")


def rows(lengths=(2, 0, 4, 1), values=VALUES):
    return tf.RaggedTensor.from_row_lengths(values, lengths)


def assert_close(found, due):
    np.testing.assert_allclose(found, due, rtol=1e-4, atol=1e-5)


def assert_each_row_as_alone(layer, x, found):
    for row, outputs in zip(x, found, strict=True):
        if len(row):
            assert_close(outputs, layer(row[None])[0])


ROW_BY_ROW = {
    "LayerNorm": ll.LayerNorm,
    "LayerNorm over steps": lambda: ll.LayerNorm((1, 2), center=False, scale=False),
    "GroupNorm": lambda: ll.GroupNorm(2),
    "FeedForward": lambda: ll.FeedForward(3, gated=True, activation=lambda x: x * x),
    "FeedForward with kernels": lambda: ll.FeedForward(3, kernel_sizes=(3, 2)),
    "Residual": lambda: ll.Residual(ll.FeedForward(3), norm_first=False),
    "RecomputeStack": lambda: ll.RecomputeStack([ll.Residual(ll.FeedForward(3))]),
    "NALU": lambda: ll.research.NALU(2),
    "AddTimingSignal": ll.AddTimingSignal,
    "GlobalPool": lambda: ll.GlobalPool("average"),
    "running GlobalPool": lambda: ll.GlobalPool(running=True),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_row_gives_what_it_gives_alone(name):
    layer, x = ROW_BY_ROW[name](), rows()
    assert_each_row_as_alone(layer, x, layer(x))
    for nothing in ((0, 0), tf.zeros(0, tf.int64)):
        assert layer(rows(nothing, VALUES[:0])).shape[0] == len(nothing)


@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "FeedForward", "NALU", "GlobalPool"])
def test_the_last_axis_may_be_ragged_in_name(name):
    layer, x = ROW_BY_ROW[name](), rows()
    due, found = layer(x), layer(tf.ragged.constant(x.to_list()))
    assert_close(*(getattr(y, "flat_values", y) for y in (found, due)))


def test_vectors_that_do_not_fit_the_weights_are_refused():
    norm = ll.LayerNorm()
    norm.build((None, None, 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="must have 2 entries"):
        norm(tf.ragged.constant([[[1.0], [2.0, 3.0, 4.0]]]))


def test_a_norm_without_weights_takes_vectors_of_any_length():
    x = tf.ragged.constant([[1.0, 3.0], [5.0], [0.0, 0.0, 3.0]])
    assert_close(ll.layer_norm(x).flat_values, [-1, 1, 0, -(0.5**0.5), -(0.5**0.5), 2**0.5])


def test_two_ragged_axes():
    x = tf.RaggedTensor.from_row_lengths(rows(), [3, 1])
    assert_close(ll.GlobalPool("average")(x), [VALUES[:6].mean(0), VALUES[6]])
    norm = ll.GroupNorm(2)
    assert_close(norm(x).flat_values, norm(rows([6, 1])).flat_values)
    assert ll.LayerNorm()(x).bounding_shape().numpy().tolist() == [2, 3, 4, 4]


def test_channels_first_pool_of_ragged_steps():
    x = tf.ragged.constant([[[1.0, 3.0], [2.0, 8.0]], [[-4.0], [6.0]]])
    assert_close(ll.GlobalPool("average", data_format="channels_first")(x), [[2, 5], [-4, 6]])


def test_one_long_row_is_not_padded_to():
    x = rows([100_000] + [1] * 100_000, tf.ones((200_000, 2)))
    y = ll.Dropout(0.5, shared_axes=-1)(ll.FeedForward(2)(ll.LayerNorm()(x)), training=True)
    assert ll.ShakeShake()([y, y]).flat_values.shape == (200_000, 2)


def test_a_ragged_mask_counts_and_is_passed_on():
    x = keras.layers.Embedding(4, 2, mask_zero=True)(tf.ragged.constant([[1, 0, 2], [3]]))
    y = ll.ShakeShake()([ll.FeedForward(3)(x), ll.LayerNorm()(x)])
    assert y._keras_mask.to_list() == [[True, False, True], [True]]
    assert_close(ll.GlobalPool("sum")(y), [y[0, 0] + y[0, 2], y[1, 0]])


def test_token_ids_are_dropped():
    ids = tf.ragged.constant([[7] * 30, [7] * 20])
    dropped = ll.Dropout(0.5, rescale=False, seed=0)(ids, training=True)
    assert dropped.row_lengths().numpy().tolist() == [30, 20]
    assert set(dropped.flat_values.numpy()) == {0, 7}


def test_ragged_positions():
    x, positions = rows(), rows(values=np.arange(7) * 3)
    found = ll.AddTimingSignal()(x, positions=positions)
    assert_close(found.flat_values, VALUES + ll.timing_signal(positions.flat_values, 4))


def test_a_dense_query_attends_to_ragged_values():
    attention, query, x = ll.AdditiveAttention(3), tf.ones((4, 1, 2)), rows()
    assert_each_row_as_alone(lambda row: attention([query[:1], row]), x, attention([query, x]))


@pytest.mark.parametrize(
    "merge",
    [
        lambda a, b: ll.ShakeShake()([a, b]),
        lambda a, b: ll.ShakeDrop(0.5)([a, b], training=True),
        lambda a, b: ll.AdditiveAttention(2)([a, a, b]),
    ],
)
def test_other_rows_are_refused(merge):
    with pytest.raises(tf.errors.InvalidArgumentError, match="same row lengths"):
        merge(rows(), rows((4, 0, 2, 1)))
    with pytest.raises(ValueError, match="must all be ragged"):
        merge(rows(), rows().to_tensor())


def test_compiled_code_follows_new_row_lengths():
    pool = ll.GlobalPool("average")
    compiled = tf.function(pool, jit_compile=True)
    for x in (rows(), rows((1, 1, 0, 5))):
        assert_each_row_as_alone(pool, x, compiled(x))


def test_other_rows_give_nan_under_xla():
    merge = tf.function(ll.ShakeShake(), jit_compile=True)
    assert np.isnan(merge([rows(), rows((4, 0, 2, 1))]).flat_values).all()


def test_a_model_trains_on_ragged_rows_as_on_masked_ones(tmp_path):
    def trained(x, prepare, **keywords):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((None, 4), **keywords)
        h = ll.LayerNorm()(prepare(inputs))
        h = ll.ShakeShake(forward="even", backward="even")([h, ll.FeedForward(3)(h)])
        model = keras.Model(inputs, ll.GlobalPool("average")(ll.GroupNorm(2)(h)))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(x, VALUES[:4], batch_size=2, shuffle=False, verbose=0)
        return model

    model = trained(rows(), lambda x: x, ragged=True)
    masked = trained(rows().to_tensor(), keras.layers.Masking())
    for found, due in zip(model.get_weights(), masked.get_weights(), strict=True):
        assert_close(found, due)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(rows()), model(rows()))


REFUSING = {
    "Conv": ll.Conv(2, 3),
    "channels-first Conv": lambda x: ll.Conv(2, 3, data_format="channels_first")(
        tf.RaggedTensor.from_uniform_row_length(x, 2)
    ),
    "step": lambda x: (c := ll.Conv(2, 1)).step(x, c.initial_state(4, step_shape=[4])),
    "MaskedConv": ll.MaskedConv(2, 3),
    "PartialConv": lambda x: ll.PartialConv(2, 3)([x, x]),
    "ConvBlock": ll.ConvBlock(2, kernel_sizes=[3]),
    "Pool": ll.Pool(2),
    "Cutout": ll.Cutout(2),
    "GatedResidualBlock": ll.GatedResidualBlock(2, "same"),
    "ConvGRU": ll.research.ConvGRU(3),
    "FeedForward that mixes steps": ll.FeedForward(2, activation=keras.layers.Softmax(1)),
    "ReversibleStack": ll.ReversibleStack([(ll.LayerNorm(), ll.LayerNorm())]),
    "DiffusionConv": lambda x: ll.DiffusionConv(2)([x, np.ones((4, 4, 4))]),
    "CrossEntropyHead": ll.CrossEntropyHead(5),
    "shift": ll.shift,
    "timing_signal": lambda x: ll.timing_signal(x, 2),
    "sliced_wasserstein_distance": lambda x: ll.research.sliced_wasserstein_distance(x, x),
}


@pytest.mark.parametrize("name", REFUSING)
def test_the_others_name_the_fix(name):
    with pytest.raises(ValueError, match=r"cannot be ragged here. Pad it with `x.to_tensor\(\)`"):
        REFUSING[name](rows())
