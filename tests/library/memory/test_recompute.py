"""Recomputed blocks against the same blocks run plainly."""

import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from two_layer_network import GRADIENTS, NETWORK

import layers_lib as ll

MODES = ["eager", "graph", "xla"]
IDS = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [4, 4, 1, 2]], "int32")


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_mean(x**2))
        return tf.tanh(x)


class Shaken(keras.Layer):
    def __init__(self):
        super().__init__()
        self.branches = [layers.Dense(6), layers.Dense(6)]
        self.mix = ll.ShakeShake()

    def call(self, x):
        return x + self.mix([branch(x) for branch in self.branches])


class Attending(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 3, dropout=0.3)

    def call(self, x):
        return x + self.attention(x, x)


def frozen(layer):
    layer.trainable = False
    return layer


# Each maps [batch, 4, 6] to the same shape.
BLOCKS = {
    "dense": lambda: layers.Dense(6, "tanh"),
    "dropout": lambda: layers.Dropout(0.4),
    "spatial dropout": lambda: layers.SpatialDropout1D(0.4),
    "alpha dropout": lambda: layers.AlphaDropout(0.4),
    "gaussian dropout": lambda: layers.GaussianDropout(0.4),
    "gaussian noise": lambda: layers.GaussianNoise(0.4),
    "batch norm": layers.BatchNormalization,
    "frozen batch norm": lambda: frozen(layers.BatchNormalization()),
    "spectral norm": lambda: layers.SpectralNormalization(layers.Dense(6)),
    "attention": Attending,
    "gru": lambda: layers.GRU(6, return_sequences=True, dropout=0.3, recurrent_dropout=0.3),
    "lstm": lambda: layers.Bidirectional(layers.LSTM(3, return_sequences=True, dropout=0.3)),
    "stateful rnn": lambda: layers.SimpleRNN(6, return_sequences=True, stateful=True),
    "time distributed": lambda: layers.TimeDistributed(layers.Dropout(0.4)),
    "add_loss": Penalized,
    "activity": lambda: layers.Dense(6, activity_regularizer="l2"),
    "shake-shake": Shaken,
    "layer norm": lambda: ll.LayerNorm(),
    "conv block": lambda: ll.ConvBlock(6, kernel_sizes=[3, 2]),
}
SLOW = {"gru", "lstm", "stateful rnn"}


class Chain(keras.Layer):
    """Applies `run(layers, x)`; the layers inherit `training`."""

    def __init__(self, *blocks, run=None):
        super().__init__()
        self.blocks, self.run = list(blocks), run or apply_all
        self.supports_masking = True
        self.built = True

    def call(self, x):
        return self.run(self.blocks, x)


def apply_all(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def training(layer):
    return lambda *inputs: layer(*inputs, training=True)


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_in_eager_mode(name, x, assert_same):
    block = BLOCKS[name]()
    assert_same(training(block), training(ll.Recompute(block)), [x], [block])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_all_blocks_at_once_with_inherited_training(mode, x, assert_same):
    left_out = {"lstm", "stateful rnn", "time distributed"} if mode == "xla" else ()  # Slow.
    blocks = [make() for name, make in BLOCKS.items() if name not in left_out]
    plain, wrapped = Chain(*blocks), Chain(*map(ll.Recompute, blocks))
    assert_same(training(plain), training(wrapped), [x], [plain], mode, tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_compositions(seed, assert_same):
    rng = np.random.default_rng(seed)
    mode = {2: "graph", 3: "xla", 6: "graph", 10: "graph"}.get(seed, "eager")
    pool = [BLOCKS[name]() for name in rng.choice(sorted(BLOCKS.keys() - SLOW), 4)]

    def compose(depth):
        """Returns a plain function and its twin; layers repeat, and wrappers nest."""
        if depth == 0:
            plain = twin = pool[rng.integers(len(pool))]
        else:
            (f, twin_f), (g, twin_g) = compose(depth - 1), compose(rng.integers(depth))
            join = [lambda f, g, x: g(f(x)), lambda f, g, x: layers.add([f(x), g(x)])]
            join = join[rng.integers(2)]
            plain, twin = (lambda x: join(f, g, x)), (lambda x: join(twin_f, twin_g, x))
        return plain, ll.recompute_grad(twin) if depth == 3 or rng.random() < 0.5 else twin

    embedding = layers.Embedding(5, 6, mask_zero=bool(seed % 3), embeddings_initializer="he_normal")
    plain, wrapped = (
        Chain(embedding, *pool, run=lambda blocks, ids, fn=fn: fn(blocks[0](ids)))
        for fn in compose(3)
    )
    assert_same(training(plain), training(wrapped), [IDS], [plain], mode, tolerance=2e-4)


@pytest.mark.parametrize("mode", MODES)
def test_two_layer_network_with_known_gradients(mode, in_mode):
    inputs = np.array(NETWORK["x"])
    w1, b1, w2, b2 = weights = [tf.Variable(NETWORK[name], dtype="float64") for name in GRADIENTS]
    network = ll.recompute_grad(lambda x: tf.sigmoid(tf.nn.bias_add(x @ w1, b1) @ w2 + b2))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((network(tf.constant(inputs)) - [[0], [1]]) ** 2) / 2
        return tape.gradient(loss, weights)

    for found, known in zip(in_mode(step, mode)(), GRADIENTS.values(), strict=True):
        np.testing.assert_allclose(found, known, atol=1e-8)


@pytest.mark.parametrize("mode", MODES)
def test_arguments_outputs_and_closures_of_every_kind(mode, x, assert_same):
    dense, unused = layers.Dense(6), layers.Dense(6)

    def model(wrap, x, ids):
        closure = tf.cos(x)

        def block(pair, nothing, *, options, scale=1.0):
            assert nothing is None
            y = dense(pair[0]) * pair[1] * closure * scale + tf.one_hot(options["ids"], 6) * x
            infinite_slope = tf.sqrt(unused(y) * 0)
            return {"y": y, "rest": (closure, None, tf.argmax(y, -1)), "unused": infinite_slope}

        outputs = wrap(block)([x, x], None, options={"ids": ids, "name": "text"}, scale=2.0)
        return outputs["y"], outputs["rest"]

    plain, wrapped = (
        lambda *inputs, wrap=wrap: model(wrap, *inputs) for wrap in (lambda f: f, ll.recompute_grad)
    )
    assert_same(plain, wrapped, [x, IDS], [dense, unused], mode)


@pytest.mark.parametrize("mode", MODES)
def test_embedding_keeps_its_sparse_gradient_and_its_mask(mode, assert_same):
    block = Chain(layers.Embedding(5, 6, mask_zero=True), layers.Dropout(0.3))
    assert_same(training(block), training(ll.Recompute(block)), [IDS], [block], mode)
    with tf.GradientTape() as tape:
        y = ll.Recompute(block)(IDS)
    assert isinstance(tape.gradient(y, block.weights)[0], tf.IndexedSlices)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_second_order_through_nested_blocks(mode, x, assert_same):
    blocks = [BLOCKS[name]() for name in ("dense", "dropout", "batch norm", "layer norm")]
    plain = Chain(*blocks)
    wrapped = ll.Recompute(Chain(*map(ll.Recompute, blocks)))
    assert_same(training(plain), training(wrapped), [x], [plain], mode, order=2, tolerance=1e-4)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_tape_inside_the_block(mode, x, assert_same):
    dense = layers.Dense(6, "tanh")

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = dense(x)
        return tape.gradient(y, x, unconnected_gradients="zero")

    assert_same(slope, ll.recompute_grad(slope), [x], [dense], mode)


@pytest.mark.parametrize("mode", MODES)
def test_weights_read_in_an_inner_function(mode, x, assert_same):
    dense = layers.Dense(6, "tanh")
    dense.build(x.shape)
    inner = tf.function(lambda x: dense(x))

    def block(x):
        return inner(dense(x))

    assert_same(block, ll.recompute_grad(block), [x], [dense], mode)


def test_traced_function_differentiated_from_outside(x, assert_same):
    block = Chain(layers.Dense(6), layers.Dropout(0.4), layers.BatchNormalization())
    block(x)
    eager = tf.constant(x)

    def model(wrap, x):
        closure, captured = tf.sin(x), tf.convert_to_tensor(eager)
        return wrap(lambda h: block(h * closure, training=True) * eager + captured)(x)

    plain = lambda x: model(lambda f: f, x)  # noqa: E731
    wrapped = tf.function(lambda x: model(ll.recompute_grad, x))
    assert_same(plain, wrapped, [x], [block])


def test_control_flow_in_a_traced_function_differentiated_from_outside(x, assert_same):
    rnn, scale = layers.GRU(6, return_sequences=True), tf.constant(1.5)
    rnn.build(x.shape)

    def block(x):
        return tf.cond(x[0, 0, 0] > 0, lambda: x * scale, lambda: -x) + rnn(x)

    assert_same(block, tf.function(ll.recompute_grad(block), autograph=False), [x], [rnn])


def test_inside_a_loop_and_with_autograph(x, assert_same):
    dense = layers.Dense(6, "tanh")
    dense.build(x.shape)

    def model(wrap, x):
        scale = tf.cos(x)

        def block(h):
            if tf.reduce_sum(h) > 0:
                h = -h
            return dense(h) * scale

        for _ in tf.range(2):
            x = wrap(block)(x)
        return x

    wrapped = tf.function(lambda x: model(ll.recompute_grad, x))
    assert_same(lambda x: model(lambda f: f, x), wrapped, [x], [dense])


def test_persistent_tape_sees_the_weights_of_the_forward_pass(x):
    block = Chain(layers.Dense(6, "tanh"), layers.Dropout(0.4), Penalized())
    with tf.GradientTape(persistent=True) as tape:
        y = ll.recompute_grad(block)(x, training=True)
    first = tape.gradient(y, block.weights)
    block.weights[0].assign(block.weights[0] * 3)
    for once, again in zip(first, tape.gradient(y, block.weights), strict=True):
        np.testing.assert_array_equal(once, again)
    assert len(block.losses) == 1


class SetInBuild(keras.Layer):
    def build(self, shape):
        self.direction = self.add_weight(shape=shape[-1:], initializer="random_normal")
        self.twice = self.add_weight(shape=shape[-1:], initializer="ones")
        self.twice.assign(2 * self.direction)

    def call(self, x):
        return x * self.twice


@pytest.mark.parametrize("mode", MODES)
def test_first_call_builds_and_updates_once(mode, x, in_mode):
    norm, scale = layers.BatchNormalization(momentum=0.5), SetInBuild()

    def step():
        with tf.GradientTape() as tape:
            y = ll.recompute_grad(lambda x: scale(norm(x, training=True)))(tf.constant(x))
        return tape.gradient(y, norm.beta)

    gradient = in_mode(step, mode)()
    np.testing.assert_allclose(norm.moving_mean, x.mean((0, 1)) / 2, atol=1e-6)
    np.testing.assert_allclose(gradient, 12 * scale.twice.numpy(), rtol=1e-5)
    if mode == "eager":  # `tf.function` drops the trace that builds, with or without a wrapper.
        np.testing.assert_array_equal(scale.twice, 2 * scale.direction)


def test_wrapper_builds_a_layer_that_makes_variables_from_tensors(x):
    rnn = BLOCKS["stateful rnn"]()
    with tf.GradientTape():
        y = ll.Recompute(rnn)(x)
    np.testing.assert_array_equal(rnn.states[0], y[:, -1])


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_policies(policy, x, assert_same):
    keras.config.set_dtype_policy(policy)

    class Own(Chain):
        def __init__(self, wrap, weight, *blocks):
            super().__init__(*blocks)
            self.wrap, self.weight = wrap, weight

        def call(self, x):  # `weight` is cast by this layer's scope, which a replay is outside of.
            return self.wrap(lambda x: apply_all(self.blocks, x * self.weight))(x)

    weight = keras.Variable(
        np.linspace(1, 2, 6), dtype=keras.dtype_policies.get(policy).variable_dtype
    )
    blocks = [BLOCKS[name]() for name in ("dense", "dropout", "batch norm", "layer norm")]
    plain, wrapped = (Own(wrap, weight, *blocks) for wrap in (lambda f: f, ll.recompute_grad))
    assert_same(training(plain), training(wrapped), [x], [plain], tolerance=1e-12)


def test_activations_are_released_even_beside_a_watched_closure(x):
    alive, weight = [], tf.Variable(2.0)

    def block(x):
        hidden = tf.tanh(x * weight)
        alive.append(weakref.ref(hidden))
        return tf.tanh(hidden)

    with tf.GradientTape(persistent=True) as tape:
        outputs = [fn(tf.constant(x)) for fn in (block, ll.recompute_grad(block))]
    assert [reference() is not None for reference in alive] == [True, False]
    np.testing.assert_allclose(*(tape.gradient(y, weight) for y in outputs))


def test_compiled_graph_keeps_the_replay_apart_from_the_first_pass(x):
    dense = layers.Dense(6, "sigmoid")
    dense.build(x.shape)

    def products(fn):
        @tf.function(jit_compile=True)
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(fn(x) ** 2)
            return tape.gradient(loss, dense.kernel)

        return step.experimental_get_compiler_ir(x[0])("optimized_hlo").count(" dot(")

    assert products(ll.recompute_grad(dense)) == products(dense) + 1


def _trained(wrap, *, strategy=None, synchronized=False, **options):
    keras.utils.set_random_seed(1)
    with (strategy or tf.distribute.get_strategy()).scope():
        # Replicas share one list of losses, so Keras mixes theirs up if they wait for each other.
        regularizer = None if synchronized else "l2"
        block = Chain(
            layers.Dense(6, "tanh", activity_regularizer=regularizer, dtype="float32"),
            layers.Dropout(0.3),
            layers.BatchNormalization(synchronized=synchronized),
        )
        embedding = layers.Embedding(5, 6, mask_zero=not synchronized)
        model = keras.Sequential([wrap(embedding), wrap(block), wrap(layers.Dense(1))])
        model.compile("sgd", "mse", **options)
    ids = np.tile(IDS, (4, 1))
    history = model.fit(ids, ids[..., None] * 1.0, batch_size=4, shuffle=False, verbose=0)
    return [history.history["loss"], *model.get_weights()], model


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["graph", "xla", "loss scaling", "mirrored", "mirrored and synchronized"]
)
def test_fit(case, mirrored):
    options = {"jit_compile": case == "xla", "synchronized": "synchronized" in case}
    if "mirrored" in case:
        options["strategy"] = mirrored
    if case == "loss scaling":
        keras.config.set_dtype_policy("mixed_float16")
    expected, _ = _trained(lambda layer: layer, **options)
    found, model = _trained(ll.Recompute, **options)
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == ("loss" in case)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_recomputed_layer_in_a_graph_gives_no_autograph_warning(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
    recomputed = ll.recompute_grad(keras.layers.Activation("tanh"))

    @tf.function
    def step(x):
        return recomputed(x)

    np.testing.assert_allclose(step(tf.ones((1, 2))), np.tanh([[1, 1]]), rtol=1e-6)
