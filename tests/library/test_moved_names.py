"""A private name that Keras or TensorFlow moves stops the feature that needs it, and no other."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import layers_lib as ll

# Every private module that the package names is hidden while it is imported.
IMPORT = """
import importlib, keras
found = importlib.import_module
def missing(name, package=None):
    if name.startswith(("keras.src", "tensorflow.python")):
        raise ModuleNotFoundError(name)
    return found(name, package)
importlib.import_module = missing
import layers_lib as ll
importlib.import_module = found
del keras.src.models.functional.Functional
assert ll.Conv(1, 1)(keras.ops.ones((1, 2, 3))).shape == (1, 2, 1)
ll.memory.model.RecomputedModel(None, None)
"""


@pytest.mark.slow
def test_the_package_imports_without_any():
    run = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert "needs the private name `keras.src.models.functional.Functional`" in run.stderr


@pytest.mark.parametrize(
    "name",
    [
        "tensorflow.python.framework.op_callbacks.add_op_callback",
        "keras.src.backend.common.variables.initialize_all_variables",
    ],
)
def test_only_recomputation_fails(name, monkeypatch):
    x, norm = tf.Variable([[1.0, 3.0]]), ll.LayerNorm()
    norm.build(x.shape)
    module, _, attribute = name.rpartition(".")
    monkeypatch.delattr(sys.modules[module], attribute)
    with tf.GradientTape() as tape:
        y = norm(x)
        message = f"`{name}`, which is not in Keras {keras.__version__}.*pip install"
        with pytest.raises(RuntimeError, match=message):
            ll.Recompute(norm)(x)
    np.testing.assert_allclose(tape.gradient(y, norm.gamma), [-1, 1], atol=1e-3)
