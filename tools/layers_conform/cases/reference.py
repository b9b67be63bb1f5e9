"""Evaluates a spec's reference."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layers_conform.cases.case import Case, Values, weight_key
from layers_conform.errors import Unsuitable, Violation
from layers_specs import Array
from layers_specs._declare.kinds import call_by_name, with_offer

Noise = Mapping[str, Array] | None


@dataclasses.dataclass(frozen=True)
class Expected:
    """What the reference gives. `state` holds every weight after the call, changed or not.

    `masks` has an entry for each output, or only for the first if the spec gives just one.
    """

    outputs: list[Array]
    masks: list[Array | None]
    state: Values

    def real(self, index: int) -> Array:
        """Where an output is specified: everywhere but at masked positions."""
        output, mask = self.outputs[index], self.masks[min(index, len(self.masks) - 1)]
        if mask is None or mask.shape != output.shape[: mask.ndim]:
            return np.ones(output.shape, bool)
        trailing = (1,) * (output.ndim - mask.ndim)
        return np.broadcast_to(mask.reshape(mask.shape + trailing), output.shape)


def evaluate(case: Case, noise: Noise = None, *, seed: int = 0) -> Expected:
    """Runs the reference. `seed` is for a random function."""
    spec, options = case.spec, case.options
    arguments = case.arguments({key: value.copy() for key, value in case.values.items()})
    mask, state = None, case.pick("weight", "state")
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if spec.kind == "function":
            seeded = {"seed": seed} if spec.declared.random else {}
            outputs = spec.definition(**{**arguments, **options, **seeded})
        elif spec.kind == "layer":
            arguments |= case.call_options
            result = spec.definition(**options).run(
                case.weights, **arguments, mask=case.mask, training=case.training, noise=noise
            )
            outputs, mask = result.outputs, result.mask
            state |= {weight_key(name): value for name, value in result.state.items()}
        else:
            outputs = call_by_name(
                spec.definition(**options).call, {**arguments, "mask": case.mask}
            )
    several = isinstance(outputs, list | tuple) and (not spec.returns or spec.returns.is_list)
    flat = [np.asarray(output) for output in (outputs if several else [outputs])]
    masks = mask[: len(flat)] if isinstance(mask, list | tuple) else [mask]
    return Expected(flat, [None if m is None else np.asarray(m) for m in masks], state)


def added_loss(case: Case) -> float:
    """Runs a layer spec's `added_loss`."""
    offered = {"outputs": evaluate(case).outputs[0], "weights": case.weights, "mask": case.mask}
    offered |= {"training": case.training, **case.arguments()}
    return float(call_by_name(case.spec.definition(**case.options).added_loss, offered))


def some_noise(case: Case, purpose: str = "noise") -> Noise:
    """Draws noise from the spec's distribution, where the case has any."""
    if not (case.spec.has_noise and case.training):
        return None
    return dict(noise_method(case, "draw_noise")(case.rng(purpose), case.input_shape))


def noise_method(case: Case, name: str) -> Callable[..., Mapping[str, Array]]:
    """Returns `draw_noise` or `recover_noise`, given the `weights` and `mask` if it asks."""
    method = getattr(case.spec.definition(**case.options), name)
    return with_offer(method, {"weights": case.weights, "mask": case.mask})


def evaluate_checked(case: Case) -> Expected:
    """Runs the reference and holds it to its own docstring."""
    expected = evaluate(case, some_noise(case))
    for index, output in enumerate(expected.outputs):
        if output.dtype.kind == "f" and not np.isfinite(output[expected.real(index)]).all():
            if case.spec.plain_version:
                raise Unsuitable("The reference's output is not finite. Narrow --inputs.")
            whose = "The output" if case.spec.self_referential else "The reference's own output"
            raise Violation(f"{whose} is not finite.")
    if case.spec.self_referential and not (case.training or case.spec.declared.random):
        pairs = zip(expected.outputs, evaluate(case).outputs, strict=True)
        if not all(np.allclose(first, again, equal_nan=True) for first, again in pairs):
            raise Violation("Two calls at inference differ. Noise must be off there.")
    if not all(np.isfinite(value).all() for value in expected.state.values()):
        raise Violation("The state after the reference's call is not finite.")
    if (pattern := case.spec.returns) is not None and not case.spec.is_stand_in:
        sizes = {name: value for name, value in case.names.items() if value is not None}
        shapes = [output.shape for output in expected.outputs]
        elements = pattern.expand(sizes)
        if len(elements) != len(shapes) or not all(
            element.matches(shape, sizes) for element, shape in zip(elements, shapes, strict=True)
        ):
            raise Violation(f"The reference returns shapes {shapes}, which 'Returns:' rules out.")
    return expected


def evaluate_derived(case: Case) -> Expected:
    """Runs the reference on a case that the judge altered, perhaps beyond the spec's domain."""
    try:
        return evaluate_checked(case)
    except (Violation, ValueError, IndexError, ArithmeticError, AssertionError) as error:
        raise Unsuitable(f"The reference refuses a case: {str(error)[:200]}") from error


def declared_gradients(case: Case, noise: Noise, cotangents: list[Array]) -> Values:
    """Returns the gradients that the spec declares to differ from the derivative."""
    spec = case.spec
    is_list = spec.returns is not None and spec.returns.is_list
    offered = {**case.arguments(), "cotangent": cotangents if is_list else cotangents[0]}
    gradients: Mapping[str, Any]
    if callable(spec.declared.gradient):
        gradients = call_by_name(spec.declared.gradient, {**case.options, **offered})
    elif spec.kind == "layer" and hasattr(spec.definition, "gradient"):
        offered |= {"weights": case.weights, "mask": case.mask, "training": case.training}
        offered |= case.call_options
        layer = spec.definition(**case.options)
        gradients = call_by_name(layer.gradient, {**offered, "noise": noise}) or {}
    else:
        return {}
    flat = {}
    for name, gradient in gradients.items():
        if name not in spec.tensors:
            flat[weight_key(name)] = gradient
        elif spec.tensors[name].is_list:
            flat |= {f"{name}[{index}]": each for index, each in enumerate(gradient)}
        else:
            flat[name] = gradient
    return flat
