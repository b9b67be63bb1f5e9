import keras
import pytest


@pytest.fixture(autouse=True)
def _in_haste():
    """These tests run op by op, and JAX would spend minutes optimizing each."""
    if keras.backend.backend() != "jax":
        yield
        return
    from layers_conform.frameworks.jax.haste import in_haste

    with in_haste(True):
        yield
