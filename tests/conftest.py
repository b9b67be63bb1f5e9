"""`backends` runs with KERAS_BACKEND=jax or torch, `transformer` with any, the rest without."""

import os
import shutil
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Or PyTorch spins while other tests wait.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Or JAX's libtpu looks for a cloud.

if os.environ.setdefault("KERAS_BACKEND", "tensorflow") == "tensorflow":
    import tensorflow as tf

    collect_ignore = ["backends"]
    # Must precede TensorFlow's first op. Replica tests use "CPU:0" and "CPU:1".
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
else:
    collect_ignore = list({*os.listdir(Path(__file__).parent)} - {"backends", "transformer"})
    sys.modules["tensorflow"] = None  # As if it were not installed.

import keras
import pytest

keras.config.set_image_data_format("channels_last")  # Whatever keras.json says.


def pytest_addoption(parser):
    parser.addoption(
        "--t2t-recordings",
        type=Path,
        default=Path(__file__).parent / "t2t/recordings",
        help="A folder with the cases.json and arrays.npz that the parity test replays.",
    )


@pytest.fixture(autouse=True)
def _seeded_float32():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def require():
    """`require(found, install_command)` skips without a system package, but never in CI."""

    def check(found, install_command):
        if not found:
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"needs: {install_command}")

    return check


@pytest.fixture
def tab(require):
    """A page of a real browser."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "apt-get install chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Chromium looks up its maker's hosts at every start, unless no name resolves.
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline).new_page()


@pytest.fixture
def mirrored():
    """Two replicas, without collectives: those of two strategies in one process can clash."""
    from layers_conform.frameworks.tensorflow.environment import mirrored_strategy

    return mirrored_strategy()
