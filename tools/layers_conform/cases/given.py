"""Makes a case of arrays that are given, not drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layers_conform.cases.case import Case, Role, Slot, Values, weight_key
from layers_conform.reading.spec import Spec
from layers_specs import Weights


def given_case(
    spec: Spec,
    options: Mapping[str, Any],
    arguments: Mapping[str, Any],
    *,
    weights: Weights | None = None,
    state: Weights | None = None,
    training: bool = False,
    seed: int = 0,
) -> Case:
    """`arguments` are those of a call. What they and `options` leave out has its default."""
    names = {name: p.default for name, p in spec.options.items()} | dict(options)
    call_options = {name: arguments[name] for name in spec.call_options if name in arguments}
    slots: dict[str, Slot] = {}
    values: Values = {}
    for name, pattern in {**spec.tensors, **({"mask": spec.mask} if spec.mask else {})}.items():
        if (value := arguments.get(name)) is None:
            continue
        arrays = (
            {f"{name}[{i}]": x for i, x in enumerate(value)} if pattern.is_list else {name: value}
        )
        for index, (key, array) in enumerate(arrays.items()):
            element = pattern.elements[min(index, len(pattern.elements) - 1)]
            is_float = element.dtype == "Float"
            role: Role = "float" if is_float else "discrete" if name in spec.tensors else "mask"
            slots[key] = Slot(name, role)
            values[key] = np.asarray(array, {"Float": float, "Bool": bool}.get(element.dtype))
            if all(d.is_name or set(d.names) <= names.keys() for d in element.dimensions):
                element.matches(values[key].shape, names)
    held: dict[Role, Weights] = {"weight": weights or {}, "state": state or {}}
    for role, arrays_of_role in held.items():
        for name, array in arrays_of_role.items():
            slots[weight_key(name)], values[weight_key(name)] = Slot(name, role), array
    return Case(spec, call_options, {}, names | call_options, slots, values, training, seed)
