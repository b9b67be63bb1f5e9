import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_lib._backends.private_keras.attachments import get_mask
from layers_lib._backends.tensorflow.private import determinism


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def support(*batch, seed=1):
    return np.maximum(normal(*batch, 5, 5, seed=seed), 0)


@pytest.mark.parametrize("batch", [(), (3,)], ids=["one graph", "a graph for each example"])
@pytest.mark.parametrize("jit_compile", [None, False, True], ids=["eager", "graph", "xla"])
def test_sparse_supports_give_the_dense_values_and_gradients(batch, jit_compile):
    layer, x, dense = ll.DiffusionConv(2), tf.constant(normal(3, 5, 4)), support(*batch)
    sparse, mask = tf.sparse.from_dense(dense), np.arange(5) < np.array([[5], [3], [4]])

    def run(x, values, is_sparse):
        with tf.GradientTape() as tape:
            tape.watch([x, values])
            first = sparse.with_values(values)
            first = first if is_sparse else tf.scatter_nd(sparse.indices, values, dense.shape)
            y = tf.sin(layer([x, first, tf.constant(support(seed=2))], mask=mask))
        return y, *tape.gradient(y, [x, values, *layer.weights])

    expected = run(x, sparse.values, False)
    traced = run if jit_compile is None else tf.function(run, jit_compile=jit_compile)
    for found, due in zip(traced(x, sparse.values, True), expected, strict=True):
        np.testing.assert_allclose(tf.convert_to_tensor(found), due, rtol=1e-4, atol=1e-4)


def test_op_determinism_gets_no_op_whose_gpu_kernel_refuses_it(request):
    layer, x, dense = ll.DiffusionConv(2), tf.constant(normal(3, 5, 4)), support()

    def run(x, support):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(layer([x, support]))
        return y, *tape.gradient(y, [x, *layer.weights])

    def traced():
        concrete = tf.function(run, autograph=False).get_concrete_function(x, sparse)
        return concrete, {op.type for op in concrete.graph.get_operations()}

    expected, sparse = run(x, tf.constant(dense)), tf.sparse.from_dense(dense)
    assert "SparseTensorDenseMatMul" in traced()[1]
    request.addfinalizer(determinism.config.disable_op_determinism)
    tf.config.experimental.enable_op_determinism()
    concrete, ops = traced()
    assert not any("Sparse" in op for op in ops)
    for found, due in zip(concrete(x, sparse), expected, strict=True):
        np.testing.assert_allclose(found, due, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_model_with_sparse_inputs_trains_and_loads(policy, tmp_path):
    inputs = [keras.Input((None, 4)), keras.Input((None, None), sparse=True)]
    model = keras.Model(inputs, ll.DiffusionConv(2, 1, dtype=policy)(inputs))
    x, dense = tf.constant(normal(3, 5, 4)), tf.constant(support(3))
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors(((x, tf.sparse.from_dense(dense)), normal(3, 5, 2)))
    losses = model.fit(data, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    y = keras.saving.load_model(tmp_path / "model.keras")([x, tf.sparse.from_dense(dense)])
    expected = model.layers[-1]([x, dense])
    np.testing.assert_allclose(tf.cast(y, tf.float32), tf.cast(expected, tf.float32), atol=0.05)


def test_attention_scores_sum_to_one_over_what_both_masks_allow():
    ids, allowed = keras.Input((None,), dtype="int32"), keras.Input((None, None), dtype="bool")
    words = layers.Embedding(4, 3, mask_zero=True)(ids)
    outputs = ll.AdditiveAttention(4)(
        [words, words], attention_mask=allowed, return_attention_scores=True
    )
    model = keras.Model([ids, allowed], outputs)
    y, scores = model([np.array([[1, 0, 2]]), np.tri(3, k=-1, dtype=bool)[None]])
    np.testing.assert_allclose(scores[0], [[0, 0, 0], [1, 0, 0], [1, 0, 0]])
    np.testing.assert_array_equal(y[0, 0], 0)
    np.testing.assert_array_equal(get_mask(y), [[True, False, True]])
