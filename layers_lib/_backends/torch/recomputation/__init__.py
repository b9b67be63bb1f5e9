"""Recomputation through saved-tensor hooks. Autograd's graph is that of the plain block.

Only the tensors that the graph saves are given up. `recording` runs the block again when the first
of them is needed, in the `world` of the first pass. `trail` sums up how each was computed, and a
saved tensor is replaced only by one that was computed in the same way.
"""

from layers_lib._backends.torch.recomputation.footprint import footprint
from layers_lib._backends.torch.recomputation.inversion import coarsest_product, reversibly
from layers_lib._backends.torch.recomputation.recording import call_recomputed, needs_no_gradient

__all__ = ["call_recomputed", "coarsest_product", "footprint", "needs_no_gradient", "reversibly"]
