import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll


def test_shake_drop_gives_the_sum_when_the_branch_survives_and_the_mean_at_inference():
    layer, inputs = ll.ShakeDrop(0.25, seed=0), [np.ones((4000, 1)), np.full((4000, 1), 2.0)]
    y = layer(inputs, training=True).numpy()
    assert np.mean(y == 3) == pytest.approx(0.75, abs=0.03)
    assert (y.min(), y[y < 3].mean()) == pytest.approx((-1, 1), abs=0.1)
    np.testing.assert_array_equal(layer(inputs), np.full((4000, 1), 2.5))


def test_word_dropout_drops_whole_embeddings_and_keeps_their_mask():
    words = layers.Embedding(3, 8, "ones", mask_zero=True)
    model = keras.Sequential([words, ll.Dropout(0.5, shared_axes=-1), ll.GlobalPool("average")])
    y = model(np.tile([[1, 0]], (200, 1)), training=True)
    np.testing.assert_array_equal(np.unique(y, axis=0), [[0] * 8, [2] * 8])


def test_drop_connect_draws_once_for_all_steps_and_only_in_the_named_kernels():
    rnn = layers.SimpleRNN(
        40, None, kernel_initializer="ones", recurrent_initializer="identity", return_sequences=True
    )
    layer = ll.DropConnect(rnn, 0.5, kernels=["recurrent_kernel"], seed=0)
    y = layer(np.array([[[1.0], [0.0], [0.0]]]), training=True)
    np.testing.assert_array_equal(np.unique(y[0], axis=1).T, [[1, 0, 0], [1, 2, 4]])


@pytest.mark.parametrize("wrapper", [ll.DropConnect, ll.research.TargetedDropout])
def test_recomputation_replays_dropped_weights(wrapper):
    def gradients(wrap):
        keras.utils.set_random_seed(0)
        layer, x = wrap(wrapper(layers.GRU(4), 0.5, seed=1)), keras.random.normal((2, 3, 4), seed=2)
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, layer.trainable_weights)

    for found, expected in zip(gradients(ll.Recompute), gradients(lambda x: x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (lambda: layers.Dense(4), (0,)),
        (lambda: layers.Conv1DTranspose(4, 2), (0, 2)),
        (lambda: layers.DepthwiseConv1D(8, depth_multiplier=2), (0,)),
    ],
)
@pytest.mark.parametrize("target", ["weights", "units"])
def test_targeted_dropout_folds_into_a_pruned_layer_in_any_layout(make, axes, target):
    layer = ll.research.TargetedDropout(make(), 0.5, share=1, target=target)
    x = keras.random.normal((2, 9, 4))
    expected, pruned = layer(x), layer.fold()
    np.testing.assert_allclose(pruned(x), expected, atol=1e-6)
    shares = np.mean(pruned.kernel.numpy() == 0, axes)
    assert (shares.mean(), set(shares.flat)) == (0.5, {0.5} if target == "weights" else {0, 1})


def test_a_scheduled_mix_counts_its_steps_in_fit_and_resumes_from_a_file(tmp_path):
    inputs = [keras.Input((1,)), keras.Input((1,))]
    mixed = ll.research.ScheduledMix(10, blend=True)(inputs)
    model, x = keras.Model(inputs, ones_dense()(mixed)), [np.zeros((6, 1)), np.ones((6, 1))]
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=True)
    model.fit(x, x[0], batch_size=2, validation_data=(x, x[0]), verbose=0)
    model.save(tmp_path / "model.keras")
    y = keras.saving.load_model(tmp_path / "model.keras")(x, training=True)
    np.testing.assert_allclose(y, 0.3, rtol=1e-6)


def ones_dense():
    return layers.Dense(1, kernel_initializer="ones")


def test_targeted_dropout_counts_only_the_taps_that_a_masked_convolution_sees():
    layer = ll.research.TargetedDropout(ll.MaskedConv(3, 3, mask_type="A"), 0.5)
    layer.build((None, 4, 4, 2))
    visible = layer.fold().kernel.numpy().reshape(9, 2, 3)[:4]
    np.testing.assert_array_equal((visible == 0).sum((0, 1)), [2, 2, 2])
