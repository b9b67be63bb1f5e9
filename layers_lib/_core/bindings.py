"""The Python names and attributes that a block read, put back while it runs again."""

import contextlib
import functools
import numbers
import types
from collections.abc import Iterator, MutableMapping
from typing import Any

import keras

from layers_lib._backends.private_keras.calls import on_layer_calls

_UNBOUND = object()
_MOST_ITEMS = 256  # A longer list or dict is data, which would be slow to go through.
_LIBRARIES = ("keras", "layers_lib", "tensorflow", "torch")  # Nobody rebinds their globals.


class _Cell:
    """A variable that functions close over."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def read(self) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return _UNBOUND

    def write(self, value: Any) -> None:
        if value is _UNBOUND:
            del self._cell.cell_contents
        else:
            self._cell.cell_contents = value


class _Entry:
    """A global variable, an attribute or a value in a dict."""

    def __init__(self, namespace: MutableMapping[Any, Any], name: Any) -> None:
        self._namespace, self._name = namespace, name

    def read(self) -> Any:
        return self._namespace.get(self._name, _UNBOUND)

    def write(self, value: Any) -> None:
        if value is _UNBOUND:
            del self._namespace[self._name]
        else:
            self._namespace[self._name] = value


class _Item:
    """One place in a list."""

    def __init__(self, items: list[Any], index: int) -> None:
        self._items, self._index = items, index

    def read(self) -> Any:
        return self._items[self._index] if self._index < len(self._items) else _UNBOUND

    def write(self, value: Any) -> None:
        if self._index < len(self._items):
            self._items[self._index] = value


class Bindings:
    """What a block's closure variables and globals, and its layers' attributes, were bound to.

    Of any other object that they name, such as a config or a short list or dict, the numbers and
    strings are noted. A name that the block rebinds itself, such as a counter's, is left alone, and
    so is the length of a list. If either changes what the block computes, the digests show it.
    """

    def __init__(self) -> None:
        self._values: list[tuple[_Cell | _Entry | _Item, Any]] = []
        self._seen: set[int] = set()

    @contextlib.contextmanager
    def noting(self, *callables: Any) -> Iterator[None]:
        """Notes the bindings of `callables`, and of each layer that the enclosed code calls."""
        for each in callables:
            self._visit(each)
        with on_layer_calls(self._visit):
            yield
        self._values = [(place, value) for place, value in self._values if place.read() is value]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Puts the noted bindings in force."""
        with contextlib.ExitStack() as undo:
            for place, value in self._values:
                if (now := place.read()) is not value:
                    undo.callback(place.write, now)
                    place.write(value)
            yield

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.MethodType):
            self._visit(value.__self__)
            self._visit(value.__func__)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._visit(part)
        elif id(value) not in self._seen and (_is_short(value) or hasattr(value, "__dict__")):
            self._seen.add(id(value))
            for place in _places(value):
                if (bound := place.read()) is not _UNBOUND:
                    self._values.append((place, bound))
                    # A layer's sublayers are visited only if they run.
                    if not (isinstance(value, keras.Layer) and isinstance(bound, keras.Layer)):
                        self._visit(bound)


def _is_short(value: Any) -> bool:
    return isinstance(value, list | dict) and len(value) <= _MOST_ITEMS


def _is_noted(value: Any) -> bool:
    return isinstance(value, numbers.Number | str) or _is_short(value)


def _places(owner: Any) -> Iterator[_Cell | _Entry | _Item]:
    if isinstance(owner, list | dict):
        keys = owner if isinstance(owner, dict) else range(len(owner))
        place: Any = _Entry if isinstance(owner, dict) else _Item
        yield from [place(owner, key) for key in keys if _is_short(owner) and _is_noted(owner[key])]
    elif isinstance(owner, types.FunctionType):
        yield from map(_Cell, owner.__closure__ or ())
        if owner.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield from (_Entry(owner.__globals__, name) for name in _names(owner.__code__))
    elif type(vars(owner)) is dict and not isinstance(owner, types.ModuleType):
        is_layer = isinstance(owner, keras.Layer)
        for name, value in list(vars(owner).items()):
            # What is private and no plain value is a framework's bookkeeping.
            is_public, is_plain = name[0] != "_", isinstance(value, int | float | str)
            if (is_public or is_plain) if is_layer else (is_public and _is_noted(value)):
                yield _Entry(vars(owner), name)


def _names(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))
