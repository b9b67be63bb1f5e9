import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_lib._backends.private_keras.attachments import get_mask


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = transformer_parts()

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


def transformer_parts():
    return [
        layers.Embedding(5, 4, mask_zero=True),
        ll.AddTimingSignal(),
        ll.Residual(layers.MultiHeadAttention(2, 2), rate=0.1),
        ll.Residual(ll.Recompute(layers.MultiHeadAttention(2, 2)), norm_first=False),
        ll.Recompute(ll.Residual(ll.FeedForward(8, gated=True, kernel_sizes=(3, 1)), rezero=True)),
        ll.GlobalPool("average"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Sequential([keras.Input((None,), dtype="int32"), *transformer_parts()]),
        Subclassed,
    ],
    ids=["sequential", "subclassed"],
)
def test_a_transformer_trains_ignores_padding_and_loads(make, tmp_path):
    model, ids = make(), np.array([[1, 2, 3, 0, 0], [4, 3, 2, 1, 1]])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    losses = model.fit(ids, normal(2, 4), epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Subclassed": Subclassed})
    np.testing.assert_allclose(loaded(ids[:1, :3]), model(ids)[:1], atol=1e-5)


def test_a_residual_passes_keywords_on_and_keeps_its_inputs_mask():
    ids, memory = keras.Input((None,), dtype="int32"), keras.Input((None, 6))
    embedding, attention = layers.Embedding(3, 4, mask_zero=True), layers.MultiHeadAttention(1, 2)
    block = ll.Residual(attention, norm="instance")
    model = keras.Model([ids, memory], block(embedding(ids), value=memory))
    values = normal(1, 5, 6)
    y, x = model([np.array([[1, 2, 0]]), values]), embedding(np.array([[1, 2]]))
    np.testing.assert_allclose(y[:, :2], x + attention(ll.InstanceNorm()(x), values), atol=1e-4)
    np.testing.assert_array_equal(get_mask(y), [[True, True, False]])


def test_dropout_comes_before_a_norm_that_follows_the_sum():
    layer = ll.Residual(layers.Identity(), norm_first=False, rate=0.5, seed=0)
    x = np.tile([[2.0, 1.0]], (200, 1))
    # The sum is [2, 3] if only the first is dropped, and otherwise falls.
    y = layer(x, training=True).numpy()
    np.testing.assert_allclose(abs(y), 1, atol=1e-4)
    assert np.mean(y[:, 0] < 0) == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda **k: ll.Residual(layers.Dense(2), rezero=True, **k),
        lambda **k: ll.FeedForward(3, activation=layers.PReLU(), kernel_sizes=(2, 1), **k),
        lambda **k: ll.GatedResidualBlock(2, "causal", **k),
        lambda **k: ll.research.ConvGRU(3, **k),
        lambda **k: ll.WeightNorm(layers.Dense(2), **k),
    ],
)
def test_a_block_made_frozen_has_nothing_to_train_until_it_is_thawed(make):
    layer = make(trainable=False)
    layer(normal(2, 3, 2))
    assert not any(weight.trainable for weight in layer.weights)
    layer.trainable = True
    assert len(layer.trainable_weights) >= len(layer.weights) - 1


@pytest.mark.slow
def test_a_stack_of_blocks_decodes_under_xla():
    stack = ll.RecomputeStack(
        [
            ll.WeightNorm(ll.Conv(4, 2, padding="causal")),
            ll.Residual(ll.FeedForward(6, kernel_sizes=(3, 2), padding="causal", gated=True)),
            ll.Residual(ll.SRU(), norm_first=False),
            ll.GatedResidualBlock(2, "causal"),
            ll.FeedForward(3),
        ]
    )
    x, state = normal(2, 5, 3), stack.initial_state(2, step_shape=[3])
    step, outputs = tf.function(stack.step, jit_compile=True), []
    for t in range(5):
        y, state = step(x[:, t : t + 1], state)
        outputs.append(y)
    np.testing.assert_allclose(np.concatenate(outputs, 1), stack(x), atol=1e-5)


def test_a_gated_block_takes_a_condition_without_an_auxiliary():
    x, condition = normal(2, 3, 3, 2), normal(2, 5, seed=1)
    both, one = ll.GatedResidualBlock(), ll.GatedResidualBlock()
    expected = both([x, np.zeros_like(x), condition])
    one([x, condition])
    one.set_weights([w.numpy() for w in both.weights if "auxiliary" not in w.path])
    np.testing.assert_allclose(one([x, condition]), expected, atol=1e-6)


def test_the_saturation_penalty_leaves_padding_out():
    layer = ll.research.ConvGRU(1, diagonal=True, saturation_penalty=2, kernel_initializer="ones")
    layer(np.array([[[1.0], [-3.0], [np.nan]]]), mask=np.array([[True, True, False]]))
    assert float(*layer.losses) == pytest.approx(2 * np.mean([0.6, 0.8, 1.6, 1.4]))


def test_the_cell_of_an_sru_outlasts_a_16_bit_policy():
    layer = ll.SRU(activation=None, kernel_initializer="zeros", dtype="mixed_bfloat16")
    state = layer.initial_state(1, step_shape=[1])
    layer.bias.assign([1, 7, 0])  # It forgets 0.0009 a step, which bfloat16 rounds to nothing.
    _, state = layer.step(np.zeros((1, 1000, 1)), state)
    np.testing.assert_allclose(state, [[1 - (1 + np.exp(-7)) ** -1000]], rtol=1e-3)


def test_gradients_flow_through_both_states_of_an_sru():
    layer, x = ll.SRU(3), tf.constant(normal(2, 6, 2))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        first, state = layer.step(x[:, :2], layer.initial_state(2, step_shape=[2]))
        stepped, whole = tf.concat([first, layer.step(x[:, 2:], state)[0]], 1), layer(x)
    found, expected = (tape.gradient(y, [x, *layer.weights]) for y in (stepped, whole))
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


class BuiltByHand(keras.Layer):
    """Never traced when a model is made, so only `build` can make its weights."""

    def __init__(self, kind, **kwargs):
        super().__init__(**kwargs)
        self.kind = kind
        self.block = ll.Residual(
            {
                "attention": lambda: layers.MultiHeadAttention(2, 2),
                "recomputed": lambda: ll.Recompute(layers.MultiHeadAttention(2, 2)),
                "lstm": lambda: layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
                "sequential": lambda: keras.Sequential([layers.Dense(4)]),
            }[kind]()
        )

    def build(self, input_shape):
        self.block.build(input_shape)

    def call(self, x):
        return self.block(x)

    def compute_output_shape(self, input_shape):
        return input_shape


@pytest.mark.parametrize("kind", ["attention", "recomputed", "lstm", "sequential"])
def test_build_makes_all_of_a_residuals_weights_so_none_is_lost_on_loading(kind, tmp_path):
    model, x = keras.Sequential([keras.Input((3, 4)), BuiltByHand(kind)]), normal(2, 3, 4)
    expected = model(x)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"BuiltByHand": BuiltByHand})
    np.testing.assert_array_equal(loaded(x), expected)


def test_a_residual_takes_a_stateful_layer():
    inputs, x = keras.Input(batch_shape=(2, 3, 4)), normal(2, 3, 4)
    block = ll.Residual(layers.LSTM(4, stateful=True, return_sequences=True))
    model = keras.Model(inputs, block(inputs))
    first, second = model(x), model(x)
    block.layer.reset_state()
    np.testing.assert_array_equal(model(x), first)
    assert not np.allclose(first, second)
