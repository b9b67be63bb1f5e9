"""The library against its specs, on JAX or PyTorch."""

import os

import keras

from layers_conform import conformance_test

PROFILE = os.environ.get("CONFORMANCE_PROFILE")

if PROFILE != "ci":
    test_library = conformance_test(profile=PROFILE or "quick")
elif keras.backend.backend() == "torch":  # Its `execution` is mostly `torch.compile`.
    CHECKS = "examples,raises,gradients"
    test_library = conformance_test(checks=CHECKS, profile="quick")
else:  # JAX compiles each case, so these are a few specs with code of its own.
    SPECS = "GroupNorm,ShakeDrop,discretized_mix_logistic_loss"
    test_library = conformance_test(SPECS, checks="gradients", profile="quick")
