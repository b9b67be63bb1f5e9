import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import layers_lib as ll
from layers_lib._backends.private_keras.attachments import get_mask


def test_a_shift_never_moves_padding_into_a_real_position():
    ids = keras.Input((None,), dtype="int32")
    words = layers.Embedding(4, 1, weights=[np.array([[9.0], [1], [2], [3]])], mask_zero=True)(ids)
    model = keras.Model(ids, [ll.shift(words, -1), ll.GlobalPool("sum")(ll.shift(words, fill=10))])
    advanced, total = model(np.array([[1, 2, 3, 0]]))
    np.testing.assert_array_equal(advanced[0, :3, 0], [2, 3, 0])
    np.testing.assert_array_equal(get_mask(advanced), [[True, True, True, False]])
    np.testing.assert_array_equal(total, [[13]])


def test_lists_of_whole_numbers_are_not_rounded_to_floats():
    np.testing.assert_array_equal(ll.shift([[2**24 + 1, 0]]), [[0, 2**24 + 1]])
    np.testing.assert_allclose(ll.timing_signal([10**9 + 1], 2), [[0.99998, -0.0066]], atol=1e-5)


def test_positions_pass_through_a_16_bit_residual_unrounded():
    layer = ll.Residual(
        ll.AddTimingSignal(dtype="mixed_bfloat16"), norm=None, dtype="mixed_bfloat16"
    )
    y = layer(np.zeros((1, 1, 2)), positions=np.array([257.0]))
    np.testing.assert_allclose(tf.cast(y, tf.float32)[0, 0], [np.sin(257), np.cos(257)], atol=5e-3)


def test_label_257_survives_a_bfloat16_model():
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = keras.Sequential([keras.Input((300,)), layers.Identity()])
    model.compile(loss=ll.CrossEntropyLoss())
    loss = model.evaluate(64 * np.eye(300)[[257]], np.array([257]), verbose=0)
    assert loss == pytest.approx(0, abs=1e-6)


def test_bad_logits_under_xla_give_no_class():
    sample = tf.function(lambda x: ll.sample_categorical(x, seed=0), jit_compile=True)
    drawn = sample(tf.constant([[0.0, np.nan], [-np.inf, -np.inf], [-np.inf, 0.0]]))
    np.testing.assert_array_equal(drawn, [-1, -1, 1])
