"""The gradient checker reproduces a network's known gradients, and notices a small error."""

import numpy as np
import plain_layers
import pytest
import tensorflow as tf

from layers_conform.cases import derivatives
from layers_conform.cases.drawing import cases
from layers_conform.cases.search import Search
from layers_conform.reading.catalogue import load_specs

NETWORK = {
    "x": [[2.0250376117435733, 18.7039690333509], [25.755929376845543, 35.32123856353882]],
    "w1": [[-0.6815056734344778, -0.547995469029023], [0.18205115397801463, -0.5903723633735871]],
    "b1": [0.0, 0.0],
    "w2": [[-0.4856882029022902], [-0.3768385359240648]],
    "b2": [0.0],
    "t": [[0.0], [1.0]],
}
GRADIENTS = {
    "w1": [[-0.02488145, -0.01930516], [-0.22981392, -0.17830934]],
    "b1": [-0.01228691, -0.00953324],
    "w2": [[0.05122842], [-0.30742091]],
    "b2": [0.02529793],
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_reproduces_known_gradients(name):
    strategy = cases(load_specs("sample_specs")["two_layer_loss"], {}, seed=0)
    (case,) = Search(strategy, seed=0, size=1).varied(1, lambda _: True)
    case = case.with_values({key: np.array(value) for key, value in NETWORK.items()})
    shape = np.shape(GRADIENTS[name])
    ways = np.eye(np.prod(shape)).reshape(-1, *shape)
    slopes = [derivatives.slope(case, None, [np.ones(())], name, way, 1e-6).value for way in ways]
    np.testing.assert_allclose(np.reshape(slopes, shape), GRADIENTS[name], atol=1e-8, rtol=0)


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.002, "failed")])
def test_notices_a_fifth_of_a_percent(judge, factor, status):
    def target(x, w1, b1, w2, b2, t):
        b2 = b2 * factor + tf.stop_gradient(b2 * (1 - factor))
        return plain_layers.two_layer_loss(x, w1, b1, w2, b2, t)

    assert judge("two_layer_loss", "gradients", target).status == status


def test_a_kink_is_reported_as_uncertain():
    assert derivatives.derivative(abs, 1e-6, 1e-16).uncertainty > 1
    assert derivatives.derivative(lambda t: t * t + t, 1e-6, 1e-16).uncertainty < 1e-8
