"""TensorFlow. `private/` holds every use of its private API.

Most tuned kernels are built on `derived`, which keeps higher orders and forward mode right beside a
hand-derived gradient, and on `blockwise`, which runs rows through XLA from outside it.
"""

from layers_lib._backends.tensorflow.private import forward_mode

forward_mode.add_missing_rules()
