"""The library against its specs. `make conform` runs the quick profile, so these are all slow."""

import os

import pytest

from layers_conform import conformance_test
from layers_conform.checks import CHECKS
from layers_conform.reading.catalogue import find_definitions

pytestmark = pytest.mark.slow

# One of each core family, and a loss with masks.
CORE = (
    "LayerNorm",
    "Conv",
    "ShakeShake",
    "discretized_mix_logistic_loss",
    "recompute_grad",
    "CrossEntropyLoss",
)
# These trace or convert a target many times, which takes most of the full profile's time.
COSTLY = ("second_order", "large_inputs", "shapes", "litert", "replicas")

if os.environ.get("CONFORMANCE_PROFILE") == "ci":
    test_core = conformance_test(CORE)
    test_the_rest = conformance_test(
        [name for name in find_definitions() if name not in CORE],
        checks=[n for n, check in CHECKS.items() if n not in COSTLY and not check.by_name_only],
        profile="quick",
    )
else:
    test_library = conformance_test()
