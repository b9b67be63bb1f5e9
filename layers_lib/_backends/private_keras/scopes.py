"""What the scopes that Keras has opened say of the caller."""

import contextlib
from collections.abc import Iterator

from layers_lib._backends.private_keras.calls import global_state, keras_globals


def in_compiled_loss() -> bool:
    """Whether the running code was called for the `loss` argument of `compile`."""
    scopes = global_state.get_global_attribute("name_scope_stack") or ()
    return any(scope.name == "compile_loss" for scope in scopes)


@contextlib.contextmanager
def callers_autocast() -> Iterator[bool]:
    """In a layer with `autocast=False`, goes back to how its caller read weights.

    Such a layer reads them in its compute dtype if no layer around it has mixed precision, and
    otherwise in their own.

    Yields:
        Whether a layer around it has.
    """
    scope = global_state.get_global_attribute("autocast_scope")
    enclosed = scope is not None and scope.dtype is None
    with keras_globals(autocast_scope=scope if enclosed else None):
        yield enclosed
