"""The judge on PyTorch: it catches each fault of kernels by the right check, and nothing else."""

# ruff: noqa: E402

import functools
import shutil

import numpy as np
import pytest
from kernel_inputs import HEADS, NORM, PADDED, ROWS, failures, needs, verdicts

needs("torch")

import torch
import torch_samples as samples

from layers_conform import Adapter, conformance_test
from layers_conform.errors import UsageError
from layers_conform.runner.choosing import choose
from layers_conform.targets import resolve

OF_RMS = {"reference": samples.plain_rms, "inputs": NORM}
OF_FAINT = {"reference": samples.plain_faint, "inputs": ROWS}
OF_DROPOUT = {"reference": samples.plain_dropout, "inputs": ROWS}
OF_ATTENTION = {"reference": samples.plain_attention, "inputs": HEADS}
MODULE = {"inputs": ROWS, "arguments": "depth=depth"}
HEADS_OF = {"dot_product_attention": lambda key_heads: key_heads, "rotary_embedding": ()}
BUT_COMPILING = "[!etg]*,gradients"  # Leaves out `execution`, `tpu` and `gpu`.

MISTAKES = [
    (samples.ReadsInputsAsContiguous, OF_RMS, "strides", "With inputs transposed"),
    (samples.ReadsItsGradientAsContiguous, OF_RMS, "strides", "With a gradient transposed"),
    (samples.OverwritesItsGradient, OF_RMS, "side_effects", "overwrites incoming gradient 0"),
    (samples.ZeroesItsInput, OF_RMS, "side_effects", "changes the caller's x"),
    (samples.ScalesWhatItSaved, OF_RMS, "side_effects", "In a second backward pass"),
    (samples.SilentlyOnceDifferentiable, OF_RMS, "second_order", "second-order gradient for x"),
    (samples.NothingForAFrozenGain, OF_RMS, "gradients", "When only x requires a gradient"),
    (samples.SumsTheGainsGradientIn16Bits, OF_RMS, "accumulation", "The gradient for gain"),
    (samples.accumulates_in_16_bits, OF_RMS, "accumulation", "In bfloat16: The output"),
    (samples.drops_the_tail, OF_RMS, "sizes", "The output"),
    (samples.remembers_by_address, OF_RMS, "history", "in the tensors of an earlier call"),
    (samples.wrong_when_compiled, OF_RMS | {"profile": "quick"}, "execution", "torch.compile"),
    (samples.zeros_for_faint, OF_FAINT, "reference", "how much it varies"),
    (samples.no_gradient_for_faint, OF_FAINT, "gradients", "The gradient for x"),
    (
        samples.uniform_in_wide_rows,
        {"reference": samples.plain_softmax, "inputs": ROWS},
        "accumulation",
        "how much it varies",
    ),
    (samples.hides_the_future_softly, OF_ATTENTION, "causality", "The output"),
    (
        samples.leaks_through_its_mask,
        {"reference": samples.plain_pool, "inputs": PADDED},
        "masks",
        "The output",
    ),
    (
        samples.subtracts_running_sums,
        {"reference": samples.plain_window, "inputs": ROWS},
        "causality",
        "The output",
    ),
    (samples.unscaled_dropout, OF_DROPOUT, "reference", "is not the declared one"),
    (samples.DrawsAgainInBackward, OF_DROPOUT, "randomness", "the gradient for x"),
    (samples.NoisyAtInference, MODULE, "gradients", "Noise must be off"),
    (samples.ForgetsItsShift, MODULE, "saving", "After `load_state_dict`"),
]


@pytest.mark.parametrize(
    ("target", "described", "check", "saying"), MISTAKES, ids=[m[0].__name__ for m in MISTAKES]
)
def test_mistake_is_caught(target, described, check, saying):
    assert saying in failures(verdicts(target, check, **described))[check]


@pytest.mark.parametrize("target", [samples.ReadsInputsAsContiguous, samples.drops_the_tail])
def test_a_reference_is_not_needed_for_every_fault(target):
    found = failures(verdicts(target, "strides", "sizes", inputs=NORM))
    assert found.keys() == ({"strides"} if isinstance(target, type) else {"sizes"})


test_a_fused_norm = conformance_test(target=samples.FusedRms, checks=BUT_COMPILING, **OF_RMS)
test_stock_layer_norm = pytest.mark.slow(
    conformance_test("LayerNorm", "docs/torch_adapters.py:layer_norm", checks=BUT_COMPILING)
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "described"),
    [
        (samples.fused_attention, OF_ATTENTION),
        (samples.plain_dropout, OF_DROPOUT),
        (samples.NoisyDense, MODULE | {"reference": samples.NoisyDense}),
        (torch.nn.LayerNorm(4), {}),
        (torch.nn.functional.cross_entropy, {"inputs": "Float[batch ids], Int[batch] < ids"}),
    ],
    ids=["attention", "dropout", "a noisy module", "an instance", "labels"],
)
def test_right_code_raises_no_alarm(target, described):
    results = verdicts(target, *BUT_COMPILING.split(","), **described)
    assert not failures(results) and results["sizes"].status == "passed"


@pytest.mark.slow
def test_the_full_profile_compiles_with_inductor(require):
    require(shutil.which("c++"), "apt-get install g++")
    result = verdicts(samples.FusedRms, "execution", **OF_RMS)["execution"]
    assert (result.status, result.message) == ("passed", "")


def test_what_a_kernel_declines_is_noted_and_no_fault():
    results = verdicts(samples.only_contiguous_and_narrow, "strides", "precision", **OF_RMS)
    assert [(r.status, r.message) for r in results.values()] == [
        ("passed", "It declines strided inputs."),
        ("passed", "It declines float64."),
    ]


def test_an_accident_is_no_refusal():
    def views_its_input(x, gain):
        return samples.plain_rms(x.view(-1).view(x.shape), gain)

    assert "RuntimeError" in failures(verdicts(views_its_input, "strides", **OF_RMS))["strides"]


def test_once_differentiable_is_skipped_with_its_reason():
    result = verdicts(samples.FusedRms, "second_order", **OF_RMS)["second_order"]
    assert result.status == "skipped" and "once_differentiable" in result.message


def test_a_kernel_may_have_no_gradients():
    def forward(x, gain):
        return samples.plain_rms(x, gain).detach()

    assert "--forward_only" in failures(verdicts(forward, "precision", **OF_RMS))["precision"]
    results = verdicts(forward, "precision", "gradients", forward_only=True, **OF_RMS)
    assert [(check, r.status) for check, r in results.items()] == [("precision", "passed")]


def test_a_reference_that_casts_to_float32_still_runs_in_float64():
    def slightly_off(x, gain):
        return samples.plain_rms(x, gain) * (1 + 2e-5)

    result = verdicts(slightly_off, "reference", "second_order", **OF_RMS)
    assert [r.status for r in result.values()] == ["failed", "passed"]


def conv(layout):
    return Adapter(
        torch.nn.Conv1d,
        arguments={"filters": "out_channels", "use_bias": "bias"},
        sizes={"in_channels": "depth"},
        weights={"kernel": ("weight", layout), "bias": "bias"},
        call=lambda layer, x: layer(x.mT).mT,
    )


@pytest.mark.parametrize(
    ("layout", "failed"),
    [(np.transpose, set()), (lambda w: w.T[..., ::-1], {"reference", "gradients", "second_order"})],
)
def test_an_adapter_maps_sizes_layouts_and_the_call(layout, failed):
    checks = ("weights", "reference", "gradients", "second_order")
    results = verdicts(conv(layout), *checks, spec="ValidConv", spec_path="native_specs")
    assert failures(results).keys() == failed


def test_a_users_spec_binds_names_examples_and_errors():
    checks = ("signature", "examples", "raises", "masks", "causality", "decoding", "strides")
    judge = functools.partial(verdicts, spec="DecayingSum", spec_path="native_specs")
    assert [r.status for r in judge(samples.DecayingSum, *checks).values()] == ["passed"] * 7
    assert failures(judge(samples.CarelessDecayingSum, *checks)).keys() == {
        "signature",
        "raises",
        "masks",
        "decoding",
    }


@pytest.mark.parametrize(("scale", "failed"), [(1, set()), (1.5, {"randomness"})])
def test_noise_has_the_specs_distribution(scale, failed):
    class Jitter(torch.nn.Module):
        def forward(self, x):
            return x + scale * torch.randn(x.shape).to(x.dtype) if self.training else x

    results = verdicts(Jitter, "reference", "randomness", spec="Jitter", spec_path="sample_specs")
    assert failures(results).keys() == failed


def test_the_callers_generator_is_left_alone():
    before = torch.get_rng_state()
    verdicts(samples.NoisyDense, "history", **MODULE)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("target", "check"),
    [
        (samples.ReadsItsGradientAsContiguous, "strides"),
        (samples.drops_the_tail, "sizes"),
        (samples.zeros_for_faint, "reference"),
    ],
)
def test_a_failure_can_be_pasted(target, check, capsys):
    described = OF_FAINT if check == "reference" else OF_RMS
    result = verdicts(target, check, shrink=True, **described)[check]
    exec(result.snippet, names := {})
    assert "layers_conform" not in result.snippet and "tensor(" in capsys.readouterr().out
    if check == "sizes":
        assert names["x"].shape[-1] == 65  # The first size with a tail.
    if check == "strides":
        due = eval(result.snippet.partition("The gradient for x should be ")[2].splitlines()[0])
        assert not np.allclose(names["x"].grad, due, atol=1e-3)
        exec(result.snippet.replace(target.__name__, "FusedRms"), names)
        np.testing.assert_allclose(names["x"].grad, due, atol=1e-4)


def test_a_modules_failure_can_be_pasted(capsys):
    result = verdicts(
        samples.CarelessDecayingSum, "masks", spec="DecayingSum", spec_path="native_specs"
    )
    exec(result["masks"].snippet, {})
    assert "tensor(" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "asked", "message"),
    [
        (torch.nn.LayerNorm, {"spec": "LayerNorm"}, r"lacks these arguments.*'epsilon': None"),
        (torch.nn.ReLU, {"framework": "tensorflow"}, "written in PyTorch, not in TensorFlow"),
        (samples.plain_faint, {"framework": "tensorflow"}, "Pass --framework=torch"),
        (lambda x: x.softmax(-1), {"framework": "tensorflow"}, "Pass --framework=torch"),
        (samples.plain_faint, {"device": "GPU:7"}, "PyTorch sees no such device, only CPU:0"),
        (samples.plain_rms, {}, "Describe its inputs"),
        (samples.plain_faint, OF_RMS, "plain_faint does not take what its reference takes"),
        (samples.plain_rms, {"reference": torch.nn.ReLU}, "both be functions"),
        (samples.plain_rms, OF_RMS | {"spec": "layer_norm"}, "has no spec"),
    ],
)
def test_misuse_is_explained(target, asked, message):
    with pytest.raises(UsageError, match=message):
        verdicts(target, **asked)


def _product(a, b):
    return a @ b


def _only_edge_tiles(a, b):
    rows, columns = torch.arange(len(a))[:, None], torch.arange(b.shape[1])
    return torch.where((rows < 32) | (columns < 32), a @ b, 0)


def _zeros_at_depth_64(a, b):
    return (a @ b) * (len(b) != 64)


def _large_ones_read_as_contiguous(a, b):
    is_read_so = len(b) >= 64 and a.T.is_contiguous()
    return (a.as_strided(a.shape, (a.shape[1], 1)) if is_read_so else a) @ b


def _large_ones_overwritten(a, b):
    y = a.clone() @ b
    a.data.mul_(len(b) < 64)
    return y


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "check"),
    [
        (_only_edge_tiles, "sizes"),
        (_zeros_at_depth_64, "sizes"),
        (_large_ones_read_as_contiguous, "strides"),
        (_large_ones_overwritten, "side_effects"),
    ],
)
def test_faults_on_a_kernels_large_or_aligned_path(target, check):
    asked = {"reference": _product, "inputs": "a: Float[m k], b: Float[k n]", "framework": "torch"}
    assert failures(verdicts(target, check, profile="full", **asked)).keys() == {check}
    assert verdicts(_product, check, profile="full", **asked)[check].status == "passed"


def _asserts_over_lines(x):
    assert (
        x.dtype != torch.float64
    ), "no float64"  # fmt: skip
    return x.sin()


def _checks(x):
    torch._check(x.dtype != torch.float64)
    return x.sin()


@pytest.mark.parametrize("target", [_asserts_over_lines, _checks])
def test_any_spelling_of_a_refusal_declines(target):
    result = verdicts(target, "precision", reference=torch.sin, inputs="Float[n]")["precision"]
    assert (result.status, "declines" in result.message) == ("passed", True)


@pytest.mark.parametrize(
    "source",
    ["from torch import Tensor\ndef f(x): return x.exp()", "def f(x):\n import torch\n return x"],
)
def test_a_file_shows_its_framework(source):
    exec(source, names := {})
    assert choose(None, resolve(names["f"])).name == "torch"


def test_a_write_that_pytorch_does_not_support_is_an_accident():
    class ScalesInPlace(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, incoming: incoming.mul_(2))

    results = verdicts(ScalesInPlace, "strides", reference=lambda x: 2 * x, inputs=ROWS)
    assert "unsupported operation" in failures(results)["strides"]


@torch.library.custom_op("tests::sine", mutates_args=())
def _sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


_sine.register_autograd(
    lambda ctx, incoming: incoming * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_only_a_custom_op_may_lose_its_tangent():
    def loses_it(x):
        return torch.autograd.forward_ad.unpack_dual(x).primal.sin()

    judge = functools.partial(verdicts, reference=torch.sin, inputs="Float[n]")
    noted = judge(_sine, "second_order")["second_order"]
    assert noted.status == "passed" and "no tangent" in noted.message
    assert "forward mode" in failures(judge(loses_it, "second_order"))["second_order"]


def test_a_failure_says_when_weights_were_taken_in_order():
    def module(*names):
        class Affine(torch.nn.Module):
            def __init__(self):
                super().__init__()
                for name in names:
                    setattr(self, name, torch.nn.Parameter(torch.ones(())))

            def forward(self, x):
                return x * getattr(self, min(names)) + getattr(self, max(names))

        return Affine

    results = verdicts(module("d", "c"), "reference", reference=module("a", "b"), inputs=ROWS)
    assert "in order: d for a, c for b." in failures(results)["reference"]


def test_a_kernel_may_lose_what_its_plain_version_loses_in_float32():
    layer = samples.NormAfterBias
    found = verdicts(layer, "hard_inputs", reference=layer, **MODULE)["hard_inputs"]
    assert found.status == "passed", found.message


@pytest.mark.parametrize(
    ("spec", "target", "lacking"),
    [
        ("dot_product_attention", samples.usual_attention, ["bias"]),
        ("dot_product_attention", samples.usual_attention, []),
        ("rotary_embedding", samples.usual_rotary, ["base", "layout", "fraction", "scaling"]),
    ],
)
def test_hard_inputs_ask_no_more_than_the_usual_formula_gives(spec, target, lacking):
    if spec == "dot_product_attention":
        lacking = [*lacking, "attention_mask", "causal", "window", "segments", "scale", "soft_cap"]
    adapter = Adapter(target, arguments=dict.fromkeys(lacking), cases={"heads": HEADS_OF[spec]})
    found = verdicts(adapter, "hard_inputs", spec=spec, profile="full")["hard_inputs"]
    assert found.status == "passed", found.message


def test_a_module_need_not_decode():
    options = ["top_k", "renormalize", "balance", "activation", "gated"]
    lacking = dict.fromkeys([*options, "kernel_initializer", "kernel_regularizer"])
    adapter = Adapter(samples.UncalledExperts, arguments=lacking, sizes={"depth": "depth"})
    assert verdicts(adapter, "decoding", spec="MixtureOfExperts")["decoding"].status == "skipped"


def test_positions_cut_to_16_bits_are_caught():
    lacking = dict.fromkeys(["base", "layout", "fraction", "scaling"])
    adapter = Adapter(samples.rotary_with_short_positions, arguments=lacking, cases={"heads": ()})
    assert failures(verdicts(adapter, "hard_inputs", spec="rotary_embedding"))


def test_steps_that_only_seem_apart_are_not_repeated_to_a_large_batch():
    target = samples.attends_sharply_along_its_first_axis
    found = verdicts(target, "large_inputs", reference=target, inputs="x: Float[time 6]")
    assert "mixes the examples" in found["large_inputs"].message
