"""`--inputs`, `--arguments` and `--reference`, on TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from kernel_inputs import HEADS, ROWS, failures, verdicts

from layers_conform.errors import UsageError
from layers_conform.unspecified.flags import read_arguments, read_inputs


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Float[a b]", ["inputs"]),
        ("[Float[a], Float[a]]", ["inputs"]),
        ("Float[a], Int[a] < 3", ["x", "inputs_1"]),
        ("Float[x], Float[x]", ["inputs_0", "inputs_1"]),
        ("q=Float[a];\n mask : Bool[a],", ["q", "mask"]),
    ],
)
def test_spellings_of_inputs(text, names):
    assert [each.given_name for each in read_inputs(text, ["x"])] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x: Float[a], x: Float[a]", "`x` names two things"),
        ("a: Float[a]", "`a` names two things"),
        ("x: Float[a] < 3", "cannot be `< 3`"),
        ("x: Int[a] < b", "an axis or a positive number"),
        ("x: Float[shape]", "Rename that axis"),
        ("x: Float[a, b]", "with spaces"),
        ("x", "no shape pattern"),
    ],
)
def test_bad_inputs_are_explained(text, message):
    with pytest.raises(UsageError, match=message):
        read_inputs(text)


def test_bounds_decide_the_values():
    _, labels, rates = read_inputs("Float[a ids], Int[a] < ids, Float[a] > 0")
    rng = np.random.default_rng(0)
    assert set(labels.rule()(rng, (99,), ids=3)) == {0, 1, 2}
    assert rates.rule()(rng, (99,)).min() > 0


def test_an_argument_may_follow_an_axis_and_run_no_code():
    assert read_arguments("shape=(2 * depth,)", ["depth"])["shape"](depth=3) == (6,)
    for text in ("units=width", "units=depth.real", "units=print(depth)"):
        with pytest.raises(UsageError, match="Cannot read --arguments"):
            read_arguments(text, ["depth"])


def plain_attention(q, k, v):
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v


def ignores_the_keys_gradient(query, key, value):
    return plain_attention(query, tf.stop_gradient(key), value)


@pytest.mark.parametrize("reference", [plain_attention, None])
def test_several_tensors_with_and_without_a_reference(reference):
    described = {"inputs": HEADS, "reference": reference, "profile": "quick"}
    assert not failures(verdicts(plain_attention, "gradients", **described))
    result = verdicts(ignores_the_keys_gradient, "gradients", **described)["gradients"]
    assert "The gradient for key" in result.message


def test_a_reference_shows_a_wrong_formula_and_the_case_can_be_pasted(capsys):
    assert not failures(verdicts(tf.nn.softsign, "gradients", inputs=ROWS))
    result = verdicts(tf.nn.softsign, "gradients", inputs=ROWS, reference=tf.tanh, shrink=True)
    exec(result["gradients"].snippet, {})
    assert "tf.Tensor" in capsys.readouterr().out


def test_a_keras_layers_case_can_be_pasted(judge, capsys):
    result = judge("LayerNorm", "gradients", "wrong_layers:DetachedVariance")
    exec(result.snippet, {})
    assert "tf.Tensor" in capsys.readouterr().out


def test_a_reference_that_is_undefined_blames_no_target():
    def root(x):
        return tf.sqrt(-tf.exp(x))

    result = verdicts(tf.tanh, "reference", inputs=ROWS, reference=root)["reference"]
    assert result.status == "skipped" and "Narrow --inputs" in result.message
