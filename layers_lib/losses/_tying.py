"""Keeps a head and its embedding one object in every copy of a model.

In a file, Keras shares the layers that are in the config. An embedding that a backbone makes for
itself is not. So the head stores the backbone, which is shared, and the path from there.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from layers_lib._backends.private_keras.files import (
    fresh_sharing_scope,
    give_shared_id,
    is_deserialized,
    is_saving_legacy_h5,
    model_being_saved,
    shared_ids,
    sublayers,
)
from layers_lib._backends.private_keras.models import parts
from layers_lib._backends.private_keras.sharing import is_saving_or_loading

Config = dict[str, Any]

# During a rehearsal of saving: what each head stores.
_rehearsed: contextvars.ContextVar[Callable[[Any], Config] | None] = contextvars.ContextVar(
    "rehearsed", default=None
)


def tie_config(head: Any, kind: type) -> Config:
    """Returns the config entries that lead to the embedding. Every head is a `kind`."""
    if head.embedding is None:
        return {"embedding": None}
    if (stored_by := _rehearsed.get()) is not None:
        return stored_by(head)
    if is_saving_legacy_h5():
        raise ValueError(
            f"An `.h5` file cannot keep {head.name!r} tied to its `embedding`. Save the model as "
            "`.keras`, or only its weights as `.weights.h5`."
        )
    model = model_being_saved()
    owner, path = (head.embedding, []) if model is None else _owner(model, head, kind)
    give_shared_id(owner)
    config = {"embedding": keras.saving.serialize_keras_object(owner)}
    return config | {"embedding_path": path} if path else config


def tied_embedding(stored: Any, path: list[str | int]) -> Any:
    """Returns the embedding that `tie_config` described, as the rest of the model has it."""
    if not isinstance(stored, dict):
        return stored
    if not (is_saving_or_loading() or is_deserialized(stored)):
        raise ValueError(
            "A clone, a config or JSON cannot keep a CrossEntropyHead tied to its `embedding`, "
            "because Keras copies their layers one at a time. Use `copy.deepcopy(model)`, or "
            "`model.save` and `load_model`. To copy only the head, put the layer to tie it to in "
            "its config: `CrossEntropyHead.from_config(config | {'embedding': layer})`."
        )
    is_copy = not (path or is_deserialized(stored))
    layer = keras.saving.deserialize_keras_object(stored)
    if is_copy:
        layer.load_own_variables = functools.partial(_load_unless_untied, layer)
    try:
        return _at(layer, path)
    except (AttributeError, IndexError):  # It is made in `build`, which Keras leaves for last.
        layer.build_from_config(stored.get("build_config"))
        return _at(layer, path)


def _load_unless_untied(embedding: Any, store: Any) -> None:
    """A file has an embedding's weights once, so they are missing for a second copy of it."""
    if not store.keys():
        raise ValueError(
            "This file does not say which of its layers holds the head's `embedding`. Create the "
            "model in code, call `model.load_weights` on this file, and save the model again."
        )
    type(embedding).load_own_variables(embedding, store)


def _owner(model: Any, head: Any, kind: type) -> tuple[Any, list[str | int]]:
    """Returns the innermost layer around the embedding that a file shares, and the path from it."""
    embedding = head.embedding
    chains = [chain for chain in _chains(model, embedding) if not isinstance(chain[-2], kind)]
    if not chains:
        return embedding, []
    tails = sorted((chain[i:] for chain in chains for i in range(len(chain))), key=len)
    tails = [tail for tail in tails if not any(_chains(tail[0], head))]

    def only_ids(each: Any) -> Config:
        for tail in tails if each is head else ():
            give_shared_id(tail[0])
        return {"embedding": None}

    shared = shared_ids(_rehearse(only_ids, keras.saving.serialize_keras_object, model))
    for tail in tails:
        if id(tail[0]) in shared:
            return tail[0], list(map(_step, tail, tail[1:]))
    if not _is_taken_from_head(model):
        raise ValueError(
            f"After loading, {head.name!r} would no longer be tied to its `embedding`, which "
            f"{chains[0][-2].name!r} makes for itself. Create the head in the constructor that "
            "creates the embedding, or let `get_config` pass both the head and the layer that "
            "holds the embedding through `keras.saving.serialize_keras_object`."
        )
    return embedding, []


def _is_taken_from_head(model: Any) -> bool:
    """Whether those who hold the embedding get it from the head. Only a trial load can tell."""

    def plain(each: Any) -> Config:
        return {"embedding": keras.saving.serialize_keras_object(each.embedding)}

    def count(layer: Any) -> int:
        return sum(isinstance(part, keras.layers.Embedding) for part in parts(layer))

    config = _rehearse(plain, keras.saving.serialize_keras_object, model)
    classes = {type(part).__name__: type(part) for part in parts(model)}
    load = keras.saving.deserialize_keras_object
    return count(_rehearse(plain, load, config | {"compile_config": None}, classes)) == count(model)


def _rehearse(stored_by: Callable[[Any], Config], action: Callable[..., Any], *args: Any) -> Any:
    token = _rehearsed.set(stored_by)
    try:
        with fresh_sharing_scope():
            return action(*args)
    finally:
        _rehearsed.reset(token)


def _chains(layer: Any, target: Any) -> Iterator[list[Any]]:
    """Yields each list of layers from `layer` to `target` in which one holds the next."""
    if layer is target:
        yield [layer]
        return
    for inner in sublayers(layer):
        yield from ([layer, *chain] for chain in _chains(inner, target))


def _step(outer: Any, inner: Any) -> str | int:
    held = vars(outer) | vars(outer).get("_modules", {})  # PyTorch keeps layers apart.
    names = [name for name, value in held.items() if value is inner]
    return names[0] if names else sublayers(outer).index(inner)


def _at(layer: Any, path: list[str | int]) -> Any:
    for step in path:
        layer = getattr(layer, step) if isinstance(step, str) else sublayers(layer)[step]
    return layer
