"""One concrete input to a spec: options, tensors and weights."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from layers_conform.reading.rules import required_names
from layers_conform.reading.spec import Spec
from layers_specs import Array

Role = Literal["float", "discrete", "mask", "weight", "state"]
Values = dict[str, Array]
# A dimension's name, and the place in it if it is variadic.
Axis = tuple[str, int | None]

_WEIGHT_PREFIX = "weight "


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one array of a case is. An axis is `None` where it has no name of its own."""

    argument: str
    role: Role
    axes: tuple[Axis | None, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """Every array lies flat in `values`, under a key like `x`, `inputs[1]` or `weight gamma`.

    Attributes:
        names: The value of every option, dimension and helper.
        drawn: What Hypothesis chose. With `rules`, it determines all the rest.
    """

    spec: Spec
    rules: Mapping[str, Any]
    drawn: Mapping[str, Any]
    names: Mapping[str, Any]
    slots: Mapping[str, Slot]
    values: Values
    training: bool
    seed: int
    note: str = ""

    @property
    def options(self) -> dict[str, Any]:
        return {name: self.names[name] for name in self.spec.options}

    @property
    def call_options(self) -> dict[str, Any]:
        """The call's arguments that are not tensors. One that has no rule is left out."""
        given = [name for name in self.spec.call_options if name in self.rules]
        return {name: self.names[name] for name in given}

    @property
    def mask(self) -> Any:
        """The Keras mask, a list of them if each of several inputs has its own, or `None`."""
        masks = self.pick("mask")
        return masks.get("mask", list(masks.values()) or None)

    def mask_keys(self) -> dict[str, str]:
        """Maps the inputs that carry a mask, a layer's first or a score's second, to its key."""
        if not self.keys("mask"):
            return {}
        argument = list(self.spec.tensors)[self.spec.kind != "layer"]
        carriers = [key for key, slot in self.slots.items() if slot.argument == argument]
        return {
            key: "mask" if "mask" in self.slots else key.replace(argument, "mask", 1)
            for key in carriers
        }

    def keys(self, *roles: Role) -> list[str]:
        return [key for key, slot in self.slots.items() if slot.role in roles]

    def pick(self, *roles: Role) -> Values:
        return {key: self.values[key] for key in self.keys(*roles)}

    @property
    def inputs(self) -> Values:
        return self.pick("float", "discrete", "mask")

    @property
    def weights(self) -> Values:
        """The weights under the names that the spec gives them."""
        return {self.slots[k].argument: v for k, v in self.pick("weight", "state").items()}

    @property
    def first_axes(self) -> tuple[Axis | None, ...]:
        return next(iter(self.slots.values())).axes if self.slots else ()

    def arguments(self, flat: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Nests `flat`, by default the case's own arrays, into the call's tensor arguments."""
        flat = self.values if flat is None else flat
        nested: dict[str, Any] = dict.fromkeys(self.spec.tensors)
        for key in self.keys("float", "discrete"):
            argument = self.slots[key].argument
            nested[argument] = (
                flat[key] if key == argument else [*(nested[argument] or []), flat[key]]
            )
        return nested

    @property
    def input_shape(self) -> Any:
        shapes = self.arguments({key: value.shape for key, value in self.values.items()})
        return next(iter(shapes.values()))

    def ask(self, rule: Any, **extra: Any) -> Any:
        """Evaluates a constant, or a function of the case's names."""
        if not callable(rule):
            return rule
        offered = {"training": self.training, "mask": self.mask, **self.names}
        offered |= {**self.arguments(), **extra}
        return rule(**{name: offered[name] for name in required_names(rule)})

    def rng(self, purpose: str) -> np.random.Generator:
        return seeded(self.seed, purpose)

    def replace(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def with_values(self, values: Mapping[str, Array], note: str = "") -> "Case":
        return self.replace(values={**self.values, **values}, note=note or self.note)

    def mapped(self, function: Callable[[Array], Array], *roles: Role) -> "Case":
        return self.with_values({k: np.asarray(function(v)) for k, v in self.pick(*roles).items()})

    def describe(self) -> str:
        """Says what the case is, with its values where they are few."""
        options = ", ".join(
            f"{name}={value!r}"
            for name, value in self.options.items()
            if repr(value) != repr(self.spec.options[name].default)
        )
        call = self.call_options | ({"training": True} if self.training else {})
        words = [
            f"{self.spec.name}({options})",
            *(f"{k}={v!r}" for k, v in call.items()),
            self.note,
        ]
        lines = [", ".join(filter(None, words))]
        for key, value in self.values.items():
            shown = np.array2string(value, precision=7, separator=", ") if value.size <= 12 else ""
            lines.append(f"{key} {list(value.shape)} {' '.join(shown.split())}".rstrip())
        return "\n".join(lines)


def weight_key(name: str) -> str:
    return _WEIGHT_PREFIX + name


def seeded(seed: int, purpose: str) -> np.random.Generator:
    """A generator for one purpose, so that no draw depends on what was drawn before it."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
