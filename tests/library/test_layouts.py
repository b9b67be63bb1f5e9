"""Channels first, beside Keras's own layers and with the layers that users put inside ours."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import layers_lib as ll

FIRST = {"data_format": "channels_first"}
MASK = np.arange(4) < np.array([[4], [2]])


@pytest.fixture
def channels_first():
    keras.config.set_image_data_format("channels_first")
    yield
    keras.config.set_image_data_format("channels_last")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def assert_close(found, due):
    np.testing.assert_allclose(found, due, rtol=1e-4, atol=1e-5, strict=False)
    assert np.shape(found) == np.shape(due)


def give_same_weights(layer, other):
    layer.set_weights([0.5 + abs(normal(*weight.shape)) for weight in layer.weights])
    other.set_weights(layer.get_weights())


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (ll.Conv(2, 3), keras.layers.Conv2D(2, 3, padding="same")),
        lambda: (
            ll.Conv(2, 1, activation="softmax"),
            keras.layers.Conv2D(2, 1, activation="softmax"),
        ),
        lambda: (ll.Pool(2), keras.layers.MaxPooling2D()),
        lambda: (ll.GlobalPool(keepdims=True), keras.layers.GlobalMaxPooling2D(keepdims=True)),
        lambda: (ll.GroupNorm(2, epsilon=1e-3), keras.layers.GroupNormalization(2)),
        lambda: (ll.GroupNorm(2, axis=1, epsilon=1e-3), keras.layers.GroupNormalization(2, 1)),
        lambda: (ll.InstanceNorm(axis=1, epsilon=1e-3), keras.layers.GroupNormalization(-1, 1)),
    ],
)
def test_the_setting_does_what_it_does_to_stock_layers(pair, channels_first):
    (ours, stock), x = pair(), normal(2, 4, 5, 6)
    assert ours(x).shape == stock(x).shape
    give_same_weights(ours, stock)
    assert_close(ours(x), stock(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ll.FeedForward(3, kernel_sizes=(3, 2)),
        lambda: ll.Residual(ll.FeedForward(3, kernel_sizes=(3, 1)), norm="group"),
        lambda: ll.Dropout(0.5, shared_axes=1, seed=0),
        ll.SRU,
        ll.LayerNorm,
        ll.AddTimingSignal,
    ],
)
def test_layers_without_a_layout_ignore_the_setting(make, channels_first):
    under_the_setting, x = make(), normal(2, 5, 8)
    found = under_the_setting(x, training=True)
    keras.config.set_image_data_format("channels_last")
    plain = make()
    plain(x)
    plain.set_weights(under_the_setting.get_weights())
    assert_close(found, plain(x, training=True))


@pytest.mark.parametrize(
    "norm",
    [
        *(lambda axis, name=name: name for name in ("layer", "batch", "instance")),
        lambda axis: keras.layers.BatchNormalization(axis),
        lambda axis: ll.GroupNorm(2, axis=axis),
        lambda axis: ll.LayerNorm(axis),
        lambda axis: ll.LayerNorm((1, 2), center=False, scale=False),
    ],
)
def test_a_block_places_the_mask_for_its_norm(norm):
    """There are as many channels as steps, so a misplaced mask would fit."""
    first = ll.ConvBlock(4, kernel_sizes=[3, 3], norm=norm(1), **FIRST)
    first = ll.ConvBlock.from_config(first.get_config())
    last, x = ll.ConvBlock(4, kernel_sizes=[3, 3], norm=norm(-1)), normal(2, 4, 4)
    first(x), last(x)
    give_same_weights(first, last)
    found = first(x.swapaxes(1, 2), mask=MASK, training=True)
    assert_close(np.swapaxes(found, 1, 2)[MASK], last(x, mask=MASK, training=True)[MASK])
    np.testing.assert_array_equal(found._keras_mask, MASK)


def test_a_block_gives_its_layout_to_the_layers_that_it_is_given():
    centre = keras.layers.Lambda(lambda x: x - tf.reduce_mean(x, 1, keepdims=True))
    block = ll.ConvBlock(
        3, kernel_sizes=[2], padding="causal", norm=centre, activation="softmax", **FIRST
    )
    conv, x = ll.Conv(3, 2, padding="causal", use_bias=False, **FIRST), normal(2, 4, 5)
    block(x), conv(x)
    give_same_weights(block, conv)
    assert_close(block(x), centre(conv(tf.nn.softmax(x))))


@pytest.mark.parametrize(
    "make",
    [
        lambda activation: ll.Conv(2, 1, activation=activation, **FIRST),
        lambda activation: ll.ConvBlock(2, kernel_sizes=[1], activation=activation, **FIRST),
    ],
)
def test_decoding_knows_that_the_last_axis_is_time(make):
    make(keras.layers.Softmax(1)).initial_state(1, step_shape=[3])
    with pytest.raises(ValueError, match="`activation` to treat each step alone"):
        make("softmax").initial_state(1, step_shape=[3])


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (ll.Conv, {"filters": 2, "kernel_size": 1}),
        (ll.MaskedConv, {"filters": 2, "kernel_size": 1}),
        (ll.PartialConv, {"filters": 2, "kernel_size": 1}),
        (ll.ConvBlock, {"filters": 2, "kernel_sizes": [1]}),
        (ll.GatedResidualBlock, {}),
        (ll.research.ConvGRU, {"kernel_size": 1}),
        (ll.Pool, {"pool_size": 1}),
        (ll.GlobalPool, {}),
        (ll.Cutout, {"size": 1}),
    ],
)
def test_a_config_without_a_layout_is_channels_last(kind, config, channels_first):
    assert kind(**config).data_format == "channels_first"
    assert kind.from_config(config).data_format == "channels_last"


def test_known_may_leave_out_its_channel_axis():
    conv, x = ll.PartialConv(2, 3, **FIRST), normal(2, 3, 4)
    assert_close(conv([x, MASK])[0], conv([x, MASK[:, None]])[0])


def test_an_error_counts_axes_as_the_user_does():
    with pytest.raises(ValueError, match=r"3 positions on axis 2.* shape \(1, 5, 2\)"):
        ll.Conv(1, 3, padding="valid", **FIRST)(np.ones((1, 5, 2)))


@pytest.mark.parametrize("wrap", [ll.WeightNorm, lambda conv: ll.DropConnect(conv, 0.5, seed=0)])
def test_kernel_wrappers_train_decode_and_fold(wrap):
    first, last = (
        wrap(
            ll.Conv(
                2, 2, padding="causal", kernel_initializer=keras.initializers.HeNormal(0), **layout
            )
        )
        for layout in (FIRST, {})
    )
    x = normal(2, 3, 4)
    assert_close(first(x, training=True), np.swapaxes(last(x.swapaxes(1, 2), training=True), 1, 2))
    _, state = first.step(x[..., :3], first.initial_state(2))
    assert_close(first.step(x[..., 3:], state)[0], first(x)[..., 3:])
    assert_close(first.fold()(x), first(x))


def test_a_model_keeps_its_layout_in_a_file_and_in_litert(channels_first, tmp_path):
    model = keras.Sequential(
        [
            keras.Input((3, 6, 5), batch_size=2),
            ll.Cutout(2),
            ll.ConvBlock(8, kernel_sizes=[3], norm="group"),
            ll.GatedResidualBlock(),
            ll.MaskedConv(4, 3),
            ll.InstanceNorm(axis=1),
            ll.Pool(2),
            ll.research.ConvGRU(3, diagonal=True),
            ll.GlobalPool("average"),
        ]
    )
    x = normal(2, 3, 6, 5)
    due = model(x)
    assert due.shape == model.output_shape == (2, 4)
    model.save(tmp_path / "model.keras")
    keras.config.set_image_data_format("channels_last")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(x), due)

    loaded.export(
        tmp_path / "exported", input_signature=[tf.TensorSpec(x.shape, name="x")], verbose=False
    )
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(tmp_path / "exported"), ["serving_default"]
    )
    (found,) = Interpreter(model_content=converter.convert()).get_signature_runner()(x=x).values()
    assert_close(found, due)


@pytest.mark.parametrize("norm", [lambda axis: "layer", lambda axis: ll.LayerNorm(axis)])
def test_a_stack_of_residuals_takes_the_layout_of_its_convolutions(norm):
    def stack(axis, **layout):
        convs = [ll.Conv(4, 2, padding="causal", **layout) for _ in range(2)]
        return ll.RecomputeStack([convs[0], ll.Residual(ll.Recompute(convs[1]), norm=norm(axis))])

    first, last, x = stack(1, **FIRST), stack(-1), normal(2, 3, 4)
    state = first.initial_state(2, step_shape=[3])
    first(x), last(x.swapaxes(1, 2))
    give_same_weights(first, last)
    found = np.swapaxes(first(x, mask=MASK), 1, 2)
    assert_close(found[MASK], last(x.swapaxes(1, 2), mask=MASK)[MASK])
    _, state = first.step(x[..., :3], state)
    assert_close(first.step(x[..., 3:], state)[0], first(x)[..., 3:])


def test_data_initialization_leaves_out_masked_steps():
    layer = ll.WeightNorm(ll.Conv(2, 1, **FIRST))
    y = np.swapaxes(layer(normal(2, 3, 4), mask=MASK, training=True), 1, 2)
    assert_close(y[MASK].std(0), [1, 1])


def test_layer_norm_never_takes_a_mask_of_steps_for_one_of_channels(channels_first):
    norm, x = ll.LayerNorm(axis=1), normal(2, 4, 4)
    with pytest.raises(ValueError, match=r"mask\[:, None\]"):
        norm(x, mask=MASK)
    with pytest.raises(ValueError, match=r"mask\[:, None\]"):
        tf.function(lambda x, mask: norm(x, mask=mask)).get_concrete_function(
            tf.TensorSpec([2, 4, None]), tf.TensorSpec([2, None], tf.bool)
        )
    found = np.swapaxes(norm(x, mask=MASK[:, None]), 1, 2)
    assert_close(found[MASK], ll.layer_norm(x.swapaxes(1, 2))[MASK])
    assert_close(norm(x, mask=MASK[..., None])[1, :2], ll.layer_norm(x[1, :2], axis=0))


def test_layer_norm_names_the_fix_for_a_channels_first_mask():
    with pytest.raises(ValueError, match=r"mask\[:, None\]"):
        ll.LayerNorm(axis=1)(normal(2, 3, 4), mask=MASK)
