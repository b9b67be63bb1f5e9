"""Recomputation on tapes and graphs, built on `recording.Recording`: one call, which can run again.

- `state` serves Keras variables from snapshots, and the core's `bindings` puts back the Python
  names that have changed since. Together they give a replay the world of the first pass.
- `activity` watches a pass's ops and, with `digests`, sums up what it computed. A replay that
  computed anything else is refused, by `refusals`.
- `structures` finds the tensors in arguments and outputs, and `gradients` ties them to a replay.
"""

from layers_lib._backends.tensorflow.recomputation.footprint import footprint
from layers_lib._backends.tensorflow.recomputation.inversion import coarsest_product, reversibly
from layers_lib._backends.tensorflow.recomputation.recording import (
    call_recomputed,
    needs_no_gradient,
)

__all__ = ["call_recomputed", "coarsest_product", "footprint", "needs_no_gradient", "reversibly"]
