"""Every use of TensorFlow's private API. `tests/library/test_private.py` pins each one."""

# ruff: noqa: F401

from layers_lib._backends.tensorflow.private.graphs import (
    captures,
    converted_like_caller,
    eager_device_scope,
    enclosing_graph,
    function_definition,
    in_xla_context,
    is_stateful_op,
    on_eager_ops,
    variable_dtype,
)
from layers_lib._backends.tensorflow.private.tapes import (
    any_tape,
    captured,
    erase_from_tapes,
    gradient_order,
    has_tangent,
    is_recorded,
    next_serial,
    record_as_copy,
    serial,
    stop_recording,
    variable_watcher,
)
from layers_lib._backends.tensorflow.private.turns import own_results_kept
