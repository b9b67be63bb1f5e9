"""`GradientMonitor` and `find_nonfinite` on JAX and PyTorch."""

import keras
import numpy as np
import pytest
from hand_loop import assert_same, normal
from keras import layers, ops
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

import layers_lib as ll


def written(folder, tag):
    events = (
        event for path in sorted(folder.iterdir()) for event in EventFileLoader(str(path)).Load()
    )
    return {e.step: make_ndarray(v.tensor) for e in events for v in e.summary.value if v.tag == tag}


@pytest.mark.parametrize("scaled", [False, True])
def test_the_monitor_reads_the_step_that_is_taken(scaled, tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Dropout(0.5), layers.Dense(2)])
    optimizer = keras.optimizers.SGD(1.0)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer, "mse")
    flat = lambda: np.concatenate([w.ravel() for w in model.get_weights()])  # noqa: E731
    monitor, norms = ll.GradientMonitor(tmp_path, update_freq=2), {}
    for step in range(1, 5):
        before = flat()
        model.fit(normal(4, 3, seed=step), normal(4, 2), callbacks=[monitor], verbose=0)
        norms[step] = np.linalg.norm(flat() - before)
    found = written(tmp_path, "global_gradient_norm")
    assert list(found) == [2, 4]
    assert_same(found.values(), [norms[2], norms[4]], 1e-4)


def test_the_monitor_in_a_loop_of_several_steps(tmp_path):
    def fit(*callbacks):
        model = keras.Sequential([keras.Input((3,)), layers.Dense(2, kernel_initializer="ones")])
        model.compile("sgd", "mse", steps_per_execution=2)
        model.fit(normal(8, 3), normal(8, 2), 2, 2, 0, list(callbacks), shuffle=False)
        return model

    model = fit(ll.GradientMonitor(tmp_path))
    assert_same(model.get_weights(), fit().get_weights())
    assert list(written(tmp_path, "global_gradient_norm")) == [0, 1]
    ll.GradientMonitor(tmp_path).log([ops.ones((3, 2)), None], model.weights, 7)
    assert_same([written(tmp_path, "global_gradient_norm")[7]], [6**0.5])


@pytest.mark.parametrize("wrap", [lambda layer: layer, ll.Recompute])
@pytest.mark.parametrize(("op", "stage"), [(ops.log, "output"), (ops.sqrt, "gradient")])
def test_find_nonfinite(op, stage, wrap):
    block = keras.Sequential([layers.ReLU(), layers.Lambda(op, name="bad")], name="block")
    norm = layers.BatchNormalization()
    model = keras.Sequential([keras.Input((2,)), norm, wrap(block), layers.Dense(1)], name="net")
    model.compile("sgd", "mse")
    before = model.get_weights()
    finding = ll.find_nonfinite(model, normal(4, 2), normal(4, 1))
    assert (finding.name, finding.stage) == ("net/block/bad", stage)
    assert finding.health.infinite > 0
    assert_same(model.get_weights(), before, 0)
    assert ll.find_nonfinite(norm, normal(4, 2)) is None
