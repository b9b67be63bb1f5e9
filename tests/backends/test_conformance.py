"""The library against its specs, on JAX or PyTorch."""

import os
import re

import keras
import pytest

from layers_conform import conformance_test
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session

PROFILE = os.environ.get("CONFORMANCE_PROFILE")

if PROFILE != "ci":
    test_library = conformance_test(profile=PROFILE or "quick")
elif keras.backend.backend() == "torch":  # Its `execution` is mostly `torch.compile`.
    CHECKS = "examples,raises,laws,gradients"
    test_library = conformance_test(checks=CHECKS, profile="quick")
else:  # JAX compiles each case, so these are a few specs with code of its own.
    SPECS = "GroupNorm,ShakeDrop,discretized_mix_logistic_loss"
    test_library = conformance_test(SPECS, checks="gradients", profile="quick")


def replays_other_noise(fn):
    """Gives the right outputs and state, and the gradients of a second draw."""

    def call(x, **kwargs):
        y = fn(x, **kwargs)
        state = [(v, keras.ops.copy(v.value)) for v in fn.non_trainable_variables]
        again = fn(x, **kwargs)
        for variable, value in state:
            variable.assign(value)
        return again + keras.ops.stop_gradient(y - again)

    return call


def keeps_everything(fn):
    return fn if isinstance(fn, keras.Layer) else keras.layers.Lambda(fn)


@pytest.mark.parametrize(
    ("wrapper", "saying"),
    [
        (replays_other_noise, "the gradient for"),
        pytest.param(keeps_everything, "second time|share of the plain", marks=pytest.mark.slow),
    ],
)
def test_the_laws_catch_a_wrong_wrapper(wrapper, saying):
    session = Session(Request(("recompute_grad",), ("laws",), wrapper), shrink=False)
    assert re.search(saying, session.run("recompute_grad", "laws").message)


def test_the_report_names_what_is_left_out():
    session = Session(Request(("LayerNorm",), profile="full"))
    assert session.left_out() == ["ragged", "litert", "replicas"]
