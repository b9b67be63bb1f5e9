"""Finds private names when they are used, and says what to do if one has moved."""

import importlib
import sys
from typing import Any

import keras

_TESTED = {"tensorflow": "2.22.0", "jax": "0.10.2", "torch": "2.13.0"}


class MovedError(RuntimeError):
    """A private name is gone. Not an `AttributeError`, which `hasattr` and Keras would swallow."""

    def __str__(self) -> str:
        framework = sys.modules[keras.backend.backend()]
        name = framework.__name__
        return (
            f"This feature of layers_lib needs the private name `{self.args[0]}`, which is not in "
            f"Keras {keras.__version__} with {name} {framework.__version__}. Upgrade layers_lib, "
            "or install versions that it is tested on: "
            f"pip install keras==3.16.0 {name}=={_TESTED[name]}"
        )


class Module:
    """A private module, imported when one of its names is read."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python and its tools probe for these.
            raise AttributeError(name)
        try:
            return getattr(importlib.import_module(self._path), name)
        except (ImportError, AttributeError) as error:
            raise MovedError(f"{self._path}.{name}") from error


def attribute(owner: Any, name: str) -> Any:
    """Returns a private attribute of a Keras or TensorFlow object."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise MovedError(f"{type(owner).__name__}.{name}") from error


def base_class(module: Module, name: str) -> Any:
    """Returns a private class to derive from or, if it has moved, one that cannot be made."""
    try:
        return getattr(module, name)
    except MovedError:
        return type(name, (keras.Model,), {"__new__": lambda *_, **__: getattr(module, name)})
