"""The judge fails each wrong implementation by the right check, and passes plain correct ones."""

import keras
import plain_layers
import pytest
import tensorflow as tf
import wrong_at_scale  # noqa: F401  It adds to MISTAKES.
import wrong_inputs  # noqa: F401  It adds to MISTAKES.
from wrong_layers import MISTAKES

from layers_conform import conformance_test
from layers_conform.checks import CHECKS
from layers_lib._backends.tensorflow import derived, private

# Those that need a compiler have their mistakes in test_devices.py, and `strides` in kernels/.
IN_A_PROFILE = [n for n, check in CHECKS.items() if not check.by_name_only and n != "strides"]

test_plain_layer_norm = pytest.mark.slow(conformance_test("LayerNorm", plain_layers.LayerNorm))
test_plain_shake_shake = pytest.mark.slow(
    conformance_test(
        "ShakeShake",
        plain_layers.ShakeShake,
        checks="reference,gradients,history,side_effects,randomness,replicas",
    )
)
test_plain_others = conformance_test(
    "Attend,SummedEmbedding,Jitter,softplus",
    spec_path="sample_specs",
    checks="weights,reference,hard_inputs,masks,causality,randomness",
)
test_plain_others_at_scale = conformance_test(
    "Attend,SummedEmbedding,Jitter,Rotary,softplus,two_layer_loss",
    spec_path="sample_specs",
    checks="sizes,history,side_effects",
    profile="quick",
)
test_plain_samples = pytest.mark.slow(
    conformance_test("RunningMean,Center", spec_path="sample_specs")
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "spec", "check", "saying"), MISTAKES, ids=[m[0].__name__ for m in MISTAKES]
)
def test_mistake_is_caught(judge, target, spec, check, saying):
    result = judge(spec, check, target)
    assert result.status == "failed"
    assert saying in result.message


def test_every_check_catches_a_mistake():
    assert {check for _, _, check, _ in MISTAKES} == set(IN_A_PROFILE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [check for check in IN_A_PROFILE if check not in ("reference", "laws")]
)
def test_check_catches_what_comparing_values_misses(judge, check):
    mistakes = [(spec, target) for target, spec, catcher, _ in MISTAKES if catcher == check]
    assert any(judge(s, "reference", t, profile="quick").status == "passed" for s, t in mistakes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "fault", "saying"),
    [
        ("recomputation.structures.set_logits", lambda tensor, logits: None, "with logits"),
        ("private.erase_from_tapes", lambda serials: None, "activations are still held"),
        (
            "recomputation.recording.after",
            lambda _, xs: [*map(tf.identity, xs)],
            "Under XLA: It needs",
        ),
    ],
)
def test_faults_that_hide_behind_right_values_are_caught(judge, monkeypatch, part, fault, saying):
    monkeypatch.setattr(f"layers_lib._backends.tensorflow.{part}", fault)
    only_eager = {"in eager mode": lambda step: step}  # To save time.
    monkeypatch.setattr("layers_conform.frameworks.tensorflow.laws._COMPILERS", only_eager)
    assert saying in judge("recompute_grad", "laws").message


def test_a_gradient_that_is_wrong_only_in_forward_mode_is_caught(judge, monkeypatch):
    right = derived._first_order

    def wrong(plain, d_output, *inputs):
        return right(plain, None if private.has_tangent([d_output]) else d_output, *inputs)

    monkeypatch.setattr(derived, "_first_order", wrong)
    assert "In forward mode" in judge("layer_norm", "second_order").message


def test_a_layer_that_joins_a_model_on_another_rank_is_caught(judge, monkeypatch):
    monkeypatch.setattr(keras, "InputSpec", lambda ndim, axes: keras.layers.InputSpec(axes=axes))
    assert "on a rank that it cannot run" in judge("Conv", "shapes").message


@pytest.mark.slow
def test_a_traced_step_that_takes_part_of_a_stride_is_caught(judge, monkeypatch):
    monkeypatch.setattr("layers_lib._core.decoding._in_whole_strides", lambda x, stride: x)
    assert "part of a stride" in judge("Conv", "decoding").message
