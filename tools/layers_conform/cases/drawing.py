"""Turns a spec's shape patterns and rules into cases."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from hypothesis import strategies as st

from layers_conform.cases.case import Axis, Case, Role, Slot, Values, seeded, weight_key
from layers_conform.errors import Unsuitable
from layers_conform.reading.patterns import Dimension, Pattern, TensorPattern
from layers_conform.reading.rules import is_rule_function, required_names
from layers_conform.reading.spec import Spec
from layers_specs import Array, Shape

Draw = Callable[[str, st.SearchStrategy[Any]], Any]

_SIZES = st.sampled_from([1, 2, 3, 4])
_VARIADIC_SIZES = st.lists(_SIZES, max_size=2).map(tuple)
MASK_KIND = "kind of mask"
VARIANT = "variant of the values"


def cases(
    spec: Spec, rules: Mapping[str, Any], seed: int, *, weights: bool = True
) -> st.SearchStrategy[Case]:
    """Returns a strategy for cases. `rules` replace the spec's; `seed` seeds their arrays."""

    @st.composite
    def strategy(draw: st.DrawFn) -> Case:
        builder = _Builder(spec, {**spec.declared.cases, **rules}, lambda _, s: draw(s), seed)
        return builder.build(weights)

    return strategy()


def redrawn(case: Case, changes: Mapping[str, Any], note: str = "") -> Case:
    """Builds `case` again with some names changed, and whatever follows from them."""

    def recall(name: str, _: st.SearchStrategy[Any]) -> Any:
        if name not in case.drawn:
            raise Unsuitable
        return case.drawn[name]

    rules = {**case.rules, **changes}
    seed = case.seed - case.names[VARIANT]
    return _Builder(case.spec, rules, recall, seed).build(True).replace(note=note)


def another_batch(case: Case, step: int = 1) -> Case:
    """Returns `case` with new values in its inputs, and the same shapes and weights."""
    return case.with_values(redrawn(case, {VARIANT: case.names[VARIANT] + step}).inputs)


def resized(case: Case, sizes: Mapping[Axis, int], note: str = "") -> Case:
    """Builds `case` again with other sizes on some axes."""
    changes: dict[str, Any] = {}
    for (name, place), size in sizes.items():
        old = changes.get(name, case.names[name])
        changes[name] = size if place is None else (*old[:place], size, *old[place + 1 :])
    return redrawn(case, changes, note)


def size_of(case: Case, axis: Axis) -> int:
    name, place = axis
    return int(case.names[name] if place is None else case.names[name][place])


class _Builder:
    """Resolves names on demand, so rules may depend on each other in any order."""

    def __init__(self, spec: Spec, rules: Mapping[str, Any], draw: Draw, seed: int) -> None:
        self._spec, self._rules, self._draw = spec, rules, draw
        self._drawn: dict[str, Any] = {}
        self._names: dict[str, Any] = {}
        self._pending: list[str] = []
        self._slots: dict[str, Slot] = {}
        self._values: Values = {}
        self._seed = seed + self._resolve(VARIANT, st.integers(0, 99))

    def build(self, with_weights: bool) -> Case:
        spec = self._spec
        for name in (*spec.options, *spec.tensors, *self._rules, "training", "mask"):
            self._get(name)
        order = [*spec.tensors, "mask"]
        slots = dict(sorted(self._slots.items(), key=lambda item: order.index(item[1].argument)))
        names = {name: value for name, value in self._names.items() if name not in order}
        values = {key: self._values[key] for key in slots}
        training = spec.kind == "layer" and bool(self._get("training"))
        case = Case(spec, self._rules, self._drawn, names, slots, values, training, self._seed)
        if with_weights and spec.kind == "layer":
            for weight in spec.definition(**case.options).weights(case.input_shape):
                key = weight_key(weight.name)
                value = case.rng(key).normal(size=weight.shape)
                slots[key] = Slot(weight.name, "weight" if weight.trainable else "state")
                values[key] = _as_float32(np.abs(value) + 0.5 if weight.positive else value)
        return case

    def _get(self, name: str) -> Any:
        if name in self._names:
            return self._names[name]
        if name in self._pending:
            raise ValueError(f"Rules depend on each other: {' -> '.join([*self._pending, name])}.")
        self._pending.append(name)
        spec = self._spec
        if name in spec.tensors:
            self._names[name] = self._tensor(name)
        elif name == "mask":
            self._names[name] = self._mask()
        else:
            self._resolve(name, self._default(name))
        self._pending.pop()
        return self._names[name]

    def _default(self, name: str) -> Any:
        parameter = self._spec.options.get(name) or self._spec.call_options.get(name)
        if parameter is not None and parameter.default is not parameter.empty:
            return st.just(parameter.default) if callable(parameter.default) else parameter.default
        if name in self._spec.dimensions:
            return _VARIADIC_SIZES if self._spec.dimensions[name].variadic else _SIZES
        return st.booleans() if name == "training" and self._spec.kind == "layer" else None

    def _resolve(self, name: str, default: Any) -> Any:
        """Settles `name` by its rule, or by `default` if it has none."""
        if name not in self._names:
            self._names[name] = self._evaluate(name, self._rules.get(name, default))
        return self._names[name]

    def _evaluate(self, name: str, rule: Any, **supplied: Any) -> Any:
        if isinstance(rule, st.SearchStrategy):
            rule = self._drawn[name] = self._draw(name, rule)
            if not supplied:
                return rule
        if not is_rule_function(rule):
            return rule
        asked = {n: supplied[n] if n in supplied else self._get(n) for n in required_names(rule)}
        value = rule(**asked)
        if isinstance(value, st.SearchStrategy):
            return self._evaluate(f"{name}'s result", value, **supplied)
        return value

    def _shape(self, key: str, pattern: TensorPattern) -> tuple[Shape, tuple[Axis | None, ...]]:
        shape: list[int] = []
        axes: list[Axis | None] = []
        for index, dimension in enumerate(pattern.dimensions):
            sizes = self._sizes(f"{key} axis {index}", dimension)
            named = dimension.is_name and dimension.expression not in self._spec.options
            if dimension.broadcasts and self._resolve(f"{key} broadcasts {index}", st.booleans()):
                sizes, named = (1,) * len(sizes), False
            shape += sizes
            places = range(len(sizes)) if dimension.variadic else [None]
            axes += [(dimension.expression, place) if named else None for place in places]
        return tuple(shape), tuple(axes)

    def _sizes(self, key: str, dimension: Dimension) -> Shape:
        if dimension.expression:
            return dimension.evaluate({name: self._get(name) for name in dimension.names})
        sizes = self._resolve(key, _VARIADIC_SIZES if dimension.variadic else _SIZES)
        return sizes if dimension.variadic else (sizes,)

    def _tensor(self, name: str) -> Any:
        pattern, rule = self._spec.tensors[name], self._rules.get(name)
        if rule is None and name in self._rules:
            return None
        may_omit = rule is None and self._spec.is_optional(name)
        if may_omit and not self._resolve(f"{name} is given", st.booleans()):
            return None
        return self._arrays(name, pattern, rule)

    def _arrays(self, name: str, pattern: Pattern, rule: Any) -> Any:
        if not pattern.is_list:
            return self._array(name, name, pattern.elements[0], rule)
        counts = pattern.count.names if pattern.count else []
        elements = pattern.expand({count: self._get(count) for count in counts})
        if is_rule_function(rule) and "shape" not in required_names(rule):
            rule = self._evaluate(name, rule, rng=seeded(self._seed, name))  # The whole list.
        rules = rule if isinstance(rule, list | tuple) else [rule] * len(elements)
        return [
            self._array(f"{name}[{i}]", name, elements[min(i, len(elements) - 1)], each)
            for i, each in enumerate(rules)
        ]

    def _array(self, key: str, argument: str, pattern: TensorPattern, rule: Any) -> Array | None:
        shape, axes = self._shape(key, pattern)
        rng = seeded(self._seed, key)
        if rule is not None:
            value = self._evaluate(key, rule, rng=rng, shape=shape)
        elif pattern.dtype == "Float":
            value = rng.normal(size=shape)
        else:
            value = rng.integers(0, 2 if pattern.dtype == "Bool" else 4, size=shape)
        if value is None:
            return None
        value = np.asarray(value, bool if pattern.dtype == "Bool" else None)
        is_float = pattern.dtype == "Float"
        if value.shape != shape:
            axes = (None,) * value.ndim
        is_keras_mask = argument not in self._spec.tensors
        role: Role = "float" if is_float else "mask" if is_keras_mask else "discrete"
        self._slots[key] = Slot(argument, role, axes)
        self._values[key] = _as_float32(value) if is_float else value
        return self._values[key]

    def _mask(self) -> Any:
        pattern = self._spec.mask
        if pattern is None:
            return None
        if "mask" in self._rules:
            rule = self._rules["mask"]
        elif self._evaluate("takes_mask", self._spec.declared.takes_mask):
            kind = self._resolve(MASK_KIND, st.sampled_from([None, "padding", "holes"]))
            rule = kind and functools.partial(_random_mask, kind)
        else:
            rule = None
        return None if rule is None else self._arrays("mask", pattern, rule)


def _random_mask(kind: str, rng: np.random.Generator, shape: Shape) -> Array:
    if kind == "holes" or len(shape) < 2:
        return np.asarray(rng.random(shape) < 0.75)
    lengths = rng.integers(1, shape[1] + 1, size=(shape[0], 1))
    real = np.arange(shape[1]) < lengths
    return np.broadcast_to(real.reshape(real.shape + (1,) * (len(shape) - 2)), shape).copy()


def _as_float32(value: Array) -> Array:
    """Rounds to float32, so that the implementation and the reference see the same numbers."""
    return np.asarray(value, np.float32).astype(np.float64)
