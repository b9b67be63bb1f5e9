"""The gradient checker reproduces a network's known gradients, and notices a small error."""

import numpy as np
import plain_layers
import pytest
import tensorflow as tf
from two_layer_network import GRADIENTS, NETWORK

from layers_conform.cases import derivatives
from layers_conform.cases.drawing import cases
from layers_conform.cases.search import Search
from layers_conform.reading.catalogue import load_specs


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
