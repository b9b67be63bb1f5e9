"""Training in less memory, with the same gradients.

Every public name is built on `_recording.Recording`: one call of a block, which can run again.

- `_state` serves Keras variables from snapshots, and `_bindings` puts back the Python names and
  attributes that have changed since. Together they give a replay the world of the first pass.
- `_activity` watches a pass's ops and, with `_digests`, sums up what it computed. A replay that
  computed anything else is refused, by `_refusals`.
- `_structures` finds the tensors in arguments and outputs, and `_gradients` ties them to a replay.
"""

from layers_lib.memory._function import recompute_grad
from layers_lib.memory._model import recompute_model
from layers_lib.memory._reversible import ReversibleStack
from layers_lib.memory._stack import RecomputeStack
from layers_lib.memory._wrapper import Recompute

__all__ = ["Recompute", "RecomputeStack", "ReversibleStack", "recompute_grad", "recompute_model"]
