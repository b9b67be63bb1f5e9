"""Keeps a layer one object, when a config holds it in several places and is made into layers again.

Keras does this by ids in the configs, but only in `.keras` files, and loses the id of a nested
layer. Our holders go through `held_configs` and `held_layers`, which mend both.
"""

import collections
import contextlib
import copy
import functools
import uuid
from collections.abc import Iterator
from typing import Any

import keras

from layers_lib._backends.private_keras.lookup import Module, attribute

global_state = Module("keras.src.backend.common.global_state")
serialization_lib = Module("keras.src.saving.serialization_lib")

_MET = "shared_objects/id_to_config_map"
_LOADED = "shared_objects/id_to_obj_map"
_ID = "shared_object_id"
_HAS_OWN_IDS = "has_shared_layers"

Config = dict[str, Any]


def keep_shared(layer: Any) -> None:
    """Gives `layer` its id in a file even where Keras meets it before any holder of ours."""
    if "get_config" not in vars(layer):
        marking = functools.partial(_config_of_shared, layer)
        # Keras writes a config for a layer with none only if it sees its own `get_config` there.
        layer.get_config = functools.update_wrapper(marking, layer.get_config, assigned=())


def _config_of_shared(layer: Any) -> Any:
    _count_as_met(layer)
    return type(layer).get_config(layer)


def _count_as_met(layer: Any) -> None:
    """Keras writes the id at the second meeting, when the first config has long been copied."""
    serialization_lib.record_object_after_serialization(layer, {"module": None})


def is_saving_or_loading() -> bool:
    """Whether Keras is keeping track of a whole model's shared layers, as it does for files."""
    return type(global_state.get_global_attribute(_LOADED)) is dict


def held_configs(**held: Any) -> Config:
    """Returns a holder's config entries for these layers, or nested lists of layers."""
    inside = [
        part
        for layer in keras.tree.flatten(held)
        for part in attribute(layer, "_flatten_layers")()
        if not isinstance(part, keras.layers.InputLayer)
    ]
    if global_state.get_global_attribute(_MET) is not None:
        for layer in inside:
            if layer.weights or not layer.built:  # A needless tie could rewire the graph around us.
                _count_as_met(layer)
        return dict(keras.saving.serialize_keras_object(held))
    with _table(_MET, {}):
        for layer in inside:
            _count_as_met(layer)
        return _with_own_ids(keras.saving.serialize_keras_object(held), inside)


def _with_own_ids(config: Config, layers: list[Any]) -> Config:
    """Numbers the repeated layers from 0 and drops other ids, so equal layers get equal configs."""
    marked = [entry for entry in _dicts(config) if _ID in entry]
    counts, known = collections.Counter(entry[_ID] for entry in marked), set(map(id, layers))
    repeated = [key for key, count in counts.items() if count > 1 and key in known]
    for entry in marked:
        if (key := entry.pop(_ID)) in repeated:
            entry[_ID] = repeated.index(key)
    return config | {_HAS_OWN_IDS: True} if repeated else config


class _OwnTable(dict[Any, Any]):
    """The layers that one `from_config` has made, as opposed to those of a file."""


def held_layers(config: Config, name: str) -> Config:
    """Returns a holder's constructor arguments: `config`, with its entry `name` as layers."""
    arguments = dict(config)
    has_own_ids = arguments.pop(_HAS_OWN_IDS, False)
    with _table(_LOADED, _OwnTable()) if has_own_ids else contextlib.nullcontext():
        held = _with_graphs_loaded(config[name]) if _has_ties(config[name]) else config[name]
        return arguments | {name: keras.saving.deserialize_keras_object(held)}


def _has_ties(config: Any) -> bool:
    loaded = global_state.get_global_attribute(_LOADED)
    ids = [entry[_ID] for entry in _dicts(config) if _ID in entry]
    return loaded is not None and len(set(ids) - loaded.keys()) < len(ids)


def _with_graphs_loaded(config: Any) -> Any:
    """Loads the functional models in `config`, and returns a copy that refers to them by id.

    A stored graph numbers a layer's calls from 0, but Keras looks them up among all its calls,
    those of earlier graphs included.
    """
    config, load = copy.deepcopy(config), keras.saving.deserialize_keras_object
    for entry in list(_dicts(config)):
        graph = entry.get("config")
        if isinstance(graph, dict) and {"layers", "output_layers"} <= graph.keys():
            for layer in graph["layers"]:
                if _ID in layer and layer["inbound_nodes"]:
                    earlier = len(attribute(load(layer), "_inbound_nodes"))
                    calls = [each["inbound_nodes"] for each in graph["layers"]]
                    _renumber([calls, graph["output_layers"]], layer["name"], earlier)
            entry.setdefault(_ID, uuid.uuid4().hex)
            load(entry)
    return config


def _renumber(value: Any, name: str, earlier: int) -> None:
    """Adds `earlier` to the call in each `[name, call, output]` within `value`."""
    if isinstance(value, list) and list(map(type, value)) == [str, int, int]:
        value[1] += earlier if value[0] == name else 0
    for child in _children(value):
        _renumber(child, name, earlier)


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def _dicts(value: Any) -> Iterator[Config]:
    """Yields the dicts within `value`, the inner ones first."""
    for child in _children(value):
        yield from _dicts(child)
    if isinstance(value, dict):
        yield value


@contextlib.contextmanager
def _table(name: str, table: dict[Any, Any]) -> Iterator[None]:
    before = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, table)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, before)
