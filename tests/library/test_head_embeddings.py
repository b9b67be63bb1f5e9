"""A tied head gives the logits, loss and gradients that its embedding would."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

WORDS, DEPTH = 21, 9
LABELS = np.array([[2, 20, -1, 6, 0], [5, 11, 6, -1, -1]], "int32")
INT4 = keras.quantizers.Int4QuantizationConfig
QUANTIZATIONS = {
    "int8": {"mode": "int8"},
    "int4": {"mode": "int4", "config": INT4(block_size=None)},
    "int4 in blocks": {"mode": "int4", "config": INT4(block_size=4)},
}


def built(kind=layers.ReversibleEmbedding, **options):
    embedding = kind(WORDS, DEPTH, embeddings_initializer="he_normal", **options)
    embedding.build(None)
    return embedding


def head_of(embedding, **options):
    head = ll.CrossEntropyHead(
        WORDS, embedding=embedding, ignore_class=-1, label_smoothing=0.1, chunk_size=8, **options
    )
    head.build((None, None, DEPTH))
    if head.use_bias:
        head.bias.assign(np.random.normal(size=WORDS))
    return head


def with_lora(embedding):
    embedding.enable_lora(2, lora_alpha=3, b_initializer="he_normal")


def assert_follows(head, project=None, *, run=lambda step: step, hidden=None, atol=1e-5):
    """Compares with `project`, which is by default the embedding's own reverse call."""
    if hidden is None:
        hidden = tf.cast(np.random.normal(size=(2, 5, DEPTH)), tf.float32)
    sources = [weight.value for weight in head.trainable_weights]

    def logits(hidden):
        own = head.embedding(hidden, reverse=True) if project is None else project(hidden)
        return tf.cast(own, tf.float32) + (head.bias if head.use_bias else 0)

    def plain(hidden):
        target = tf.one_hot(LABELS, WORDS) * 0.9 + 0.1 / WORDS
        nats = -tf.reduce_sum(target * tf.nn.log_softmax(logits(hidden)), -1)
        return tf.where(LABELS < 0, 0.0, nats)

    def step(losses_of, hidden):
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            losses = losses_of(hidden)
            total = tf.reduce_sum(losses * np.linspace(0.5, 1, 5, dtype="float32"))
        gradients = tape.gradient(total, [hidden, *sources], unconnected_gradients="zero")
        return [losses, *(tf.cast(tf.convert_to_tensor(x), tf.float32) for x in gradients)]

    np.testing.assert_allclose(head(hidden), logits(hidden), atol=1e-6, rtol=1e-6)
    found = run(lambda hidden: step(lambda x: head(x, LABELS), hidden))(hidden)
    due = step(plain, hidden)
    np.testing.assert_allclose(found[0], due[0], atol=1e-5, rtol=1e-5)
    for ours, theirs in zip(found[1:], due[1:], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol * max(1, np.abs(theirs).max()))


def traced(jit_compile):
    signature = [tf.TensorSpec([None, None, DEPTH])]
    return lambda step: tf.function(step, signature, jit_compile=jit_compile, autograph=False)


@pytest.mark.parametrize("tie_weights", [True, False])
@pytest.mark.parametrize("soft_cap", [None, 0.7])
@pytest.mark.parametrize("lora", [False, True])
def test_own_table_soft_cap_and_lora(tie_weights, soft_cap, lora):
    head = head_of(built(tie_weights=tie_weights, logit_soft_cap=soft_cap), use_bias=True)
    if lora:
        with_lora(head.embedding)
    assert_follows(head)


@pytest.mark.slow
@pytest.mark.parametrize("how", QUANTIZATIONS)
@pytest.mark.parametrize(("tie_weights", "before"), [(True, False), (False, True)])
def test_quantized_reversible_embedding(how, tie_weights, before):
    embedding = built(tie_weights=tie_weights, logit_soft_cap=2.0)
    head = None if before else head_of(embedding)
    embedding.quantize(**QUANTIZATIONS[how])
    with_lora(embedding)
    assert_follows(head or head_of(embedding))


@pytest.mark.parametrize("how", [None, *QUANTIZATIONS])
def test_plain_embedding_gives_the_rows_that_it_looks_up(how):
    head = head_of(embedding := built(layers.Embedding))
    if how:
        embedding.quantize(**QUANTIZATIONS[how])
    with_lora(embedding)
    assert_follows(head, lambda x: x @ tf.transpose(embedding(tf.range(WORDS))))


@pytest.mark.parametrize(
    ("policy", "options", "dtype"),
    [
        ("mixed_bfloat16", {}, "bfloat16"),
        ("mixed_float16", {"tie_weights": False}, "float16"),
        ("mixed_bfloat16", {"reverse_dtype": "float32"}, "bfloat16"),
        ("float32", {"reverse_dtype": "float16"}, "float32"),
        ("float32", {"dtype": "mixed_bfloat16"}, "float32"),
        ("mixed_bfloat16", {"dtype": "float32"}, "float32"),
    ],
)
def test_precision(policy, options, dtype):
    keras.config.set_dtype_policy(policy)
    embedding = built(logit_soft_cap=3.0, **options)
    # Some CPUs add 16-bit products up in 16 bits. Once these are rounded, their sums are exact.
    for table in embedding.weights:
        table.assign(np.random.randint(-8, 9, table.shape) / 8 * (1 + 2e-4))
    hidden = tf.cast(np.random.randint(-2, 3, (2, 5, DEPTH)) / 2 * (1 + 2e-4), dtype)
    assert_follows(head_of(embedding), hidden=hidden, atol=0.02)


def test_precision_inside_a_mixed_model():
    keras.config.set_dtype_policy("mixed_bfloat16")
    embedding, tokens = built(), keras.Input((5,), dtype="int32")
    hidden, head = embedding(tokens), head_of(embedding)
    model = keras.Model(
        tokens, [embedding(hidden, reverse=True), head(hidden), head(hidden, tokens)]
    )
    own, logits, losses = model(abs(LABELS))
    np.testing.assert_array_equal(logits, tf.cast(own, tf.float32))
    due = ll.cross_entropy(abs(LABELS), own, label_smoothing=0.1)
    np.testing.assert_allclose(losses, due, rtol=1e-5)


class Projected(layers.ReversibleEmbedding):
    """Its reverse call has weights of its own, and cannot take a row of zeros."""

    def build(self, input_shape=None):
        self.dense = layers.Dense(DEPTH, use_bias=False)
        self.dense.build((DEPTH,))
        super().build(input_shape)

    def call(self, inputs, reverse=False):
        if reverse:
            inputs = self.dense(inputs / tf.norm(inputs, axis=-1, keepdims=True))
        return super().call(inputs, reverse)


@pytest.mark.parametrize("run", [lambda step: step, traced(False), traced(True)])
def test_subclass_with_its_own_reverse_call(run):
    assert_follows(head_of(built(Projected), use_bias=True), run=run)


@pytest.mark.parametrize("quantized", [False, True])
def test_compiled_step_never_holds_all_the_logits(quantized):
    head = head_of(built(tie_weights=False, logit_soft_cap=2.0))
    if quantized:
        head.embedding.quantize("int8")

    @tf.function(jit_compile=True, autograph=False)
    def step(hidden):
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            losses = head(hidden, tf.range(39) % WORDS)
        return losses, tape.gradient(losses, hidden)

    program = step.experimental_get_compiler_ir(tf.ones((39, DEPTH)))("hlo")
    assert ("[13,21]" if quantized else "[39,8]") in program
    assert not any(shape in program for shape in ("[39,21]", "[21,39]", "[3,13,21]"))


def reversing(before):
    class Custom(layers.ReversibleEmbedding):
        def call(self, inputs, reverse=False):
            return super().call(before(self, inputs), reverse)

    return head_of(built(Custom))


@pytest.mark.parametrize(
    "before",
    [
        lambda _, x: x - tf.reduce_mean(x, 0),
        lambda _, x: x / tf.reduce_max(abs(x)),
        lambda _, x: x + tf.random.normal(tf.shape(x)),
    ],
    ids=["mixes examples", "scales by the whole tensor", "noise"],
)
def test_reverse_call_that_cannot_be_chunked_is_refused(before):
    with pytest.raises(tf.errors.InvalidArgumentError, match="CrossEntropyLoss"):
        reversing(before)(tf.ones((2, 5, DEPTH)), LABELS)


def test_under_xla_it_gives_nan():
    head = reversing(lambda _, x: tf.cumsum(x, 1))
    losses = traced(True)(lambda x: head(x, LABELS))(tf.ones((2, 5, DEPTH)))
    assert np.isnan(losses.numpy()[LABELS >= 0]).all()


def test_reverse_call_that_adds_a_loss_is_refused():
    head = reversing(lambda layer, x: layer.add_loss(tf.reduce_sum(x)) or x)
    with pytest.raises(ValueError, match="adds a loss"):
        head(tf.ones((2, 5, DEPTH)), LABELS)


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("kind", [None, layers.Embedding, layers.ReversibleEmbedding])
def test_a_whole_model_is_quantized_and_saved(kind, tmp_path):
    embedding, tokens = built(kind or layers.Embedding), keras.Input((5,), dtype="int32")
    head, hidden = head_of(kind and embedding), embedding(tokens)
    model = keras.Model(tokens, [head(hidden), head(hidden, tokens)])
    before = model(abs(LABELS))
    model.quantize("int8")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert embedding.quantization_mode == "int8"
    for found, again, due in zip(model(abs(LABELS)), loaded(abs(LABELS)), before, strict=True):
        np.testing.assert_allclose(found, due, atol=0.03)
        np.testing.assert_array_equal(again, found)
