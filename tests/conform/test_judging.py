"""What a result says, and the ways of pointing the judge at other people's code."""

import keras
import numpy as np
import plain_layers
import pytest
import wrong_layers

from layers_conform import Adapter, conformance_test
from layers_conform.errors import UsageError
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session


def test_failure_is_shrunk_and_cites_its_clause(judge):
    result = judge("LayerNorm", "reference", "wrong_layers:EpsilonOutsideRoot", shrink=True)
    assert result.clause.text.startswith("`y = (x - mean)")
    with open(result.clause.file, encoding="utf-8") as file:
        assert result.clause.text in file.readlines()[result.clause.line - 1]
    assert result.case.startswith(
        ("LayerNorm()\ninputs [1, 2] [[", "LayerNorm()\ninputs [2, 2] [[")
    )
    assert result.error > result.tolerance > 0
    assert result.command == (
        "layers-conform --spec=LayerNorm --checks=reference "
        "--target=wrong_layers:EpsilonOutsideRoot --profile=full --seed=0"
    )


def test_the_seed_decides_the_cases(judge):
    first, again, other = (
        judge("LayerNorm", "gradients", wrong_layers.DetachedVariance, seed=seed)
        for seed in (1, 1, 2)
    )
    assert (first.case, first.error) == (again.case, again.error)
    assert first.error != other.error


class Renamed(plain_layers.LayerNorm):
    def __init__(self, dims=-1, eps=1e-6, center=True, **kwargs):
        super().__init__(dims, eps, center, **kwargs)

    create_weights = wrong_layers.SwappedWeights.create_weights


@pytest.mark.parametrize("check", ["signature", "examples", "weights", "reference", "gradients"])
def test_adapter_maps_arguments_and_weights(judge, check):
    arguments = {"axis": "dims", "epsilon": "eps", "scale": None}
    adapter = Adapter(Renamed, arguments=arguments, weights=["beta", "gamma"])
    assert judge("LayerNorm", check, adapter).status == "passed"


def test_adapter_restricts_cases(judge):
    stock = keras.layers.LayerNormalization
    assert judge("LayerNorm", "reference", stock).status == "failed"
    unmasked = Adapter(stock, cases={"mask": None})
    assert judge("LayerNorm", "reference", unmasked).status == "passed"


def without_spec(target, *checks, **request):
    session = Session(Request(checks=checks, target=target, **request), shrink=False)
    return {check: session.run(name, check).status for name, check in session.plan()}


@pytest.mark.slow
def test_without_a_spec_a_right_layer_passes_all_that_needs_no_reference():
    statuses = without_spec(plain_layers.Center, arguments="momentum=0.5", inputs="Float[batch 3]")
    assert set(statuses.values()) <= {"passed", "skipped"}
    assert {"gradients", "execution", "precision", "shapes", "saving", "replicas"} <= {
        check for check, status in statuses.items() if status == "passed"
    }
    assert not {"signature", "reference", "randomness"} & set(statuses)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "check", "arguments"),
    [
        (wrong_layers.OnlyNan, "execution", None),
        (wrong_layers.OnlyNan, "precision", None),
        (wrong_layers.DetachedVariance, "gradients", None),
        (wrong_layers.AlwaysFloat32, "precision", None),
        (wrong_layers.SoftMask, "masks", None),
        (wrong_layers.CountsPadding, "masks", None),
        (wrong_layers.StabilizedOverTheBatch, "causality", None),
        (wrong_layers.ForgetfulConfig, "saving", "epsilon=0.5"),
        (wrong_layers.NumpyNoise, "randomness", None),
        (wrong_layers.NoisyAtInference, "randomness", None),
        (wrong_layers.NoiseOfStaticShape, "randomness", None),
        (wrong_layers.Float32Noise, "randomness", None),
        (wrong_layers.DetachedInTraining, "randomness", None),
        (lambda x: x * 0 + np.inf, "hard_inputs", None),
        (wrong_layers.DividesByZeroOnConstantRows, "hard_inputs", None),
        (keras.layers.Dropout, "replicas", "rate=0.5"),
    ],
)
def test_without_a_spec_mistakes_are_still_caught(target, check, arguments):
    assert without_spec(target, check, arguments=arguments) == {check: "failed"}


@pytest.mark.slow
def test_without_a_spec_stock_layers_pass():
    ids = {"arguments": "input_dim=2, output_dim=3", "inputs": "Int[batch time]"}
    assert without_spec(keras.layers.Embedding, "causality", **ids) == {"causality": "passed"}
    dropout = without_spec(keras.layers.Dropout, "randomness", arguments="rate=0.5")
    assert dropout == without_spec(plain_layers.Jitter, "randomness") == {"randomness": "passed"}
    assert without_spec(keras.layers.GlobalAveragePooling1D, "masks") == {"masks": "passed"}


def test_own_target_names_its_input_as_the_spec_does(judge, monkeypatch):
    assert judge("RunningMean", "signature").status == "passed"
    monkeypatch.setattr(plain_layers.RunningMean, "call", lambda self, x, mask=None: x)
    assert "first argument `inputs`" in judge("RunningMean", "signature").message


def test_without_a_spec_a_function_is_judged():
    assert without_spec(keras.ops.softmax, "gradients", "shapes") == dict.fromkeys(
        ("gradients", "shapes"), "passed"
    )


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"spec": ("LayerNrom",)}, "Did you mean LayerNorm"),
        ({"spec": ("Nothing*",)}, "No spec matches"),
        ({"checks": ("gradient",)}, "Did you mean gradients"),
        ({"spec": ("LayerNorm",), "checks": ("laws",)}, "None of the checks"),
        ({"spec": ("*orm",), "target": "keras:Layer"}, "needs one spec"),
        ({"spec": ("LayerNorm",), "target": "keras.Layer"}, "module:name"),
        ({"spec": ("LayerNorm",), "target": "keras.layers:Dens"}, "Did you mean Dense"),
        ({"spec": ("LayerNorm",), "target": "no_such_module:X"}, "Cannot import"),
        ({"spec": ("LayerNorm",), "target": Adapter(abs, arguments={"eps": "e"})}, "names 'eps'"),
        ({"spec": ("LayerNorm",), "target": Adapter(abs, cases={"dept": 3})}, "mean depth"),
        ({"spec_path": "missing.py"}, "no file or folder"),
        ({"target": keras.layers.Dense}, "--arguments='"),
        ({"target": keras.layers.Dense, "arguments": "4"}, "Cannot read --arguments"),
        ({"target": keras.layers.ReLU, "inputs": "2,3"}, "no shape pattern"),
        ({"inputs": "Float[a]"}, "has no spec"),
    ],
)
def test_misuse_is_explained(request_, message):
    with pytest.raises(UsageError, match=message):
        Session(Request(**request_)).prepare()


def test_one_line_under_pytest_with_strict_expected_failures(pytester):
    pytester.makepyfile(
        """
        import wrong_layers
        from layers_conform import Adapter, conformance_test

        def judged(**reasons):
            target = wrong_layers.KerasDefault
            checks = "signature,weights"
            return conformance_test("LayerNorm", target, checks=checks, expected_failures=reasons)

        unmasked = Adapter(wrong_layers.KerasDefault, cases={"mask": None})
        test_shows_nothing = conformance_test("LayerNorm", unmasked, checks="masks")
        test_unexcused = judged()
        test_excused = judged(signature="Follows Keras.")
        test_outdated = judged(signature="Follows Keras.", weights="Once wrong.")
        """
    )
    outcome = pytester.runpytest_inprocess("-p", "no:cacheprovider")
    outcome.assert_outcomes(passed=2, failed=3, xfailed=2)
    outcome.stdout.fnmatch_lines(
        ["*`epsilon` has the default 0.001*", "*XPASS(strict)*Once wrong*"]
    )


@pytest.mark.parametrize(
    ("reasons", "message"), [({"precison": "x"}, "Did you mean"), ({"precision": ""}, "reason")]
)
def test_expected_failures_are_checked(reasons, message):
    with pytest.raises(UsageError, match=message):
        conformance_test("LayerNorm", expected_failures=reasons)


@pytest.mark.slow
def test_what_xla_cannot_compile_at_any_size_is_no_fault_of_large_inputs(judge):
    assert judge("LayerNorm", "large_inputs", wrong_layers.HostOnlyOp).status == "passed"
