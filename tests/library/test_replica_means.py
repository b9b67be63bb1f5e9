"""Replicas give one device's loss and gradient, however they share the batch."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

# In batches of 4, 4 and 1: unequal padding, a share that is all padding, and an empty share.
LENGTHS = np.array([4, 3, 1, 1, 2, 4, 0, 0, 3])
RNG = np.random.default_rng(0)
TOKENS = RNG.integers(1, 6, (9, 4)) * (np.arange(4) < LENGTHS[:, None])
LABELS = RNG.integers(0, 6, (9, 4))
WEIGHTS = RNG.uniform(0, 2, (9, 4)).astype("float32")


def embedding(kind=layers.Embedding):
    return kind(6, 6, mask_zero=True, embeddings_initializer=keras.initializers.HeNormal(0))


def scored(loss, **options):
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding()])
    model.compile(keras.optimizers.SGD(0.5), loss, **options)
    return model


class Doubled(layers.ReversibleEmbedding):
    def call(self, inputs, reverse=False):
        return 2 * super().call(inputs, True) if reverse else super().call(inputs)


def with_head(kind=layers.Embedding, wrap=lambda head: head):
    inputs = [keras.Input((4,), dtype=dtype) for dtype in ("int32", "int32", "float32")]
    table = embedding(kind)
    head = wrap(ll.CrossEntropyHead(6, embedding=table, ignore_class=0, chunk_size=4))
    model = keras.Model(inputs, head(table(inputs[0]), inputs[1], sample_weight=inputs[2]))
    model.compile(keras.optimizers.SGD(0.5))
    return model


def assert_as_on_one_device(strategy, make, *data, method="fit"):
    """Returns what `fit` or `evaluate` reported."""
    results = []
    for scope in (strategy.scope(), contextlib.nullcontext()):
        with scope:
            model = make()
        model.run_eagerly = results != []
        dataset = tf.data.Dataset.from_tensor_slices(data).batch(4)
        if method == "fit":
            logs = model.fit(dataset, shuffle=False, verbose=0).history
        else:
            logs = model.evaluate(dataset, verbose=0, return_dict=True)
        results.append([logs, model.get_weights()])
    for found, due in zip(*map(keras.tree.flatten, results), strict=True):
        np.testing.assert_allclose(found, due, rtol=2e-5, atol=2e-6)
    return results[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
def test_cross_entropy_in_fit(reduction, mirrored):
    loss = ll.CrossEntropyLoss(ignore_class=0, reduction=reduction)
    assert_as_on_one_device(mirrored, lambda: scored(loss), TOKENS, LABELS, WEIGHTS)


def test_logistic_loss_and_bits_in_evaluate(mirrored):
    def make():
        return scored(ll.DiscretizedMixLogisticLoss(levels=6), metrics=[ll.BitsPerDim(levels=6)])

    logs = assert_as_on_one_device(mirrored, make, TOKENS, LABELS[..., None], method="evaluate")
    assert "bits_per_dim" in logs


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"kind": Doubled}, {"wrap": ll.Recompute}], ids=["reverse call", "recomputed"]
)
def test_head_in_fit(options, mirrored):
    assert_as_on_one_device(mirrored, lambda: with_head(**options), (TOKENS, LABELS, WEIGHTS))


def batch_normalized():
    return ll.Residual(ll.ConvBlock(6, kernel_sizes=[2], norm="batch"), norm="batch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "masked"),
    [
        (batch_normalized, False),
        (lambda: ll.RecomputeStack([batch_normalized(), batch_normalized()]), True),
        (
            lambda: ll.ReversibleStack(
                [[ll.Residual(ll.FeedForward(2), norm="batch") for _ in "fg"]]
            ),
            True,
        ),
    ],
    ids=["plain", "recomputed", "reversible"],
)
def test_batch_norm_in_fit(block, masked, mirrored):
    keras.config.set_dtype_policy("float64")  # Norms of three positions magnify rounding.

    def make():
        keras.utils.set_random_seed(0)
        table = layers.Embedding(6, 6, "he_normal", mask_zero=masked)
        model = keras.Sequential([keras.Input((4,), dtype="int32"), table, block()])
        model.compile(keras.optimizers.SGD(0.1), ll.CrossEntropyLoss())
        return model

    assert_as_on_one_device(mirrored, make, TOKENS, LABELS)


@pytest.mark.slow
def test_shares_that_a_budget_would_plan_differently(mirrored):
    with mirrored.scope():
        blocks = [ll.Residual(layers.Dense(8, "tanh"), norm="batch") for _ in range(3)]
        budget = ll.RecomputeStack(blocks).plan((64, 8)).peak_bytes
        stack = ll.RecomputeStack(blocks, memory_budget=budget)
    assert stack.plan((2, 8)).reruns == 0 < stack.plan((64, 8)).reruns
    x = np.random.default_rng(0).normal(size=(66, 8)).astype("float32")

    def slope(share, call=stack):
        with tf.GradientTape() as tape:
            tape.watch(share)
            total = tf.reduce_sum(tf.sin(call(*share, training=True)))
        return tape.gradient(total, share[0])

    found = mirrored.run(slope, (shared_out(mirrored, [x[:2]], [x[2:]]),))
    due = slope([tf.constant(x)], keras.Sequential(blocks))
    np.testing.assert_allclose(np.concatenate(found.values), due, atol=1e-5)


def test_batch_norm_has_the_variance_of_a_batch_far_from_zero(mirrored):
    with mirrored.scope():
        block = ll.ConvBlock(1, kernel_sizes=[1], norm="batch", kernel_initializer="ones")
        block.build((None, 1, 1))
    shares = shared_out(mirrored, [[[[9_999.0]]]], [[[[10_001.0]]]])
    found = mirrored.run(lambda share: block(*share, training=True), (shares,))
    np.testing.assert_allclose(np.ravel(found.values), [-(1.001**-0.5), 1.001**-0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (batch_normalized, "norm=keras.layers.BatchNormalization"),
        (lambda: ll.MixtureOfExperts(2, 2), "balance=0"),
        (lambda: ll.WeightNorm(layers.Dense(2)), "data_init=False"),
    ],
)
def test_inside_a_nested_function_statistics_are_refused_with_a_fix(make, fix, mirrored):
    with mirrored.scope():
        layer = make()
        layer.build((None, 2, 6))
    nested = tf.function(lambda training: layer(tf.ones((1, 2, 6)), training=training))
    assert mirrored.run(lambda: nested(False)).values[0].shape[:2] == (1, 2)
    with pytest.raises(ValueError, match=fix):
        mirrored.run(lambda: nested(True))


class Penalized(keras.Layer):
    """Adds a loss, and keeps a tensor for later, as a VAE's encoder might."""

    def call(self, x):
        self.add_loss(tf.reduce_sum(x))
        self.kept = tf.reduce_sum(x**2)
        return x


def shared_out(strategy, *shares):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tuple(map(tf.constant, shares[context.replica_id_in_sync_group]))
    )


@pytest.mark.parametrize(
    "wrap",
    [lambda step: step, lambda step: tf.function(step, autograph=False)],
    ids=["eager", "graph"],
)
@pytest.mark.parametrize("split", [0, 1])
def test_own_loop_keeps_what_each_replica_left_on_its_layers(wrap, split, mirrored):
    layer, loss = Penalized(), ll.CrossEntropyLoss(reduction="mean_with_sample_weight")

    def step(share):
        labels, logits, weights = share
        with tf.GradientTape() as tape:
            tape.watch([logits, weights])
            total = loss(labels, layer(logits), weights) + 0.1 * (sum(layer.losses) + layer.kept)
        return total, *tape.gradient(total, [logits, weights])

    whole = LABELS[:3], np.random.normal(size=(3, 4, 6)).astype("float32"), WEIGHTS[:3]
    due = step(tuple(map(tf.constant, whole)))
    shares = shared_out(mirrored, [x[:split] for x in whole], [x[split:] for x in whole])
    first, second = mirrored.experimental_local_results(
        wrap(lambda: mirrored.run(step, (shares,)))()
    )
    np.testing.assert_allclose(first[0] + second[0], due[0], rtol=1e-5)
    for index in (1, 2):
        np.testing.assert_allclose(
            np.concatenate([first[index], second[index]]), due[index], atol=1e-6
        )


@pytest.mark.parametrize(
    "then", [layers.Identity, lambda: ll.WeightNorm(layers.Dense(2), data_init=True)]
)
def test_saturation_penalty_is_the_whole_batchs(then, mirrored):
    with mirrored.scope():
        gru = ll.research.ConvGRU(3, diagonal=True, saturation_penalty=1.0)
        model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding(), gru, then()])
    model.layers[0].set_weights([9 * model.layers[0].get_weights()[0]])

    def step(share):
        with tf.GradientTape() as tape:
            model(share[0], training=True)
        return model.losses[0], tape.gradient(model.losses[0], gru.trainable_weights[0])

    found = mirrored.run(step, (shared_out(mirrored, [TOKENS[:2]], [TOKENS[2:3]]),))
    model = keras.Sequential(model.layers[:2])
    for ours, due in zip(found, step([TOKENS[:3]]), strict=True):
        np.testing.assert_allclose(mirrored.reduce("mean", ours, None), due, atol=1e-6)


def test_inside_a_nested_function_a_mean_is_refused_and_a_sum_works(mirrored):
    shares = shared_out(mirrored, ([0], [[0.0, 0.0]]), ([0, 1], [[0.0, 0.0]] * 2))

    def run(reduction):
        nested = tf.function(ll.CrossEntropyLoss(reduction=reduction), autograph=False)
        return mirrored.run(lambda share: nested(*share), (shares,))

    sums = mirrored.experimental_local_results(run("sum"))
    np.testing.assert_allclose(sums, np.log([2, 4]), rtol=1e-6)
    with pytest.raises(ValueError, match="reduction='sum'"):
        run("mean")


def test_outside_strategy_run_the_batch_is_the_whole_one(mirrored):
    with mirrored.scope():
        np.testing.assert_allclose(ll.CrossEntropyLoss()([0], [[0.0, 0.0]]), np.log(2), rtol=1e-6)
