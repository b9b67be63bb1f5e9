"""What the quick profile and a run with no spec catch, and what never counts as a pass."""

import keras
import numpy as np
import plain_layers
import pytest
import tensorflow as tf
import wrong_at_scale as wrong
import wrong_layers

from layers_conform import Adapter
from layers_conform.cases.ladder import Ladder
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session


@pytest.mark.parametrize(
    ("target", "spec", "check"),
    [
        (wrong.PoolsOneBlock, "GlobalPool", "sizes"),
        (wrong.ForgetsItsCell, "SRU", "sizes"),
        (wrong.NormalizesEightExamples, "LayerNorm", "sizes"),
        (wrong.DropsInEightExamples, "Dropout", "sizes"),
        (wrong.ReusesTheLastMask, "GlobalPool", "history"),
        (wrong.ZeroesTheCallersArray, "LayerNorm", "side_effects"),
        (wrong_layers.ForgetfulConfig, "LayerNorm", "saving"),
        (wrong.ForgetsItsSharedAxes, "Dropout", "saving"),
    ],
)
def test_the_quick_profile_catches(target, spec, check):
    session = Session(Request((spec,), target=target, profile="quick"), shrink=False)
    assert (spec, check) in session.plan()
    result = session.run(spec, check)
    assert result.status == "failed" and "Raised at" not in result.message


def without_spec(target, check, arguments=None, inputs=None):
    request = Request((), (check,), target, inputs=inputs, arguments=arguments, profile="quick")
    session = Session(request, shrink=False)
    return session.run(*session.plan()[0])


@pytest.mark.parametrize(
    ("target", "check", "arguments", "saying"),
    [
        (wrong.HiddenWindow, "sizes", None, "ignores its order only while time is small"),
        (wrong.PoolsOneBlock, "sizes", None, "only while time is small"),
        (wrong.ForgetsItsCell, "sizes", None, "masked steps at its start only while"),
        (wrong.TruncatesItsGradient, "sizes", None, "The gradient"),
        (wrong.DropsInEightExamples, "sizes", "rate=0.5", "not what it is in a small batch"),
        (wrong.ReusesTheLastMask, "history", None, "compared with a new instance"),
        (wrong.ZeroesTheCallersArray, "side_effects", None, "changes the caller's"),
    ],
)
def test_with_no_spec_it_still_catches(target, check, arguments, saying):
    result = without_spec(target, check, arguments)
    assert result.status == "failed" and saying in result.message


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        (wrong.Window, None),
        (keras.layers.Conv1D, "filters=2, kernel_size=2, dilation_rate=40, padding='causal'"),
    ],
)
def test_with_no_spec_a_window_by_design_is_no_fault(target, arguments):
    assert without_spec(target, "sizes", arguments).status == "passed"


def test_a_pass_says_how_far_it_went(judge):
    pinned = Adapter(plain_layers.RunningMean, cases={"depth": 2, "time": 1})
    assert judge("RunningMean", "sizes", pinned, profile="quick").message == "It reached batch=301."


def test_the_ladder_stops_before_a_square_exhausts_the_memory():
    ladder, climbed = Ladder(seconds=np.inf, memory=2**20), []

    def step(size):
        with ladder.weighing():
            climbed.append(len(np.ones((size, size))))
        return size

    assert ladder.climb([10, 100, 300, 1000], step) == 300
    assert climbed == [10, 100, 300]


def test_a_check_that_compared_no_gradient_is_skipped():
    class Doubles(keras.Layer):
        def call(self, inputs):
            return 2 * tf.cast(inputs, self.compute_dtype)

    result = without_spec(Doubles, "gradients", inputs="Int[batch time]")
    assert result.status == "skipped" and "It compared no gradients" in result.message


@pytest.mark.parametrize(("values", "where"), [(np.ones(0), True), (np.ones(2), np.zeros(2, bool))])
def test_comparing_no_element_is_no_pass(judge, monkeypatch, values, where):
    def check(trial):
        trial.close("The output", values, values + 1, 0.0, where=where)

    monkeypatch.setattr("layers_conform.checks.reference.check", check)
    result = judge("layer_norm", "reference")
    assert result.status == "skipped" and "It compared no values" in result.message
