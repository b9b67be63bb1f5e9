"""All the traces that an object's options leave: in what it does, and in what it holds."""

import dataclasses
import inspect
import numbers
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import keras
import numpy as np

from layers_conform.frameworks.keras.subject import KerasSubject
from layers_specs import Array

Path = tuple[str, ...]

_DEEPEST = 7
_SEED = 918_273_645
_BOOKKEEPING = frozenset(vars(keras.Layer(name="bare")))


@dataclasses.dataclass(frozen=True)
class Traces:
    """What one object showed.

    Attributes:
        object: The layer, loss or metric, after its calls.
        behaviour: Arrays, under words that say what each is.
        attributes: The numbers and strings that it holds, private or not, by their path.
    """

    object: Any
    behaviour: dict[str, Array]
    attributes: dict[Path, Any]


def traces(subject: KerasSubject, make: Callable[[], Any]) -> Traces:
    """Makes an object and runs it on the case of `instance`, whatever weights it has."""
    with _one_seed():
        subject.object = made = make()
        behaviour = dict(_behaviour(subject))
    return Traces(made, behaviour, dict(_attributes(made, (), ())))


def first_attributes(make: Callable[[], Any]) -> dict[Path, Any]:
    """Returns what an object holds as soon as it is made."""
    with _one_seed():
        return dict(_attributes(make(), (), ()))


def _one_seed() -> Any:
    """Keras draws each missing seed from `randint`, in an order that a copy need not keep."""
    return mock.patch.object(random, "randint", lambda low, high: low + _SEED % (high - low + 1))


def _behaviour(subject: KerasSubject) -> Iterator[tuple[str, Array]]:
    made, tensors = subject.object, subject.tensors()

    def results(words: str, training: bool) -> Iterator[tuple[str, Array]]:
        outputs = keras.tree.flatten(subject.apply(tensors, training=training)[0])
        for index, output in enumerate(outputs):
            yield f"Output {index} {words}", keras.ops.convert_to_numpy(output)

    yield from results("of the first call", training=False)
    if not isinstance(made, keras.Layer):
        return
    yield "The number of weights", np.array(len(made.weights))
    for index, weight in enumerate(made.weights):
        what = f"weight {index} ({weight.name})"
        yield f"The initial {what}", weight.numpy()
        if weight.trainable:
            value = np.random.default_rng(index).normal(size=weight.shape).astype(weight.dtype)
            weight.assign(value)
            penalty = weight.regularizer(weight) if weight.regularizer else 0.0
            yield f"The penalty on {what}", keras.ops.convert_to_numpy(penalty)
            allowed = weight.constraint(weight.value) if weight.constraint else value
            yield f"The constrained {what}", keras.ops.convert_to_numpy(allowed)
    yield from results("in training", training=True)
    yield "The sum of its losses", np.array(sum(map(float, made.losses)))


def _attributes(value: Any, path: Path, above: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
    if value is None or isinstance(value, numbers.Real):
        yield path, "nan" if value != value else value
    elif isinstance(value, str):
        yield path, value.lower()
    elif inspect.isroutine(value) or inspect.isclass(value):
        yield (*path, "__name__"), getattr(value, "__name__", None)
    elif len(path) < _DEEPEST and id(value) not in above:
        if not isinstance(value, Mapping | list | tuple):
            yield (*path, "__class__"), type(value).__name__
        for key, part in _parts(value).items():
            yield from _attributes(part, (*path, str(key)), (*above, id(value)))


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_machinery = type(value).__module__.startswith(("keras.", "tensorflow.", "builtins"))
    if is_machinery and not hasattr(value, "get_config"):
        return {}
    ignored = _BOOKKEEPING if isinstance(value, keras.Layer) else {"name"}
    return {k: part for k, part in getattr(value, "__dict__", {}).items() if k not in ignored}
