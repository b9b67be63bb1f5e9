"""Runs the code in a spec's docstring and in its strings."""

import ast
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from layers_conform.cases.given import given_case
from layers_conform.reading.catalogue import find_definitions, is_spec, spec_of
from layers_conform.targets import own_target, resolve
from layers_conform.trial import Trial
from layers_specs._declare.kinds import initial_values


class Namespace(dict[str, Any]):
    """The names that examples use. A spec's name gives its reference or its implementation."""

    def __init__(self, trial: Trial, implemented: bool) -> None:
        super().__init__(np=np, **trial.framework.names(), **trial.framework.subject.names())
        module = inspect.getmodule(inspect.unwrap(trial.spec.definition))
        neighbours = {name: value for name, value in vars(module).items() if is_spec(value)}
        self._specs = {**find_definitions(), **neighbours}
        self._implemented = implemented
        self[trial.spec.name] = as_written(trial) if implemented else trial.spec.definition

    def run(self, source: str) -> Any:
        """Runs a statement, and returns its value if it is an expression."""
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id not in self and node.id in self._specs:
                spec = spec_of(self._specs[node.id])
                real = self._implemented and resolve(own_target(spec)).implementation
                self[node.id] = real or spec.definition
        if len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr):
            return eval(source, self)
        exec(source, self)
        return None


def as_written(trial: Trial) -> Any:
    """The target, as something that takes what the spec's own definition does."""
    spec = trial.spec
    if trial.is_keras or not spec.has_reference:
        return trial.target if trial.target.arguments else trial.target.implementation

    def bound(args: Any, kwargs: Any) -> dict[str, Any]:
        return dict(inspect.signature(spec.definition).bind(*args, **kwargs).arguments)

    def call(options: Mapping[str, Any], *args: Any, training: bool = False, **kwargs: Any) -> Any:
        arguments = dict(zip(spec.tensors, args, strict=False)) | kwargs
        case = given_case(spec, options, arguments, training=training)
        if spec.kind == "layer":  # It starts from the spec's weights, not from its own defaults.
            declared = spec.definition(**case.options).weights(case.input_shape)
            weights = initial_values(declared, np.random.default_rng(0))
            ordered = {weight.name: weights[weight.name] for weight in declared}
            case = given_case(spec, options, arguments, weights=ordered, training=training)
        outputs = trial.loaded(case).run(case.inputs, None).outputs
        return outputs if spec.returns and spec.returns.is_list else outputs[0]

    def function(*args: Any, **kwargs: Any) -> Any:
        given = bound(args, kwargs)
        return call({k: v for k, v in given.items() if k in spec.options}, **given)

    if spec.kind == "function":
        return function
    return lambda *args, **kwargs: functools.partial(call, bound(args, kwargs))
