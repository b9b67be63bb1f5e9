"""`saving` finds whatever a copy has lost, with a spec or without."""

import forgetful_layers as forgetful
import keras
import pytest
import wrong_layers

from layers_conform.cases.guesses import defaults_of, guesses
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session


def saving(target, spec=None, **request):
    request = Request((spec,) if spec else (), ("saving",), target, **request)
    session = Session(request, shrink=False)
    return session.run(*session.plan()[0])


@pytest.mark.parametrize(
    ("target", "spec", "saying"),
    [
        (forgetful.ConvWithoutWeightOptions, "Conv", "After `from_config`: `"),
        (forgetful.ConvWithoutOneConstraint, "Conv", "`pointwise_constraint` is back at its"),
        (forgetful.DropoutWithoutSharedAxes, "Dropout", "shared_axes"),
        (forgetful.HeadWithoutChunkSize, "CrossEntropyHead", "chunk_size` is 512"),
        (forgetful.RoundsEpsilon, "LayerNorm", "`epsilon` is 0.0"),
        (forgetful.UntiesItsBlocks, "RecomputeStack", "several places: The number of weights"),
        (forgetful.PicklesWithoutWeights, "LayerNorm", "After pickling: The output"),
    ],
)
def test_with_a_spec(target, spec, saying):
    result = saving(target, spec)
    assert result.status == "failed"
    assert saying in result.message


@pytest.mark.parametrize(
    ("target", "arguments", "saying"),
    [
        (wrong_layers.ForgetfulConfig, None, "`epsilon` is 1e-06"),
        (forgetful.DropoutWithoutSharedAxes, "rate=0.5", "shared_axes"),
        (forgetful.ConvWithoutOneConstraint, "filters=2, kernel_size=1", "pointwise_constraint"),
        (forgetful.ScalesWithoutMode, None, "with mode='divide': Output 0"),
        (forgetful.ScalesWithoutFactor, None, "with factor=0.25: Output 0"),
        (forgetful.CannotStoreARegularizer, None, "AttributeError"),
    ],
)
def test_without_a_spec_options_that_were_not_given_are_tried(target, arguments, saying):
    result = saving(target, arguments=arguments)
    assert result.status == "failed"
    assert saying in result.message


@pytest.mark.parametrize(
    ("target", "arguments"),
    [(forgetful.Scales, None), (keras.layers.Dense, "units=2"), (keras.layers.Normalization, None)],
)
def test_right_layers_pass(target, arguments):
    result = saving(target, arguments=arguments)
    assert result.status == "passed", result.message


def test_a_class_that_passes_everything_on_has_its_parents_options():
    class Passes(keras.layers.Conv1D):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    assert defaults_of(Passes)["padding"] == "valid"
    assert "same" in guesses(Passes, "padding", "valid")
