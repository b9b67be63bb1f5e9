"""Every use of private TensorFlow or Keras API. `tests/library/test_private.py` pins each one.

Nothing here is looked up until it is used, so a name that has moved stops only what needs it.
"""

# ruff: noqa: F401
from layers_lib._private.attachments import (
    get_logits,
    get_mask,
    mark_lower_is_better,
    set_logits,
    set_mask,
)
from layers_lib._private.calls import (
    CallContext,
    autocast_to,
    backing_variable,
    forget_loss,
    in_build,
    in_symbolic_scope,
    initialize_new_variables,
    layer_adding_loss,
    losses_kept,
    on_layer_calls,
    write_through,
)
from layers_lib._private.files import (
    fresh_sharing_scope,
    give_shared_id,
    is_deserialized,
    is_saving_legacy_h5,
    model_being_saved,
    shared_ids,
    sublayers,
)
from layers_lib._private.graphs import (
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
from layers_lib._private.models import (
    GraphModel,
    build_for_call,
    call_off_graph,
    copy_of_lambda,
    functional_graph,
    graph_nodes,
    node_arguments,
    parts,
    saved_kind,
)
from layers_lib._private.scopes import callers_autocast, in_compiled_loss
from layers_lib._private.sharing import is_saving_or_loading, keep_shared
from layers_lib._private.tapes import (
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
from layers_lib._private.turns import own_results_kept
