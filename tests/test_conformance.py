"""The library against its specs. `make conform` runs the quick profile, so these are all slow."""

import os

import pytest

from layers_conform import conformance_test
from layers_conform.reading.catalogue import find_definitions

pytestmark = pytest.mark.slow

CORE = ("LayerNorm", "ShakeShake", "discretized_mix_logistic_loss", "recompute_grad")
# `make test-install` runs `examples`, `weights`, `reference` and `laws` on every spec.
FOR_THE_REST = ("signature", "raises", "gradients", "execution", "masks", "decoding", "ragged")

if os.environ.get("CONFORMANCE_PROFILE") == "ci":
    test_core = conformance_test(CORE)
    test_the_rest = conformance_test(
        [name for name in find_definitions() if name not in CORE],
        checks=FOR_THE_REST,
        profile="quick",
    )
else:
    test_library = conformance_test()
