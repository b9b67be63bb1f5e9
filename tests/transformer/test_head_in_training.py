"""The head finds its mean's gradient in the forward pass. Any other must be right as well."""

import keras
import numpy as np
import pytest
from hand_loop import BACKEND, assert_same, gradients, normal
from keras import ops

import layers_lib as ll
from layers_lib.losses import _foresight, _vocabulary_chunks

pytestmark = pytest.mark.skipif(BACKEND == "jax", reason="JAX's forward pass finds no gradient")
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="is about TensorFlow")

WORDS, SHAPE = 23, (3, 50)  # Three slabs of words and three chunks of positions, the last short.
HIDDEN, WEIGHTS = normal(*SHAPE, 4), np.maximum(normal(*SHAPE, seed=1) + 1, 0)
LABELS = np.random.default_rng(0).integers(-1, WORDS, SHAPE, dtype="int32")
NEARLY_ONE = 1 + 1e-3 * (np.arange(150) == 70).astype("float32").reshape(SHAPE)
# From each position's loss and their mean, and whether the forward pass foresees it.
USES = {
    "mean": (lambda losses, mean: mean, True),
    "scaled": (lambda losses, mean: -300 * mean**2, True),
    "own sum": (lambda losses, mean: ops.sum(losses) / 7 + mean, True),
    "squares": (lambda losses, mean: ops.mean(losses**2), False),
    "one apart": (lambda losses, mean: ops.sum(losses * ops.convert_to_tensor(NEARLY_ONE)), False),
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(_foresight, "FEWEST_LOGITS", 64 * WORDS)
    monkeypatch.setattr(_foresight, "SMALLEST_SLAB", 10 * 4)


def made(smoothing=0.1):
    head = ll.CrossEntropyHead(
        WORDS, use_bias=True, ignore_class=-1, label_smoothing=smoothing, chunk_size=10
    )
    head.build((None, 4))
    head.set_weights([normal(WORDS, 4, seed=2), normal(WORDS, seed=3)])
    return head


def by_the_head(head, use, weights=WEIGHTS):
    def loss(x):
        losses = head(x, labels=LABELS, sample_weight=weights, training=True)
        return use(losses, head.losses[0])

    return loss


def by_the_formula(head, use, smoothing=0.1):
    target = ops.convert_to_tensor(np.eye(WORDS, dtype="float32")[LABELS])
    weights = ops.convert_to_tensor(WEIGHTS * (LABELS >= 0))

    def loss(x):
        logits = ops.matmul(x, ops.transpose(head.own_table)) + head.bias
        shares = target * (1 - smoothing) + smoothing / WORDS
        losses = -ops.sum(shares * ops.log_softmax(logits), -1) * weights
        return use(losses, ops.sum(losses) / ops.sum(weights))

    return loss


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_logits_are_computed_again_only_for_an_unforeseen_gradient(monkeypatch, use, smoothing):
    calls, backward = [], _vocabulary_chunks._Passes.backward
    counting = lambda *given: calls.append(1) or backward(*given)  # noqa: E731
    monkeypatch.setattr(_vocabulary_chunks._Passes, "backward", counting)
    head, (function, is_foreseen) = made(smoothing), USES[use]
    found = gradients(by_the_head(head, function), HIDDEN, head.weights, compiled=False)
    plain = by_the_formula(head, function, smoothing)
    assert_same(found, gradients(plain, HIDDEN, head.weights, compiled=False))
    assert len(calls) == (0 if is_foreseen else 1)


@only_tensorflow
@pytest.mark.parametrize("use", ["mean", "squares"])
def test_in_a_graph(use):
    import tensorflow as tf

    head, x, function = made(), tf.constant(HIDDEN), USES[use][0]
    step = tf.function(lambda x: slope(by_the_head(head, function), x), autograph=False)
    assert_same([step(x)], [slope(by_the_formula(head, function), x)])


def test_no_weight_gives_no_gradient():
    head = made()
    loss = by_the_head(head, USES["mean"][0], 0 * WEIGHTS)
    assert not any(map(np.any, gradients(loss, HIDDEN, head.weights, compiled=False)))


def test_a_slab_of_banned_words():
    head = made(0)
    head.bias.assign(np.where(np.arange(WORDS) < 10, -np.inf, 0))

    def loss(training):
        return lambda x: ops.mean(head(x, labels=np.maximum(LABELS, 10), training=training))

    assert_same(*(gradients(loss(t), HIDDEN, head.weights, compiled=False) for t in (True, False)))


def slope(loss, x):
    if BACKEND == "torch":
        import torch

        return torch.autograd.grad(loss(x), x, create_graph=True)[0]
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loss(x)
    return tape.gradient(y, x)


@pytest.mark.parametrize("use", ["mean", "scaled"])
def test_a_gradient_penalty(use):
    head = made()

    def penalized(way):
        penalty = lambda x: ops.sum(slope(way(head, USES[use][0]), x) ** 2)  # noqa: E731
        return gradients(penalty, HIDDEN, head.weights, compiled=False)

    assert_same(penalized(by_the_head), penalized(by_the_formula))


def test_the_slope_of_a_gradient_in_the_weights_of_the_examples():
    """Learning to reweight examples needs it, and the foreseen gradient holds those constant."""
    head, x = made(), keras.Variable(HIDDEN).value

    def found(training):
        def penalty(weights):
            loss = lambda x: ops.sum(head(x, LABELS, sample_weight=weights, training=training))  # noqa: E731
            return ops.sum(slope(loss, x) ** 2)

        return gradients(penalty, WEIGHTS, compiled=False)

    assert_same(found(True), found(False))


def test_nothing_is_foreseen_where_no_gradient_is_recorded(monkeypatch):
    monkeypatch.setattr(_foresight, "_forward", None)
    head = made()
    head.trainable, x = False, ops.convert_to_tensor(HIDDEN)
    assert_same(*([way(head, USES["mean"][0])(x)] for way in (by_the_head, by_the_formula)))


@pytest.mark.parametrize("trainable", [True, False])
def test_recomputed(trainable):
    head = made()
    head.trainable = trainable
    ways = by_the_head(head, USES["own sum"][0]), by_the_formula(head, USES["own sum"][0])
    steps = ll.recompute_grad(ways[0]), ways[1]
    assert_same(*(gradients(step, HIDDEN, head.weights, compiled=False) for step in steps))


@only_tensorflow
@pytest.mark.parametrize(
    "derivative", ["tangent", "curvature", pytest.param("penalty", marks=pytest.mark.slow)]
)
def test_a_traced_function_is_differentiated_from_outside(derivative):
    import tensorflow as tf

    head, x = made(), tf.constant(HIDDEN)

    def found(way):
        loss = way(head, USES["scaled"][0])
        if derivative == "penalty":
            traced = tf.function(loss, autograph=False)
            return [slope(lambda x: ops.sum(slope(traced, x) ** 2), x)]
        function = loss if derivative == "tangent" else lambda x: slope(loss, x)
        with tf.autodiff.ForwardAccumulator(x, tf.constant(normal(*x.shape, seed=5))) as forward:
            y = tf.function(function, autograph=False)(x)
        return [forward.jvp(y)]

    assert_same(found(by_the_head), found(by_the_formula))


@only_tensorflow
def test_an_empty_batch_of_unknown_size_under_xla():
    import tensorflow as tf

    class OwnCall(keras.layers.ReversibleEmbedding):  # It runs on chunks of the positions.
        def call(self, inputs, reverse=False):
            return super().call(inputs, reverse)

    head = ll.CrossEntropyHead(WORDS, embedding=OwnCall(WORDS, 4))
    head.build((None, 4))
    signature = [tf.TensorSpec([None, 4]), tf.TensorSpec([None], "int32")]

    @tf.function(jit_compile=True, input_signature=signature, autograph=False)
    def step(x, labels):
        return slope(lambda x: ops.sum(head(x, labels, training=True)), x)

    assert step(HIDDEN[0, :0], LABELS[0, :0]).shape == (0, 4)


def test_a_vectorized_jacobian():
    head = made()
    pair = lambda losses, mean: ops.stack([mean, losses[0, 0]])  # noqa: E731

    def jacobian(way):
        x, function = ops.convert_to_tensor(HIDDEN), way(head, pair)
        if BACKEND == "torch":
            import torch

            return [torch.autograd.functional.jacobian(function, x, vectorize=True)]
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return [tape.jacobian(y, x)]

    assert_same(jacobian(by_the_head), jacobian(by_the_formula))
