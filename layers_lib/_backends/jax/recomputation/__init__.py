"""Recomputation by tracing. Python runs once, so a replay cannot differ from the first pass.

- `effects` turns all that a block leaves behind into results of its trace, and puts them back.
- `recording` evaluates the trace again for its gradient, and `inversion` runs traces backwards.
- `ordering` keeps the compiler from undoing either.
"""

from layers_lib._backends.jax.recomputation.footprint import footprint
from layers_lib._backends.jax.recomputation.inversion import coarsest_product, reversibly
from layers_lib._backends.jax.recomputation.recording import call_recomputed, needs_no_gradient

__all__ = ["call_recomputed", "coarsest_product", "footprint", "needs_no_gradient", "reversibly"]
