"""Attention and experts inside wrappers and models."""

import keras
import numpy as np
import pytest
from hand_loop import assert_same, gradients, normal
from keras import layers, ops

import layers_lib as ll

SEGMENTS = np.array([[0, 0, 0, 1, 1, 1], [4, 4, 7, 7, 7, 2]], "int32")


def attention(**options):
    return ll.Attention(2, num_key_value_heads=1, causal=True, rotary={}, **options)


def blocks(**options):
    parts = [
        attention(**options),
        ll.MixtureOfExperts(3, 4),
        attention(window=3),
        ll.FeedForward(4),
    ]
    found = [ll.Residual(part, norm="rms") for part in parts]
    for block in found:
        block.build((None, None, 4))
    return found


class RunningSum(keras.Layer):
    """A user's decoder, which knows none of the keywords that came later."""

    def call(self, x):
        return ops.cumsum(x, 1)

    def compute_output_shape(self, shape):
        return shape

    def initial_state(self, batch_size, *, step_shape=None):
        return ops.zeros((batch_size, 1, 4))

    def step(self, x, state, *, mask=None):
        return (y := state + ops.cumsum(x, 1)), y[:, -1:]


@pytest.mark.slow
def test_a_stack_gives_keywords_to_the_blocks_that_take_them():
    parts, x = blocks(rate=0.3), normal(2, 6, 4)
    stack = ll.RecomputeStack(parts)
    stack.build(x.shape)

    def plain(x):
        for index, block in enumerate(parts):
            x = block(x, training=True, **({} if index % 2 else {"segments": SEGMENTS}))
        return ops.sum(ops.sin(x)) + 100 * sum(parts[1].losses)

    def stacked(x):
        y = stack(x, segments=SEGMENTS, training=True)
        return ops.sum(ops.sin(y)) + 100 * sum(stack.losses)

    assert_same(*(gradients(loss, x, stack.variables) for loss in (stacked, plain)), 1e-4)
    with pytest.raises(TypeError, match="takes `segmnets`"):
        stack(x, segmnets=SEGMENTS)


def test_packed_documents_give_what_each_gives_alone():
    stack, x = ll.RecomputeStack(blocks()), normal(2, 6, 4)
    alone = [stack(x[1:, start:stop]) for start, stop in ((0, 2), (2, 5), (5, 6))]
    assert_same([stack(x, segments=SEGMENTS)[1:]], [ops.concatenate(alone, 1)])


def test_a_left_padded_batch_decodes_as_its_rows_would_alone():
    stack, x = ll.RecomputeStack(blocks()), normal(2, 7, 4)
    mask, prompt = np.array([[1, 1, 1, 1], [0, 0, 1, 1]], bool), x[:, :4].copy()
    prompt[~mask] = np.nan
    y, state = stack.step(prompt, stack.initial_state(2, max_length=7), mask=mask)
    outputs = [y[:, 2:]]
    for time in range(4, 7):
        y, state = stack.step(x[:, time : time + 1], state)
        outputs.append(y)
    found = ops.concatenate(outputs, 1)
    assert_same([found[:1], found[1:]], [stack(x[:1])[:, 2:], stack(x[1:, 2:])])
    assert [state[i]["keys"].shape[1] for i in (0, 2)] == [7, 3]


@pytest.mark.parametrize("window", [None, 1, 3])
def test_rows_of_caches_at_different_steps_decode_together(window):
    """Single steps turn each row's ring, and a longer one must find where it starts."""
    layer, x = ll.Attention(2, causal=True, window=window, rotary={}), normal(2, 10, 4)
    due, states, done = ops.convert_to_numpy(layer(x)), [], (1, 5)
    for row, count in enumerate(done):
        states.append(layer.initial_state(1, max_length=10))
        for time in range(count):
            states[row] = layer.step(x[row : row + 1, time : time + 1], states[row])[1]
    state = keras.tree.map_structure(lambda *rows: ops.concatenate(rows), *states)
    for start, stop in ((0, 1), (1, 4), (4, 5)):
        steps = [[0], [1]], np.add.outer(done, range(start, stop))
        y, state = layer.step(x[steps], state)
        assert_same([y], [due[steps]])


@pytest.mark.parametrize("steps", [1, 2])
def test_an_empty_batch_decodes(steps):
    layer = ll.Attention(2, causal=True, window=3)
    state = layer.initial_state(0, step_shape=[4])
    assert tuple(layer.step(normal(0, steps, 4), state)[0].shape) == (0, steps, 4)


def test_candidates_are_mapped_over_one_state():
    layer, x = ll.Attention(2, causal=True, window=3), normal(3, 2, 1, 4)
    state = layer.step(normal(2, 2, 4, seed=1), layer.initial_state(2, step_shape=[4]))[1]
    found = ops.vectorized_map(lambda each: layer.step(each, state)[0], ops.convert_to_tensor(x))
    assert_same([found], [ops.stack([layer.step(each, state)[0] for each in x])])


def test_it_decodes_inside_the_wrappers_beside_a_users_layer():
    inner = [ll.Recompute(ll.Residual(attention())), ll.Residual(RunningSum()), RunningSum()]
    stack, x = ll.RecomputeStack(inner), normal(2, 6, 4)
    state, outputs = stack.initial_state(2, step_shape=[4], max_length=6), []
    for part in (slice(4), slice(4, 6)):
        y, state = stack.step(x[:, part], state, segments=SEGMENTS[:, part])
        outputs.append(y)
    assert_same([ops.concatenate(outputs, 1)], [stack(x, segments=SEGMENTS)])


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 2), (False, 2)])
@pytest.mark.parametrize("steps", [2, 7])
def test_cross_attention_lines_its_last_query_up_with_the_last_value(causal, window, steps):
    x, value = normal(2, 4, 4), normal(2, steps, 4, seed=1)
    behind = np.arange(-4, 0)[:, None] - np.arange(-steps, 0)
    visible = (abs(behind) < (window or 99)) & ((behind >= 0) | (not causal))
    layer, plain = ll.Attention(2, causal=causal, window=window), ll.Attention(2)
    for each in (layer, plain):
        each(x, value)
    plain.set_weights(layer.get_weights())
    assert_same([layer(x, value)], [plain(x, value, attention_mask=visible[None, None])])


def test_cross_attention_follows_both_masks_in_a_model_and_decodes(tmp_path):
    tokens, source = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    x, memory = (layers.Embedding(5, n, mask_zero=True)(t) for n, t in ((4, tokens), (3, source)))
    block = ll.Residual(ll.Attention(2))
    model = keras.Model([tokens, source], layers.GlobalAveragePooling1D()(block(x, value=memory)))
    model.save(tmp_path / "a.keras")
    padded = keras.saving.load_model(tmp_path / "a.keras").predict_on_batch(
        [np.array([[1, 2, 0]]), np.array([[3, 4, 0, 0]])]
    )
    assert_same([padded], [model([np.array([[1, 2]]), np.array([[3, 4]])])])
    x, memory = normal(1, 2, 4), normal(1, 3, 3)
    stepped = block.step(x[:, 1:], block.initial_state(1), value=memory)[0]
    assert_same([stepped], [block(x, value=memory)[:, 1:]])


def test_self_attention_takes_an_attention_mask():
    layer, x = ll.Attention(2), normal(2, 6, 4)
    mask = SEGMENTS[:, None, :, None] == SEGMENTS[:, None, None]
    assert_same([layer(x, attention_mask=mask)], [layer(x, segments=SEGMENTS)])


@pytest.mark.parametrize("change", ["lora", "int8"])
def test_lora_and_quantization_are_stored_and_decode(change, tmp_path):
    layer, x = attention(), normal(2, 3, 4)
    model = keras.Sequential([keras.Input((None, 4)), layer])
    before = model(x)
    if change == "lora":
        layer.value_dense.enable_lora(2)
        layer.value_dense.lora_kernel_b.assign(normal(2, 2))
    else:
        model.quantize("int8")
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert_same([loaded(x), layer.step(x, layer.initial_state(2, max_length=3))[0]], [model(x)] * 2)
    assert ops.max(ops.abs(model(x) - before)) > 1e-5


def test_no_position_is_dropped_when_all_choose_one_expert():
    layer, x = ll.MixtureOfExperts(4, 3, top_k=1, renormalize=True, gated=False), normal(300, 2)
    layer.build(x.shape)
    layer.router.assign(np.zeros((2, 4)))
    _, hidden, output = layer.get_weights()
    assert_same([layer(x)], [ops.silu(x @ hidden[0]) @ output[0]])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_model_learns_in_fit(policy):
    keras.config.set_dtype_policy(policy)
    tokens, segments = (keras.Input((None,), dtype="int32") for _ in range(2))
    x = ll.RecomputeStack(blocks(rate=0.1))(layers.Embedding(4, 4)(tokens), segments=segments)
    model = keras.Model([tokens, segments], layers.Dense(4)(x))
    model.compile(keras.optimizers.Adam(0.03), ll.CrossEntropyLoss())
    rows = np.random.default_rng(0).integers(4, size=(2, 6))
    losses = model.fit([rows, SEGMENTS], rows, epochs=30, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3


class Decoder(keras.Layer):
    def __init__(self, own, cross):
        super().__init__()
        self.own, self.cross = own, cross

    def call(self, x, value=None, segments=None):
        return self.cross(self.own(x, segments=segments), value=value)


@pytest.mark.parametrize(
    "arrange",
    [list, lambda both: [ll.RecomputeStack(both)], lambda both: [Decoder(*both)]],
    ids=["flat", "nested", "in a block"],
)
@pytest.mark.parametrize("stock", [False, True])
def test_a_stack_gives_a_value_only_to_cross_attention(arrange, stock):
    own = ll.Residual(attention())
    cross = ll.Residual(layers.MultiHeadAttention(2, 2) if stock else ll.Attention(2))
    x, memory = normal(2, 6, 4), normal(2, 5, 3)
    found = ll.RecomputeStack(arrange([own, cross]))(x, value=memory, segments=SEGMENTS)
    assert_same([found], [cross(own(x, segments=SEGMENTS), value=memory)])


@pytest.mark.parametrize("wrap", [ll.Residual, lambda layer: ll.RecomputeStack([layer])])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: keras.Sequential([attention()]), "segments"),
        (lambda: ll.Residual(layers.MultiHeadAttention(2, 2)), "segments"),
        (lambda: keras.Sequential([ll.Attention(2)]), "value"),
    ],
)
def test_what_cannot_reach_an_attention_is_refused(wrap, make, name):
    x, layer = normal(2, 6, 4), wrap(make())
    layer(x)
    with pytest.raises(TypeError, match=f"`{name}` cannot reach"):
        layer(x, **{name: SEGMENTS if name == "segments" else x})


def test_a_reversible_stack_passes_keywords_on():
    f, g, x = ll.Residual(attention()), ll.Residual(ll.Attention(2)), normal(2, 6, 8)
    stack, memory = ll.ReversibleStack([(f, g)] * 2), normal(2, 5, 3)
    stack(x, value=memory, segments=SEGMENTS)

    def plain(x, value, segments):
        a, b = ops.split(x, 2, -1)
        for _ in range(2):
            a = a + f(b, segments=segments)
            b = b + g(a, value=value)
        return ops.concatenate([a, b], -1)

    def results(call):
        def loss_of(value):
            y = call(ops.convert_to_tensor(x), value=value, segments=SEGMENTS)
            return ops.sum(ops.sin(y))

        return gradients(loss_of, memory, stack.weights, compiled=False)

    assert_same(results(stack), results(plain), 1e-4)


def test_a_reversible_stack_routes_no_recovered_input():
    """Each position is a rounding from a tie between its experts."""
    experts, norm = ll.MixtureOfExperts(2, 3, top_k=1), ll.RMSNorm()
    pairs = [(layers.Rescaling(0.0), experts), (norm, norm)]
    stack, x = ll.ReversibleStack(pairs), normal(64, 4)
    x[:, 1] = x[:, 0] * (1 + 2e-7)
    stack(x)
    experts.router.assign(np.eye(2))
    found, due = (
        gradients(lambda x, each=each: ops.sum(ops.sin(each(x))), x, compiled=False)
        for each in (stack, ll.ReversibleStack(pairs, store_every=1))
    )
    assert_same(found, due, 1e-4)


def test_a_reversible_stack_decodes():
    stack = ll.ReversibleStack([(ll.Residual(attention()), ll.Residual(ll.FeedForward(3)))])
    x, state = normal(2, 4, 8), stack.initial_state(2, step_shape=[8], max_length=4)
    first, state = stack.step(x[:, :3], state)
    assert_same([ops.concatenate([first, stack.step(x[:, 3:], state)[0]], 1)], [stack(x)])


def test_a_seeded_initializer_gives_each_expert_its_own_values():
    layer = ll.MixtureOfExperts(2, 3, kernel_initializer=keras.initializers.RandomNormal(seed=1))
    layer.build((None, 2))
    assert all((first != second).all() for first, second in layer.get_weights()[1:])
