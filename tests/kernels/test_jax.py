"""The judge on JAX: functions, custom gradients, and Flax NNX and Equinox modules."""

# ruff: noqa: E402

import pytest
from kernel_inputs import NORM, ROWS, failures, needs, verdicts

needs("jax", "flax", "equinox")

import equinox as eqx
import jax
import jax_samples as samples
from flax import nnx

from layers_conform import Adapter, conformance_test
from layers_conform.errors import UsageError
from layers_conform.targets import resolve

OF_RMS = {"reference": samples.plain_rms, "inputs": NORM}
MODULE = {"inputs": ROWS, "arguments": "depth=depth"}
FLAX, EQUINOX = (f"docs/{name}_adapters.py:layer_norm" for name in ("flax", "equinox"))

MISTAKES = {
    "forgets_a_term": (OF_RMS, "gradients", "The gradient for x"),
    "detaches_what_it_saves": (OF_RMS, "second_order", "second-order gradient for x"),
    "squares_in_16_bits": (OF_RMS, "precision", "In float16: The output"),
    "accumulates_in_16_bits": (OF_RMS, "accumulation", "In bfloat16: The output"),
    "branches_on_a_value": (OF_RMS, "execution", "Under jit: TracerBoolConversionError"),
    "wrong_under_vmap": (OF_RMS | {"profile": "quick"}, "execution", "Under vmap: The output"),
    "donates_its_input": (OF_RMS, "side_effects", "has been deleted"),
    "StaleNoise": (MODULE | {"reference": samples.NoisyDense}, "randomness", "the same noise"),
    "ForgetsItsShift": (MODULE, "saving", "made with another seed"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_caught(name):
    described, check, saying = MISTAKES[name]
    assert saying in failures(verdicts(getattr(samples, name), check, **described))[check]


def test_what_cannot_be_compiled_fails_only_that_check():
    results = verdicts(samples.branches_on_a_value, "side_effects", "causality", **OF_RMS)
    assert [result.status for result in results.values()] == ["passed", "passed"]


def test_the_reference_may_be_numpy():
    described = {"reference": samples.numpy_rms, "inputs": NORM, "profile": "quick"}
    assert not failures(verdicts(samples.fused_rms, "gradients", **described))
    assert failures(verdicts(samples.forgets_a_term, "gradients", **described))


test_a_fused_norm = pytest.mark.slow(conformance_test(target=samples.fused_rms, **OF_RMS))
test_flax_layer_norm = pytest.mark.slow(conformance_test("LayerNorm", FLAX))
test_equinox_layer_norm = pytest.mark.slow(conformance_test("LayerNorm", EQUINOX))


def test_flaxs_fast_variance_fails_on_hard_inputs_alone():
    fast = resolve(FLAX).changed(implementation=nnx.LayerNorm)
    results = verdicts(fast, "second_order", "hard_inputs", spec="LayerNorm")
    assert failures(results).keys() == {"hard_inputs"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "described"),
    [
        (samples.NoisyDense, MODULE | {"reference": samples.NoisyDense}),
        (nnx.BatchNorm, {"inputs": ROWS, "arguments": "num_features=depth"}),
        (eqx.nn.Dropout, {"inputs": ROWS}),
        (samples.Counting, {"inputs": ROWS}),
    ],
)
def test_modules_with_noise_and_state_raise_no_alarm(target, described):
    results = verdicts(target, "gradients", "history", "randomness", "saving", **described)
    assert {result.status for result in results.values()} == {"passed"}


def test_state_is_held_to_the_references():
    described = {"inputs": ROWS, "reference": samples.Counting, "profile": "quick"}
    assert (
        "After the call"
        in failures(verdicts(samples.CountsTwice, "reference", **described))["reference"]
    )


@pytest.mark.parametrize(
    ("target", "described"),
    [
        (samples.forgets_a_term, OF_RMS),
        (resolve(FLAX).changed(weights={"gamma": "bias", "beta": "scale"}), {"spec": "LayerNorm"}),
        (Adapter(samples.Gain), MODULE | {"reference": samples.SquaredGain}),
    ],
    ids=["a function", "Flax", "Equinox"],
)
def test_a_failure_can_be_pasted(target, described, capsys):
    target = "jax_samples:forgets_a_term" if target is samples.forgets_a_term else target
    result = verdicts(target, "gradients", **described)["gradients"]
    exec(result.snippet, {})
    assert "layers_conform" not in result.snippet and "[[" in capsys.readouterr().out


def test_64_bit_mode_is_left_off():
    verdicts(samples.plain_rms, "side_effects", inputs=NORM)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("target", "asked", "message"),
    [
        (samples.Gain, {"framework": "tensorflow"}, "written in JAX, not in TensorFlow"),
        (samples.plain_rms, {"framework": "tensorflow", "inputs": NORM}, "Pass --framework=jax"),
        (samples.plain_rms, {"device": "GPU:7"}, "JAX sees no such device, only CPU:0"),
    ],
)
def test_misuse_is_explained(target, asked, message):
    with pytest.raises(UsageError, match=message):
        verdicts(target, **asked)
