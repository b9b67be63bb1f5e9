"""What Keras knows, and does not tell a layer, while it writes or reads a whole model."""

import sys
from typing import Any

import keras

from layers_lib._backends.private_keras.calls import global_state, keras_globals
from layers_lib._backends.private_keras.lookup import Module, attribute
from layers_lib._backends.private_keras.sharing import (
    _ID,
    _LOADED,
    _MET,
    _count_as_met,
    _dicts,
    serialization_lib,
)

api_export = Module("keras.src.api_export")
saving_lib = Module("keras.src.saving.saving_lib")


def model_being_saved() -> Any:
    """Returns what is being written to a `.keras` file or pickled, or `None`."""
    frame: Any = sys._getframe()
    code = saving_lib._serialize_model_as_json.__code__
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["model"]


def is_saving_legacy_h5() -> bool:
    """Whether a whole model is being written to an `.h5` file, which shares no nested layers."""
    return bool(global_state.get_global_attribute("use_legacy_config"))


def store_as(own: type, public: type) -> None:
    """Makes configs name the class `own` as they name one of Keras's public classes."""
    api_export.REGISTERED_OBJS_TO_NAMES.setdefault(own, api_export.get_name_from_symbol(public))


def fresh_sharing_scope() -> Any:
    """Returns a context in which Keras shares layers as for a file, apart from any other."""
    return keras_globals(**{_MET: {}, _LOADED: {}})


def give_shared_id(layer: Any) -> None:
    """Puts `id(layer)` in its later configs, and in its first if no parent has copied that yet."""
    _count_as_met(layer)


def shared_ids(config: Any) -> set[int]:
    """Returns the ids of the shared objects anywhere in `config`."""
    return {entry[_ID] for entry in _dicts(config) if _ID in entry}


def is_deserialized(config: Any) -> bool:
    """Whether `config` stands for a shared object that has already been made."""
    return serialization_lib.get_shared_object(config.get(_ID)) is not None


def sublayers(layer: Any) -> list[Any]:
    """Returns the layers that `layer` holds itself, in the order in which it got them."""
    held = attribute(layer, "_layers")
    return [each for each in held if not isinstance(each, keras.layers.InputLayer)]
