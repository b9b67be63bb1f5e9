"""A spec for a target that has none. Its reference is the target, run eagerly in float64."""

import ast
import dataclasses
import inspect
import random
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from layers_conform.errors import Clause, UsageError
from layers_conform.reading.docstrings import Docstring, Entry
from layers_conform.reading.patterns import Pattern, TensorPattern, leading_pattern
from layers_conform.reading.spec import Spec
from layers_conform.running.environment import global_policy
from layers_conform.running.instance import keras_mask, to_numpy, with_keras_mask
from layers_conform.targets import Adapter, construct, takes_dtype
from layers_conform.trial import own_words
from layers_specs import Layer, Result, Weight, Weights, choice, spec

_USUAL_INPUTS = (
    "Float[batch time 4]",
    "Float[batch height width 4]",
    "Float[batch depth height width 4]",
    "Float[batch 4]",
)
_PROMISE = "With no spec: it behaves as it does in eager mode and float64."


class _Oracle:
    """Runs the target on NumPy arrays, in one dtype."""

    def __init__(self, target: Adapter, options: dict[str, Any], dtype: str) -> None:
        self.is_layer = inspect.isclass(target.implementation)
        self._target, self._options, self._dtype = target, options, dtype
        self._layers: dict[str, Any] = {}

    def _tensor(self, array: Any) -> Any:
        return tf.constant(array, self._dtype if array.dtype.kind == "f" else None)

    def built(self, inputs: Any) -> Any:
        key = repr(_each(np.shape, inputs))
        if key not in self._layers:
            state = random.getstate()  # Keras draws seeds from it, and Hypothesis watches it.
            with global_policy(self._dtype):
                dtype = self._dtype if takes_dtype(self._target) else None
                layer = construct(self._target, self._options, dtype)
                layer(_each(self._tensor, inputs))
            random.setstate(state)
            self._layers[key] = layer
        return self._layers[key]

    def __call__(
        self, inputs: Any, weights: Weights | None = None, mask: Any = None, training: bool = False
    ) -> Result:
        tensors = _each(self._tensor, inputs)
        if not self.is_layer:
            return Result(_each(to_numpy, self._target(tensors, **self._options)))
        layer = self.built(inputs)
        variables = dict(zip(weights or (), layer.weights, strict=False))
        for name, variable in variables.items():
            variable.assign((weights or {})[name].astype(variable.dtype))
        if mask is not None:
            tensors = _each(lambda tensor: with_keras_mask(tensor, tf.constant(mask)), tensors)
        outputs = layer(tensors, training=training)
        return Result(
            _each(to_numpy, outputs),
            state={name: v.numpy() for name, v in variables.items() if not v.trainable},
            mask=keras_mask(keras.tree.flatten(outputs)[0]),
        )


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    return [*map(function, value)] if isinstance(value, list | tuple) else function(value)


def stand_in_spec(target: Adapter, inputs: str | None, arguments: str | None) -> Spec:
    """Probes `target` and returns a spec with all that can be said of it without a docstring."""
    implementation, options = target.implementation, _parse_arguments(arguments or "")
    name = getattr(implementation, "__name__", type(implementation).__name__)
    if isinstance(implementation, keras.Layer):
        raise UsageError(f"The target must be the class {name}, not an instance of it.")
    if inspect.isclass(implementation) and not issubclass(implementation, keras.Layer):
        raise UsageError(f"{name} is not a layer or a function, so it needs a --spec.")
    plain = _Oracle(target, options, "float32")
    pattern, sample = _working_inputs(name, plain, inputs)
    exact = _Oracle(target, options, "float64")
    is_exact = _resolves_float64(exact, sample)
    oracle = exact if is_exact else plain

    cases: dict[str, Any] = {n: choice(5, 6, 8) for n in _size_names(pattern)[1:]}
    cases |= {option: choice(value) for option, value in options.items()}
    if all(element.dtype in ("Int", "Num") for element in pattern.elements):
        cases["inputs"] = lambda rng, shape: rng.integers(0, 2, shape)  # Valid as nearly any id.
    fields = list(options)
    if plain.is_layer and _is_random(plain, sample):
        cases["training"] = False
        if "seed" in inspect.signature(implementation).parameters and "seed" not in options:
            fields.append("seed")
    definition = (
        _layer(name, oracle, fields, sample) if plain.is_layer else _function(oracle, fields)
    )
    reason = "finite differences need a target that computes in float64."
    declare = spec(cases=cases, exceptions={} if is_exact else {"second_order": reason})
    declared = declare(definition)
    takes_mask = plain.is_layer and _takes_a_mask(plain.built(sample))
    doc = _docstring(implementation, pattern, plain(sample).outputs, takes_mask)
    roundoff = float(np.finfo(np.float64 if is_exact else np.float32).eps)
    return Spec(name, declared, declared.__declaration__, doc, True, roundoff)


def _takes_a_mask(layer: Any) -> bool:
    return layer.supports_masking or "mask" in inspect.signature(layer.call).parameters


def _parse_arguments(text: str) -> dict[str, Any]:
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if isinstance(call, ast.Call) and not call.args and all(k.arg for k in call.keywords):
            return {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError):
        pass
    raise UsageError(
        f"Cannot read --arguments={text!r}. Give keywords with literal values, as in "
        "--arguments='units=4, activation=\"relu\"'."
    )


def _size_names(pattern: Pattern) -> list[str]:
    dimensions = [d for element in pattern.elements for d in element.dimensions]
    return list(dict.fromkeys(n for d in dimensions if not d.variadic for n in d.names))


def _working_inputs(name: str, oracle: _Oracle, given: str | None) -> tuple[Pattern, Any]:
    """Returns the first pattern that the target accepts, with inputs that fit it."""
    failures = []
    for text in [given] if given else _USUAL_INPUTS:
        try:
            pattern = leading_pattern(f"`{text}`")
        except ValueError as error:
            raise UsageError(f"--inputs: {error}") from None
        if pattern is None:
            raise UsageError(f"--inputs={text!r} is no shape pattern. Try 'Float[batch time 4]'.")
        sample = _sample(pattern)
        try:
            oracle(sample)
        except Exception as error:
            failures.append(f"{type(error).__name__}: {own_words(error)[:400]}")
        else:
            return pattern, sample
    raise UsageError(
        f"{name} does not run on {given or _USUAL_INPUTS[0]}: {failures[0]}\nDescribe its input "
        "and its arguments, as in --inputs='Float[batch height width 3]' --arguments='filters=4'. "
        "A target with several tensor arguments needs a spec."
    )


def _sample(pattern: Pattern) -> Any:
    sizes = {n: (5,) if d.variadic else 5 for d in pattern.dimensions for n in d.names}
    rng, arrays = np.random.default_rng(0), []
    for element in pattern.expand(sizes):
        shape = [
            n for d in element.dimensions for n in (d.evaluate(sizes) if d.expression else [5])
        ]
        dtype = {"Float": float, "Bool": bool}.get(element.dtype, int)
        arrays.append(
            (rng.normal(size=shape) if dtype is float else rng.integers(0, 2, shape)).astype(dtype)
        )
    return arrays if pattern.is_list else arrays[0]


def _flat(result: Result) -> Any:
    return np.concatenate([np.ravel(each) for each in keras.tree.flatten(result.outputs)])


def _resolves_float64(oracle: _Oracle, sample: Any) -> bool:
    """Whether the outputs move smoothly under a nudge to the inputs that float32 would lose."""

    def nudged(size: float) -> Any:
        def nudge(x: Any) -> Any:
            way = np.random.default_rng(1).normal(size=x.shape)
            return x + size * way if x.dtype.kind == "f" else x

        return _flat(oracle(_each(nudge, sample))).astype(float)

    try:
        start = nudged(0.0)
        if not np.allclose(start, nudged(0.0)):
            return True  # Noise at inference hides the answer, and every check will report it.
        fine, coarse = ((nudged(size) - start) / size for size in (1e-10, 1e-5))
    except Exception:
        return False
    return not np.mean(abs(fine - coarse)) > 0.1 * np.mean(abs(coarse))


def _is_random(oracle: _Oracle, sample: Any) -> bool:
    """Whether training differs between two calls from the same weights."""
    weights = {str(i): w.numpy() for i, w in enumerate(oracle.built(sample).weights)}
    first, second = (_flat(oracle(sample, weights, training=True)) for _ in range(2))
    return not np.array_equal(first, second, equal_nan=True)


def _layer(name: str, oracle: _Oracle, fields: list[str], sample: Any) -> Any:
    def weights(self: Layer, input_shape: Any) -> list[Weight]:
        inputs: Any
        if isinstance(input_shape, list):
            inputs = [np.zeros(shape, sample[0].dtype) for shape in input_shape]
        else:
            inputs = np.zeros(input_shape, sample.dtype)
        return [
            # State is often a variance, so it is drawn positive.
            Weight(
                f"{i}/{w.name}",
                tuple(w.shape),
                0.0,
                trainable=w.trainable,
                positive=not w.trainable,
                per_replica=w.aggregation == "none",
            )
            for i, w in enumerate(oracle.built(inputs).weights)
        ]

    def call(self: Layer, inputs: Any, weights: Weights, mask: Any, training: bool) -> Result:
        return oracle(inputs, weights, mask, training)

    members = {"__annotations__": dict.fromkeys(fields, Any), **dict.fromkeys(fields)}
    return type(name, (Layer,), {**members, "weights": weights, "call": call})


def _function(oracle: _Oracle, fields: list[str]) -> Any:
    def reference(inputs: Any, **_: Any) -> Any:
        return oracle(inputs).outputs

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(field, kind) for field in ("inputs", *fields)]
    reference.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return reference


def _docstring(implementation: Any, inputs: Pattern, outputs: Any, takes_mask: bool) -> Docstring:
    try:
        where = Clause(
            _PROMISE, inspect.getfile(implementation), inspect.getsourcelines(implementation)[1]
        )
    except (OSError, TypeError):
        where = Clause(_PROMISE, "<unknown>", 1)
    entries = {"inputs": Entry("inputs", where, inputs)}
    positions = inputs.elements[0].dimensions[:-1]
    if takes_mask and len(positions) > 1:
        padding = dataclasses.replace(where, text="It takes a mask, so padding changes nothing.")
        entries["mask"] = Entry("mask", padding, Pattern((TensorPattern("Bool", positions),)))
    kinds = [
        "Float[...]" if o.dtype.kind == "f" else "Num[...]" for o in keras.tree.flatten(outputs)
    ]
    returns = f"`[{', '.join(kinds)}]`" if isinstance(outputs, list) else f"`{kinds[0]}`"
    is_layer = inspect.isclass(implementation)
    return Docstring(
        whole=where,
        formula=where,
        args={} if is_layer else entries,
        call_arguments=entries if is_layer else {},
        returns=Entry("", where, leading_pattern(returns)),
        raises=[],
        examples=[],
    )
