"""Keras's record of the layers that a saved model holds in several places."""

import functools
from typing import Any

from layers_lib._private.lookup import Module

global_state = Module("keras.src.backend.common.global_state")
serialization_lib = Module("keras.src.saving.serialization_lib")


def keep_shared(layer: Any) -> None:
    """Makes `layer` load as one object, however deeply a saved model nests its several holders.

    Keras gives a layer an id when it meets it a second time, and writes that into the first
    config, which by then its parent has copied. So the first meeting is made to count as a second.
    """
    if "get_config" not in vars(layer):
        layer.get_config = functools.partial(_config_of_shared, layer)


def _config_of_shared(layer: Any) -> Any:
    serialization_lib.record_object_after_serialization(layer, {"module": None})
    return type(layer).get_config(layer)


def is_saving_or_loading() -> bool:
    """Whether Keras is keeping track of shared layers, as it does only for `.keras` files."""
    return global_state.get_global_attribute("shared_objects/id_to_obj_map") is not None
