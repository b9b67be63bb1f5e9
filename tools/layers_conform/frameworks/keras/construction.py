"""Makes Keras objects from a case's options, under Keras's settings."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from layers_conform.reading.catalogue import spec_of
from layers_conform.targets import Adapter, own_target, resolve
from layers_specs import Layer


@contextlib.contextmanager
def global_policy(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


@contextlib.contextmanager
def image_data_format(name: str) -> Iterator[None]:
    previous = keras.config.image_data_format()
    keras.config.set_image_data_format(name)
    try:
        yield
    finally:
        keras.config.set_image_data_format(previous)


def construct(target: Adapter, options: Mapping[str, Any], dtype: str | None = None) -> Any:
    """Calls `target`, with a real layer in place of each instance of a layer spec."""
    real = {name: implemented(value, dtype) for name, value in options.items()}
    return target(**real, **({"dtype": dtype} if dtype and takes_dtype(target) else {}))


def implemented(value: Any, dtype: str | None = None) -> Any:
    """Replaces instances of layer specs in `value` with their own implementations."""
    if isinstance(value, list | tuple):
        return type(value)(implemented(each, dtype) for each in value)
    if not isinstance(value, Layer):
        return value
    definition: Any = type(value)
    spec = spec_of(definition)
    options = {name: getattr(value, name) for name in spec.options}
    return construct(resolve(own_target(spec)), options, dtype)


def takes_dtype(target: Adapter) -> bool:
    parameters = inspect.signature(target.implementation).parameters.values()
    return any(p.name == "dtype" or p.kind is p.VAR_KEYWORD for p in parameters)
