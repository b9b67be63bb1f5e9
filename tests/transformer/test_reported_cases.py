"""Small inputs on which other libraries have been reported to be wrong."""

import numpy as np
import pytest
from keras import ops

import layers_lib as ll


def assert_near(found, expected, tolerance=1e-3):
    found = ops.convert_to_numpy(ops.cast(found, "float32"))
    np.testing.assert_allclose(np.squeeze(found), expected, 0, tolerance)


def steps(*values):
    return np.array(values, "float32").reshape(1, -1, 1, 1)


def test_rms_norm():
    assert_near(ll.rms_norm([3.0, 4.0], epsilon=0), [0.849, 1.131])
    assert_near(ll.rms_norm(np.float16([300, 300]), epsilon=0), [1, 1])


def test_rotary_angles_are_not_rounded():
    x = ops.cast(ops.array([[[1.0, 0.0]]]), "bfloat16")
    assert_near(ll.rotary_embedding(x, [[257]])[..., 0], 0.82, 4e-3)
    far = 2**31 - 1
    assert_near(ll.rotary_embedding(x, [[far]]), [np.cos(far), np.sin(far)], 4e-3)


def test_a_position_past_32_bits_is_refused():
    with pytest.raises(Exception, match="32 bits"):
        ll.rotary_embedding(np.ones((1, 1, 2), "float32"), np.array([[2**40]]))


def test_rotary_pairs_are_halves():
    assert_near(ll.rotary_embedding([[[1.0, 0, 0, 0]]], [[1]]), [0.540, 0, 0.841, 0])


@pytest.mark.parametrize(("mask", "position"), [([1], 1), ([0, 0, 1, 1], 2)])
def test_decoding_goes_on_from_the_real_steps(mask, position):
    layer = ll.Attention(1, causal=True, rotary={}, kernel_initializer="identity")
    state = layer.initial_state(1, step_shape=[2], max_length=5)
    state = layer.step(np.ones((1, len(mask), 2)), state, mask=np.array([mask]))[1]
    state = layer.step(np.array([[[1.0, 0.0]]]), state)[1]
    assert_near(state["keys"][0, int(state["oldest"][0]) - 1], [np.cos(position), np.sin(position)])


def test_dropout_keeps_the_causal_mask():
    layer = ll.Attention(1, causal=True, rate=1e-9, kernel_initializer="ones")
    layer.build((1, 2, 1))
    layer.query_dense.kernel.assign([[0.0]])
    assert_near(layer(steps(1, 3)[..., 0], training=True), [1, 2])


@pytest.mark.parametrize(
    ("queries", "values", "options", "expected"),
    [
        (1, (1, 3), {"attention_mask": np.zeros((1, 1, 1, 2), bool)}, 0),
        (1, (1, 2, 3), {"causal": True}, 2),
        (3, (1, 2, 3), {"causal": True, "window": 2}, 2.5),
    ],
)
def test_what_the_last_query_sees(queries, values, options, expected):
    query, value = steps(*[0] * queries), steps(*values)
    assert_near(ll.dot_product_attention(query, value, value, **options)[:, -1], expected)


def test_neighbouring_heads_share_a_key_head():
    value = np.float32([1, 2]).reshape(1, 1, 2, 1)
    assert_near(ll.dot_product_attention(np.zeros((1, 1, 4, 1)), value, value), [1, 1, 2, 2])


def routed(probabilities, mask=None, **options):
    """Each step's output is its experts' weights, since each expert gives a row of the identity."""
    count = len(probabilities[0])
    layer = ll.MixtureOfExperts(
        count, 1, balance=1, gated=False, activation="exponential", **options
    )
    layer.build((1, None, count))
    layer.set_weights([np.eye(count), np.zeros((count, count, 1)), np.eye(count)[:, None]])
    return layer(np.log([probabilities]), mask=mask, training=True), sum(layer.losses)


def test_the_balance_loss():
    padded = [[0.9, 0.1], [0.1, 0.9], [0.9, 0.1], [0.9, 0.1]]
    assert_near(routed(padded, np.array([[1, 1, 0, 0]], bool), top_k=1)[1], 1.0)
    assert_near(routed([[0.9, 0.1]], top_k=1)[1], 1.8)


def test_weights_that_are_not_renormalized():
    weights, loss = routed([[0.5, 0.3, 0.2]], renormalize=False)
    assert_near(weights, [0.5, 0.3, 0])
    assert_near(loss, 1.2)
