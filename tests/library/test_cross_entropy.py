"""`chunked_cross_entropy` and its head, beyond what conformance covers."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll

TOKENS = np.array([[1, 2, 3, 0], [4, 5, 0, 0]], "int32")
LABELS = np.array([[2, 3, -1, 6], [5, 6, 6, 6]], "int32")


def normal(*shape):
    return tf.constant(np.random.normal(size=shape), tf.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.37288),
        ({"convention": "T2T"}, 0.43954),
        ({"convention": "t2t", "subtract_entropy": True}, 0.04515),
    ],
)
def test_label_smoothing(options, expected):
    loss = ll.chunked_cross_entropy(0, [1.0], [[2.0], [0.0], [0.0]], label_smoothing=0.1, **options)
    np.testing.assert_allclose(loss, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "uint16", "float32"])
def test_label_257_under_bfloat16(dtype):
    keras.config.set_dtype_policy("mixed_bfloat16")
    head = ll.CrossEntropyHead(300)
    head.build((1, 1))
    head.set_weights([5.0 * (np.arange(300) == 257)[:, None]])
    losses = head(tf.ones((2, 1), "bfloat16"), np.array([257, 256], dtype))
    np.testing.assert_allclose(losses, np.log(299 + np.exp(5)) - [5, 0], rtol=1e-6)


def test_against_keras_over_several_chunks():
    labels = np.random.randint(1300, size=(3, 5))
    hidden, table, bias = tensors = [normal(3, 5, 8), normal(1300, 8), normal(1300)]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(tensors)
        ours = ll.chunked_cross_entropy(labels, hidden, table, bias=bias, label_smoothing=0.2)
        logits = hidden @ tf.transpose(table) + bias
        theirs = keras.losses.categorical_crossentropy(tf.one_hot(labels, 1300), logits, True, 0.2)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    for found, expected in zip(*(tape.gradient(y, tensors) for y in (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_compiled_step_has_no_tensor_as_large_as_the_logits():
    @tf.function(jit_compile=True)
    def step(hidden, table):
        with tf.GradientTape() as tape:
            tape.watch([hidden, table])
            loss = ll.chunked_cross_entropy(tf.range(77), hidden, table, chunk_size=100)
        return tape.gradient(loss, [hidden, table])

    program = step.experimental_get_compiler_ir(normal(77, 4), normal(1000, 4))("hlo")
    assert "f32[77,100]" in program
    assert not any(shape in program for shape in ("[77,1000]", "[1000,77]", "[10,77,100]"))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_vocabulary_known_only_at_run_time(jit_compile):
    def step(table):
        with tf.GradientTape() as tape:
            tape.watch(table)
            loss = ll.chunked_cross_entropy([1], [[1.0]], table, label_smoothing=0.1, chunk_size=3)
        return loss, tape.gradient(loss, table)

    traced = tf.function(step, [tf.TensorSpec([None, 1])], jit_compile=jit_compile)
    for table in (normal(2, 1), normal(9, 1)):
        for found, expected in zip(traced(table), step(table), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)


def test_banned_words_and_rubbish_at_ignored_positions_stay_out():
    hidden, table = tf.constant([[1.0], [np.nan]]), tf.constant([[3.0], [3.0], [0.0], [0.0]])
    with tf.GradientTape() as tape:
        tape.watch([hidden, table])
        losses = ll.chunked_cross_entropy(
            [2, -1], hidden, table, bias=[-np.inf, -np.inf, 0, 0], ignore_class=-1, chunk_size=2
        )
    np.testing.assert_allclose(losses, [np.log(2), 0], rtol=1e-6)
    d_hidden, d_table = tape.gradient(losses, [hidden, table])
    np.testing.assert_array_equal(d_hidden, [[0], [0]])
    np.testing.assert_array_equal(d_table, [[0], [0], [-0.5], [0.5]])


def test_label_that_wraps_round_in_int32_is_an_error():
    with pytest.raises(tf.errors.InvalidArgumentError, match="y_true"):
        ll.chunked_cross_entropy(np.array([2**32]), [[1.0]], [[1.0], [2.0]])


def test_shapes_that_differ_only_at_run_time_are_an_error():
    specs = [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None, 2])]
    loss = tf.function(lambda y, h: ll.chunked_cross_entropy(y, h, tf.ones((3, 2))), specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="one label for each"):
        loss(tf.zeros((2, 3), tf.int32), tf.zeros((3, 2, 2)))


def language_model(tied):
    tokens, labels = keras.Input((4,), dtype="int32"), keras.Input((4,), dtype="int32")
    embedding = layers.Embedding(7, 8, mask_zero=True, name="embedding")
    head = ll.CrossEntropyHead(
        7, embedding=embedding if tied else None, ignore_class=-1, chunk_size=3, name="head"
    )
    hidden = layers.Dense(8)(embedding(tokens))
    return keras.Model([tokens, labels], head(hidden, labels)), keras.Model(tokens, head(hidden))


@pytest.mark.parametrize(("tied", "jit_compile"), [(True, False), (False, True)])
def test_fit_learns_the_mean_over_counted_positions(tied, jit_compile):
    model, generator = language_model(tied)
    counted = (TOKENS > 0) & (LABELS >= 0)
    logits = generator(TOKENS).numpy()[counted]
    expected = np.mean(keras.losses.sparse_categorical_crossentropy(LABELS[counted], logits, True))
    model.compile(keras.optimizers.Adam(0.1), jit_compile=jit_compile)
    history = model.fit([TOKENS, LABELS], epochs=12, verbose=0).history
    np.testing.assert_allclose(history["loss"][0], expected, rtol=1e-5)
    np.testing.assert_array_equal(np.argmax(generator(TOKENS), -1)[counted], LABELS[counted])


def test_batch_with_nothing_to_count_has_a_loss_of_zero():
    head = ll.CrossEntropyHead(7, ignore_class=-1)
    head(normal(2, 3), np.array([-1, -1]))
    assert [float(loss) for loss in head.losses] == [0]


def test_still_tied_after_saving(tmp_path):
    model, _ = language_model(tied=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("head").embedding is loaded.get_layer("embedding")
    assert len(loaded.weights) == len(model.weights) == 3
    np.testing.assert_array_equal(loaded([TOKENS, LABELS]), model([TOKENS, LABELS]))


def test_a_mask_that_broadcasts_counts_every_position():
    head = ll.CrossEntropyHead(7)
    losses = head(np.random.normal(size=(2, 5, 4)), np.ones((2, 5)), np.array([[True], [False]]))
    np.testing.assert_allclose(head.losses[0], np.mean(losses[0]), rtol=1e-6)


def test_weights_and_a_mask_make_a_weighted_mean_in_fit():
    inputs = [keras.Input((4,), dtype=dtype) for dtype in ("int32", "int32", "float32")]
    head = ll.CrossEntropyHead(7, ignore_class=-1)
    hidden = layers.Embedding(7, 8, "he_normal", mask_zero=True)(inputs[0])
    model = keras.Model(inputs, head(hidden, inputs[1], sample_weight=inputs[2]))
    model = copy.deepcopy(model)
    weights, counted = np.random.uniform(0, 2, (2, 4)), (TOKENS > 0) & (LABELS >= 0)
    nats = model([TOKENS, LABELS, np.ones((2, 4))]).numpy()
    model.compile("sgd")
    loss = model.fit([TOKENS, LABELS, weights], verbose=0).history["loss"]
    np.testing.assert_allclose(loss, np.average(nats[counted], weights=weights[counted]), 1e-5)


def test_all_weights_zero_give_no_loss_and_no_gradient():
    head, hidden = ll.CrossEntropyHead(3, use_bias=True), normal(2, 4)
    head.build(hidden.shape)
    head.bias.assign([0, 0, -np.inf])
    with tf.GradientTape() as tape:
        tape.watch(hidden)
        head(hidden, np.array([0, 2]), sample_weight=np.zeros(2))
    assert head.losses == [0]
    assert not any(np.any(x) for x in tape.gradient(head.losses, [hidden, *head.weights]))
