import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_lib._backends.private_keras.attachments import get_mask
from layers_lib._backends.tensorflow import convolution

ONES = {"kernel_initializer": "ones", "use_bias": False}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"separable": True}, [1, 3, 5, 7, 9, 11]),
        ({"dilation_rate": 2}, [1, 2, 4, 6, 8, 10]),
        ({"strides": 2}, [1, 5, 9]),
        ({"strides": 2, "dilation_rate": 3}, [1, 3, 7]),
    ],
)
def test_causal_cases(options, expected):
    y = ll.Conv(1, 2, padding="causal", **options, **ONES)(np.arange(1.0, 7.0).reshape(1, 6, 1))
    np.testing.assert_array_equal(y[0, :, 0], expected)


@pytest.mark.parametrize("ids", [[1, 2], [1, 2, 0]])
def test_an_embeddings_padding_changes_nothing_and_its_mask_is_passed_on(ids):
    embedding = layers.Embedding(3, 1, embeddings_initializer="ones", mask_zero=True)
    model = keras.Sequential(
        [keras.Input((None,), dtype="int32"), embedding, ll.Conv(1, 3, **ONES)]
    )
    y = model(np.array([ids]))
    np.testing.assert_array_equal(y[0, :2, 0], [2, 2])
    np.testing.assert_array_equal(get_mask(y), [np.array(ids) > 0])


@pytest.mark.parametrize(
    ("stock", "space", "options"),
    [
        (layers.Conv1D, (11,), {"padding": "causal", "dilation_rate": 3}),
        (layers.Conv1D, (11,), {"padding": "same", "dilation_rate": 3}),
        (layers.Conv2D, (7, 8), {"padding": "same", "strides": (2, 3), "groups": 2}),
        (layers.Conv3D, (5, 4, 6), {"padding": "valid", "dilation_rate": (2, 1, 3)}),
        (layers.SeparableConv1D, (9,), {"padding": "valid", "strides": 2}),
        (layers.SeparableConv2D, (7, 8), {"padding": "same", "dilation_rate": 2}),
    ],
)
def test_weights_are_interchangeable_with_kerass(stock, space, options):
    x = normal(2, *space, 4)
    theirs = stock(6, 2, bias_initializer="normal", **options)
    ours = ll.Conv(6, 2, separable="Separable" in stock.__name__, **options)
    expected = theirs(x)
    ours.build(x.shape)
    ours.set_weights(theirs.get_weights())
    np.testing.assert_allclose(ours(x), expected, atol=1e-5)


def test_nan_in_the_padding_reaches_no_output_or_gradient():
    conv = ll.Conv(2, 3)
    with tf.GradientTape() as tape:
        y = conv(np.array([[[1.0], [np.nan]]]), mask=np.array([[True, False]]))
    assert all(np.isfinite(t).all() for t in (y, *tape.gradient(y, conv.weights)))


def test_strided_same_refuses_a_mask_when_the_model_is_built():
    masked = layers.Masking()(keras.Input((None, 2)))
    for layer in (ll.Conv(2, 3, strides=2), ll.ConvBlock(2, kernel_sizes=[3], strides=2)):
        with pytest.raises(ValueError, match="Use `padding='causal'`"):
            layer(masked)


@pytest.mark.parametrize("options", [{}, {"strides": 2}, {"dilation_rate": 2}, {"separable": True}])
def test_inputs_found_too_short_at_run_time_give_no_numbers(options):
    conv = ll.Conv(2, 3, padding="valid", **options)
    call = tf.function(lambda x: conv(x), [tf.TensorSpec([1, None, 2])])
    span = 2 * conv.dilation_rate + 1
    assert call(normal(1, span, 2)).shape == (1, 1, 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"at least {span} positions"):
        call(normal(1, span - 1, 2))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_strided_pointwise_kernel_never_reaches_onednns_faulty_gradient(rank):
    conv = ll.Conv(1, 1, strides=2)
    graph = tf.function(conv).get_concrete_function(tf.TensorSpec([1, *[9] * rank, 1])).graph
    (op,) = (op for op in graph.get_operations() if op.type in ("Conv2D", "Conv3D"))
    assert set(op.get_attr("strides")) == {1}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 7, 2), {"padding": "causal", "dilation_rate": 2}),
        ((2, 8, 4), {"padding": "causal", "dilation_rate": 2, "strides": 2, "separable": True}),
        ((2, None, 2), {"strides": 3, "separable": True}),
        ((2, None, 2), {"padding": "valid"}),
        ((2, 4, 5, 6, 4), {"groups": 2}),
        ((2, 4, 5, 6, 2), {"dilation_rate": 2, "separable": True}),
    ],
)
def test_cases_that_litert_is_apt_to_get_wrong(shape, options, tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    model = keras.Sequential([keras.Input(batch_shape=shape), ll.Conv(4, 3, **options)])
    model.export(tmp_path / "model.tflite", format="litert", verbose=False)
    run = interpreter.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    x = normal(*(size or 7 for size in shape))
    (y,) = run(**dict.fromkeys(run.get_input_details(), x)).values()
    np.testing.assert_allclose(y, model(x), atol=1e-5)


def test_arguments_may_come_from_a_config_file():
    conv = ll.Conv(4.0, np.array([3, 1]), [np.int64(1), 2.0], ["CAUSAL", "Same"], activation="ReLU")
    config = json.loads(json.dumps(conv.get_config()))
    assert (config["filters"], config["kernel_size"], config["strides"]) == (4, [3, 1], [1, 2])
    assert (config["padding"], config["activation"]) == (["causal", "same"], "relu")


def test_weight_keywords_reach_their_weights_and_survive_the_config():
    conv = ll.Conv(
        3,
        2,
        separable=True,
        kernel_initializer="ones",
        pointwise_initializer=keras.initializers.Constant(2),
        bias_initializer=keras.initializers.Constant(-1),
        kernel_regularizer=keras.regularizers.L1(1.0),
        depthwise_regularizer=keras.regularizers.L1(100.0),
        bias_regularizer=keras.regularizers.L2(0.5),
        activity_regularizer=keras.regularizers.L1(1000.0),
        depthwise_constraint="unit_norm",
        bias_constraint="non_neg",
    )
    conv = ll.Conv.from_config(json.loads(json.dumps(conv.get_config())))
    np.testing.assert_array_equal(conv(np.ones((1, 1, 1))), [[[1, 1, 1]]])
    assert sorted(map(float, conv.losses)) == [1.5, 6, 200, 3000]
    constraints = [type(weight.constraint).__name__ for weight in conv.weights]
    assert constraints == ["UnitNorm", "NoneType", "NonNeg"]


def test_a_block_passes_the_keywords_to_every_convolution():
    block = ll.ConvBlock(
        1,
        kernel_sizes=[2, 3],
        kernel_initializer="ones",
        kernel_regularizer=keras.regularizers.L1(1.0),
        kernel_constraint="non_neg",
    )
    block = ll.ConvBlock.from_config(block.get_config())
    block(normal(1, 4, 1))
    assert list(map(float, block.losses)) == [2, 3]
    assert [w.name for w in block.weights if w.constraint] == ["kernel", "kernel"]


def test_one_unseeded_initializer_gives_each_convolution_other_values():
    block = ll.ConvBlock(2, kernel_sizes=[3, 3], kernel_initializer=keras.initializers.HeNormal())
    block.build((1, 4, 2))
    first, second = (w.numpy() for w in block.weights if w.name == "kernel")
    assert not np.allclose(first, second)


def test_each_convolution_gets_its_own_copy_of_norm_and_activation(tmp_path):
    norm = layers.BatchNormalization(momentum=0.5)
    norm.build((1, 7))
    block = ll.ConvBlock(4, kernel_sizes=[3, 2], norm=norm, activation=layers.PReLU(shared_axes=1))
    model = keras.Sequential([keras.Input((None, 3)), block])
    assert [layer.momentum for layer in block.layers[2::3]] == [0.5, 0.5]
    assert len({id(weight) for weight in block.weights + norm.weights}) == 2 * (1 + 1 + 4) + 4

    x = normal(2, 5, 3)
    model(x, training=True)
    model.set_weights([w + 0.1 * i for i, w in enumerate(model.get_weights())])
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "model.keras")(x), model(x))


def test_a_frozen_block_keeps_its_batch_statistics():
    block = ll.ConvBlock(2, kernel_sizes=[3], norm="batch", trainable=False)
    block(normal(2, 5, 3), training=True)
    np.testing.assert_array_equal(block.get_weights()[-2:], [[0, 0], [1, 1]])


class Centering(layers.Layer):
    """A user's norm, whose scale starts at zero."""

    def __init__(self, over, **kwargs):
        super().__init__(**kwargs)
        self.over = over
        self.supports_masking = True

    def build(self, input_shape):
        self.scale = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return self.scale * (x - keras.ops.mean(x, self.over, keepdims=True))


def test_a_causal_block_refuses_group_norm_at_once():
    with pytest.raises(ValueError, match="pools an example over time"):
        ll.ConvBlock(4, kernel_sizes=[3], padding="causal", norm=layers.GroupNormalization(2))


@pytest.mark.parametrize(
    ("make_norm", "refused"),
    [
        (lambda: Centering(1), True),
        (lambda: layers.LayerNormalization(axis=(1, 3)), True),
        (lambda: layers.LayerNormalization(axis=(2, 3)), False),
        (lambda: Centering(-1), False),
        (layers.RMSNormalization, False),
        (layers.BatchNormalization, False),
    ],
)
def test_a_causal_block_judges_a_norm_by_what_it_does(make_norm, refused):
    block = ll.ConvBlock(4, kernel_sizes=[3], padding=("causal", "same"), norm=make_norm())
    call = tf.function(block)  # So that it is built while tracing.
    if refused:
        with pytest.raises(ValueError, match="pools an example over time"):
            call(normal(1, 5, 6, 2))
    else:
        assert call(normal(1, 5, 6, 2)).shape == (1, 5, 6, 4)


def test_a_mask_goes_only_through_a_norm_that_honours_it():
    x, mask = normal(1, 5, 2), np.arange(5)[None] < 3
    with pytest.raises(ValueError, match="pools masked positions"):
        ll.ConvBlock(4, kernel_sizes=[3], norm=Centering(1))(x, mask=mask)
    block = ll.ConvBlock(4, kernel_sizes=[3], norm=ll.LayerNorm((1, 2), center=False, scale=False))
    np.testing.assert_allclose(block(x, mask=mask)[:, :3], block(x[:, :3]), atol=1e-5)


def stack():
    return [ll.ConvBlock(16, kernel_sizes=[3, 3], padding="causal"), ll.Conv(1, 1)]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.block, self.head = stack()

    def call(self, x):
        return self.head(self.block(x))


def functional():
    block, head = stack()
    x = keras.Input((None, 2))
    return keras.Model(x, head(block(x)))


@pytest.mark.parametrize("make", [Subclassed, functional, lambda: keras.Sequential(stack())])
def test_they_train_in_every_kind_of_model(make):
    x = np.abs(normal(320, 6, 2))
    model = make()
    model.compile(keras.optimizers.Adam(0.01), "mse")
    losses = model.fit(x, x[..., :1], batch_size=8, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < 0.5 * x[..., 0].var()  # A constant would score the variance.


@pytest.mark.parametrize(
    ("shape", "options"),
    [((7, 9, 4), {"padding": "causal", "dilation_rate": 2}), ((11, 5, 6, 4), {"groups": 2})],
)
def test_a_batch_that_xla_takes_in_pieces_trains_as_a_whole(monkeypatch, shape, options):
    monkeypatch.setattr(convolution, "_PIECE_ELEMENTS", 64)
    conv, x = ll.Conv(4, 3, **options), tf.constant(normal(*shape))
    conv.build(shape)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(conv(x))
        return y, *tape.gradient(y, [x, conv.kernel, conv.bias])

    compiled = tf.function(step, jit_compile=True, autograph=False).get_concrete_function(x)
    assert "SplitV" in {op.type for op in compiled.graph.get_operations()}
    for found, expected in zip(compiled(x), step(x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda norm: ll.ConvBlock(2, kernel_sizes=[1, 1], norm=norm),
        lambda norm: ll.Residual(keras.layers.Dense(2), norm=norm),
        lambda norm: ll.Attention(1, qk_norm=norm),
    ],
    ids=["ConvBlock", "Residual", "Attention"],
)
def test_batch_norm_by_name_and_kerass_own_share_weight_files(make, tmp_path):
    def model(norm):
        return keras.Sequential([keras.Input((3, 2)), make(norm)])

    stock, ours = model(keras.layers.BatchNormalization()), model("batch")
    stock.set_weights([np.random.uniform(1, 2, each.shape) for each in stock.weights])
    stock.save_weights(tmp_path / "a.weights.h5")
    ours.load_weights(tmp_path / "a.weights.h5")
    for found, due in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_array_equal(found, due)
