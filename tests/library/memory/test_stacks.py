"""The planning stack and the reversible stack."""

import itertools
import re
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_lib.memory import _plan

IDS = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [4, 4, 1, 2]], "int32")


class Block(keras.Layer):
    """Noise, moving statistics, a mask and a loss."""

    def __init__(self, width=6, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(width, "tanh", activity_regularizer="l2")
        self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.3)
        self.supports_masking = True
        self.calls = 0

    def call(self, x):
        self.calls += 1
        return self.dropout(self.norm(self.dense(x)))


class Applied(keras.Layer):
    def __init__(self, function, *blocks):
        super().__init__()
        self.function, self.blocks = function, list(blocks)
        self.supports_masking = self.built = True

    def call(self, x):
        return self.function(x)

    def compute_mask(self, inputs, previous_mask):
        return None


def in_turn(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def reversible_formula(pairs, x):
    mask = getattr(x, "_keras_mask", None)

    def masked(tensor):
        tensor._keras_mask = mask
        return tensor

    x1, x2 = tf.split(x, 2, axis=-1)
    for f, g in pairs:
        x1 += f(masked(x2))
        x2 += g(masked(x1))
    return masked(tf.concat([x1, x2], -1))


def training(layer):
    return lambda x: layer(x, training=True)


def least_budget(blocks, shape):
    with pytest.raises(ValueError, match="least possible") as error:
        ll.RecomputeStack(blocks, memory_budget=1).plan(shape)
    return int(re.search(r"possible is memory_budget=(\d+)", str(error.value))[1])


@pytest.mark.parametrize(("mode", "budgeted"), [("eager", False), ("eager", True), ("graph", True)])
def test_stack_with_masks_losses_and_a_shared_block(mode, budgeted, assert_same):
    embedding, blocks = layers.Embedding(5, 6, mask_zero=True), [Block() for _ in range(4)]
    blocks.append(blocks[0])
    budget = least_budget(blocks, (3, 4, 6)) if budgeted else None
    stack = ll.RecomputeStack(blocks, memory_budget=budget)
    plain = Applied(lambda ids: in_turn(blocks, embedding(ids)), embedding, *blocks)
    wrapped = Applied(lambda ids: stack(embedding(ids)), embedding, *blocks)
    assert_same(training(plain), training(wrapped), [IDS], [plain], mode, tolerance=1e-4)


def test_budgets_trade_reruns_for_memory_and_the_plan_is_what_runs(x):
    blocks = [Block() for _ in range(6)]
    least = least_budget(blocks, x.shape)
    with pytest.raises(ValueError, match=f"memory_budget={least} "):
        ll.RecomputeStack(blocks, memory_budget=least - 1).plan(x.shape)
    before = [v.numpy() for block in blocks for v in block.variables]
    plain = ll.RecomputeStack(blocks).plan(x.shape).plain_bytes
    stacks = [ll.RecomputeStack(blocks, memory_budget=b) for b in (least, plain - 1, plain)]
    reruns = [stack.plan(x.shape).reruns for stack in stacks]
    assert reruns[0] > reruns[1] > reruns[2] == 0
    np.testing.assert_equal([v.numpy() for block in blocks for v in block.variables], before)
    for stack, expected in zip(stacks, reruns, strict=True):
        assert stack.plan(x.shape).peak_bytes <= stack.memory_budget
        with tf.GradientTape() as tape:
            y = stack(x, training=True)
        calls = sum(block.calls for block in blocks)
        tape.gradient(y, stack.trainable_weights)
        assert sum(block.calls for block in blocks) - calls == expected


@pytest.mark.parametrize("seed", range(5))
def test_planner_against_every_possible_plan(seed):
    rng = np.random.default_rng(seed)
    footprints = [_plan.Footprint(*np.cumsum(rng.integers(1, [3, 30, 9]))) for _ in range(5)]
    plans = []
    for cuts in itertools.product([False, True], repeat=4):
        bounds = [0, *(np.flatnonzero(cuts) + 1), 5]
        for reruns in itertools.product(range(3), repeat=len(bounds) - 1):
            plans.append(
                _plan.evaluate(list(map(_plan.Segment, bounds, bounds[1:], reruns)), footprints)
            )
    for budget in {plan.peak_bytes for plan in plans}:
        found = _plan.evaluate(_plan.cheapest_segments(footprints, budget), footprints)
        assert found.peak_bytes <= budget
        assert found.reruns == min(plan.reruns for plan in plans if plan.peak_bytes <= budget)


def test_default_segments_cover_every_block_and_hold_fewer_inputs_than_equal_ones():
    for count in range(1, 300):
        segments = _plan.square_root_segments(count)
        assert [i for s in segments for i in range(s.start, s.stop)] == [*range(count)]
        assert all(s.stop > s.start for s in segments)
        held = max(earlier + s.stop - s.start for earlier, s in enumerate(segments))
        equal = np.array_split(range(count), int(np.ceil(count**0.5)))
        assert held <= max(earlier + len(part) for earlier, part in enumerate(equal)) - (count > 50)


def test_printed_plan_counts_the_bytes_that_blocks_keep():
    plan = ll.RecomputeStack([layers.Activation("tanh") for _ in range(5)]).plan((1024, 256))
    assert plan.plain_bytes == 8 * 2**20  # The input, five outputs and two gradients.
    assert str(plan).splitlines()[:3] == [
        "blocks 0-1: recomputed together, then one by one",
        "blocks 2-3: recomputed together, then one by one",
        "block 4: recomputed",
    ]


def test_planning_inside_a_first_trace_keeps_earlier_losses(x):
    stack = ll.RecomputeStack([Block(), Block()], memory_budget=10**6)
    twice = Applied(lambda x: stack(stack(x)[:2]), stack)

    @tf.function(autograph=False)
    def losses():
        twice(x)
        return twice.losses

    assert len(losses()) == 4


def test_budget_in_fit_needs_a_shape_and_survives_saving(x, tmp_path):
    def model(**options):
        stack = ll.RecomputeStack([layers.Dense(6, "tanh") for _ in range(8)], **options)
        made = keras.Sequential([keras.Input((4, 6)), stack])
        made.compile("sgd", "mse")
        return made

    with pytest.raises(ValueError, match="budget_shape"):
        model(memory_budget=10**6).fit(x, x, batch_size=2, verbose=0)
    trained = model(memory_budget=2200, budget_shape=(2, 4, 6))
    losses = trained.fit(x, x, batch_size=2, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    trained.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].plan() == trained.layers[0].plan()
    assert loaded.layers[0].plan().reruns > 0
    np.testing.assert_array_equal(loaded(x), trained(x))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_reversible_with_masks_losses_and_a_shared_layer(mode, assert_same):
    embedding, (f, g, h) = layers.Embedding(5, 6, mask_zero=True), (Block(3) for _ in range(3))
    embedding.build()
    embedding.embeddings.assign(embedding.embeddings * 30)
    pairs = [(f, g), (h, f)]
    stack = ll.ReversibleStack(pairs)
    plain = Applied(lambda ids: reversible_formula(pairs, embedding(ids)), embedding, f, g, h)
    wrapped = Applied(lambda ids: stack(embedding(ids)), embedding, f, g, h)
    assert_same(training(plain), training(wrapped), [IDS], [plain], mode, tolerance=1e-4)


def test_reversible_second_order_with_dropout(x, assert_same):
    pairs = [(Block(3), Block(3))]
    plain = Applied(lambda x: reversible_formula(pairs, x), *pairs[0])
    stack = ll.ReversibleStack(pairs)
    assert_same(training(plain), training(stack), [x], [plain], order=2, tolerance=1e-4)


def test_reversible_keeps_no_input_of_any_block(x):
    seen = []

    class Watched(layers.Dense):
        def call(self, x):
            y = super().call(x)
            seen.extend([weakref.ref(x), weakref.ref(y)])
            return y

    stack = ll.ReversibleStack([(Watched(3, "tanh"), Watched(3, "tanh")) for _ in range(3)])
    with tf.GradientTape() as tape:
        y = stack(x)
    assert len(seen) == 12
    assert not any(reference() is not None for reference in seen)
    assert all(np.any(g) for g in tape.gradient(y, stack.trainable_weights))


def test_reversible_in_bfloat16_errs_no_more_than_the_policy_does():
    x = np.random.default_rng(0).normal(size=(32, 32)).astype("float32")

    def gradient(policy, reversible):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        pairs = [(layers.Dense(16, "tanh"), layers.Dense(16, "tanh")) for _ in range(8)]
        with tf.GradientTape() as tape:
            if reversible:
                y = ll.ReversibleStack(pairs)(x)
            else:
                y = reversible_formula(pairs, tf.cast(x, pairs[0][0].compute_dtype))
            loss = tf.reduce_sum(tf.cast(y, tf.float32) ** 2)
        return tape.gradient(loss, pairs[0][0].kernel).numpy()

    exact = gradient("float32", False)
    ours, plain = (np.linalg.norm(gradient("mixed_bfloat16", r) - exact) for r in (True, False))
    assert ours < plain < 0.1 * np.linalg.norm(exact)


def test_reversible_leaves_an_overflow_in_a_graph_to_loss_scaling(x):
    keras.config.set_dtype_policy("mixed_float16")
    stack = ll.ReversibleStack([[layers.Dense(3, "tanh") for _ in "fg"] for _ in range(2)])
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.Dense(6), stack])
    model.compile("sgd", "mse", jit_compile=False)
    before = model.get_weights()
    model.train_on_batch(1e6 * x, x)
    np.testing.assert_equal(model.get_weights(), before)


def test_second_order_with_a_mask_from_tapes_outside_a_trace():
    blocks = [ll.LayerNorm(axis=(1, 2), center=False, scale=False) for _ in range(4)]
    stack, mask = ll.RecomputeStack(blocks), tf.constant([[True, True, False]])
    x, found = tf.random.stateless_normal((1, 3, 2), [0, 0]), []

    def plain(x, mask):
        for block in blocks:
            x = block(x, mask=mask)
        return x

    for forward in (plain, tf.function(lambda x, mask: stack(x, mask=mask))):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.sin(forward(x, mask)))
            penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        found.append(outer.gradient(penalty, x))
    np.testing.assert_allclose(found[1], found[0], rtol=1e-3, atol=1e-4)
