"""The judge passes right layers that round differently, and still fails what hides behind that."""

import keras
import numpy as np
import plain_layers
import pytest
import rounding_layers as rounding
import tensorflow as tf

import layers_lib as ll
from layers_conform.cases import derivatives
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session


@pytest.mark.parametrize(
    ("target", "status"),
    [
        (rounding.Fourier, "passed"),
        (rounding.Winograd, "passed"),
        (rounding.OnlyInFloat32, "passed"),
        (rounding.FaintLeak, "failed"),
        (rounding.BoundedLeak, "failed"),
        (rounding.LeakOnlyInFloat32, "failed"),
        (rounding.FaintLeakWithoutFloat64, "failed"),
    ],
)
def test_causality_tells_spread_rounding_from_a_leak(judge, target, status):
    result = judge("CausalConv", "causality", target, spec_path="rounding_specs")
    assert result.status == status, result.message
    assert status == "passed" or "The output" in result.message
    if status == "passed":
        assert judge("CausalConv", "reference", target, spec_path="rounding_specs").status == status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "saying"),
    [
        (rounding.UnsteadyGradient, ""),
        (rounding.FaintNoise, ""),
        (rounding.StaleBehindAnUnsteadyGradient, "In a graph: Every call draws the same noise"),
    ],
)
def test_randomness_tells_last_bits_from_noise(target, saying):
    request = Request(checks=("randomness",), target=target, inputs="Float[batch 3]")
    result = Session(request, shrink=False).run(target.__name__, "randomness")
    assert result.status == ("failed" if saying else "passed"), result.message
    assert saying in result.message


@pytest.mark.slow
def test_a_seed_that_is_cut_to_32_bits_is_caught(judge, monkeypatch):
    monkeypatch.setattr("layers_lib._core.seeds._narrowed", lambda pair, library: pair)
    monkeypatch.setattr("layers_conform.checks.randomness._DRAWS", 8)  # To save time.
    for spec in ("sample_categorical", "Dropout"):
        assert "Under XLA: The seeds 5 and 4294967301" in judge(spec, "randomness").message


def mixed_derivative(function):
    def slope_at(distance, step):
        return (function(0.3 * distance + step) - function(0.3 * distance - step)) / (2 * step)

    return derivatives.mixed_derivative(slope_at, 3e-5, 1e-16)


@pytest.mark.parametrize("place", np.linspace(-4e-5, 4e-5, 9))
def test_a_kink_within_the_inner_step_is_no_curvature(place):
    estimate = mixed_derivative(lambda x: abs(x - place))
    assert abs(estimate.value) <= 4 * estimate.uncertainty


def test_a_sharp_bend_is_measured_within_its_bound():
    estimate, exact = mixed_derivative(lambda x: np.exp(5e3 * x)), 0.3 * 5e3**2
    assert abs(estimate.value - exact) < min(estimate.uncertainty, 1e-5 * exact)


class DetachedWhenFrozen(ll.LayerNorm):
    def call(self, inputs, mask=None):
        return super().call(inputs if self.trainable else tf.stop_gradient(inputs), mask)


class DetachedIfBornFrozen(plain_layers.LayerNorm):
    def __init__(self, *args, trainable=True, **kwargs):
        super().__init__(*args, trainable=trainable, **kwargs)
        self.widen = plain_layers.wide if trainable else tf.stop_gradient


class RestsWhenFrozen(plain_layers.Center):
    def call(self, inputs, training=False):
        return super().call(inputs, training and self.trainable)


class DetachedWhenFrozenInTraining(RestsWhenFrozen):
    def call(self, inputs, training=False):
        y = super().call(inputs, training)
        return tf.stop_gradient(y) if training and not self.trainable else y


@pytest.mark.parametrize(
    ("spec", "target", "saying"),
    [
        ("LayerNorm", DetachedWhenFrozen, "Frozen after it was built: The gradient for inputs"),
        ("LayerNorm", DetachedIfBornFrozen, "Frozen before it was built: The gradient for inputs"),
        ("Center", DetachedWhenFrozenInTraining, "Frozen after it was built: The gradient"),
        ("Center", RestsWhenFrozen, ""),
    ],
)
def test_a_frozen_layer_must_pass_gradients_on(judge, spec, target, saying):
    result = judge(spec, "gradients", target, profile="quick")
    assert result.status == ("failed" if saying else "passed"), result.message
    assert saying in result.message


@pytest.mark.slow
def test_a_frozen_batch_norm_passes():
    request = Request(checks=("gradients",), target=keras.layers.BatchNormalization)
    assert Session(request).run("BatchNormalization", "gradients").status == "passed"
