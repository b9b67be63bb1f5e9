"""Reads a random layer's noise out of it, by probing it from a fixed seed state."""

import copy
import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from layers_conform.cases.case import Case, Values
from layers_conform.cases.reference import Noise, noise_method
from layers_conform.errors import Violation
from layers_conform.running.instance import Instance, Run, Tensors
from layers_specs import Array
from layers_specs._declare.kinds import with_offer

# The outputs on some inputs, and the gradients of their sum.
Response = tuple[list[Array], Values]


def recover_noise(instance: Instance, run: Run, outputs_like: list[Array]) -> Noise:
    """Returns the noise of the run that starts from the instance's remembered state.

    Afterwards the instance is in the state that such a run leaves.
    """
    case = instance.case
    if not (case.spec.has_noise and case.training):
        return None
    ones = [np.ones(output.shape) for output in outputs_like]

    def respond(inputs: Values) -> Response:
        instance.restore_state()
        seen = run(inputs, ones)
        return seen.outputs, seen.gradients

    return _recovered(case, noise_method(case, "recover_noise"), respond, outputs_like)


def recover_successive_noise(
    instance: Instance, step: Any, outputs_like: list[Array], count: int
) -> list[Values]:
    """Returns the noise of `count` successive calls of `step`, a traced `forward_and_backward`.

    A spec's probes are mostly the same for each call. So each goes through all the calls in one
    loop of a graph, and what the reference says of it is worked out once.
    """
    case = instance.case
    ones = [tf.ones(output.shape, tf.float64) for output in outputs_like]

    @tf.function(autograph=False)
    def calls(tensors: Tensors) -> Any:
        def call(_: Any) -> Any:
            result = step(tensors, ones)
            return result["outputs"], {k: result["gradients"][k] for k in case.keys("float")}

        like = step.get_concrete_function(tensors, ones).structured_outputs
        dtypes = (
            [output.dtype for output in like["outputs"]],
            {key: like["gradients"][key].dtype for key in case.keys("float")},
        )
        return tf.map_fn(call, tf.range(count), fn_output_signature=dtypes, parallel_iterations=1)

    @_remembering
    def all_responses(inputs: Values) -> Any:
        instance.restore_state()
        return tf.nest.map_structure(np.asarray, calls(instance.tensors(inputs)))

    def respond(index: int, inputs: Values) -> Response:
        outputs, gradients = all_responses(inputs)
        return [each[index] for each in outputs], {k: g[index] for k, g in gradients.items()}

    reference = case.spec.definition(**case.options)
    remembered = _remembering(reference.call)
    reference.call = functools.wraps(remembered)(lambda *a, **k: copy.deepcopy(remembered(*a, **k)))
    method = with_offer(reference.recover_noise, {"weights": case.weights, "mask": case.mask})
    return [
        _recovered(case, method, functools.partial(respond, index), outputs_like)
        for index in range(count)
    ]


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """`functools.cache` for arguments that hold arrays."""
    results: dict[bytes, Any] = {}

    @functools.wraps(function)
    def remembered(*args: Any, **kwargs: Any) -> Any:
        if (key := pickle.dumps((args, kwargs))) not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return remembered


def _recovered(
    case: Case,
    method: Callable[..., Any],
    respond: Callable[[Values], Response],
    outputs_like: list[Array],
) -> Values:
    spec = case.spec
    argument, pattern = next(iter(spec.tensors.items()))
    keys = [key for key, slot in case.slots.items() if slot.argument == argument]

    def probe(inputs: Any) -> tuple[Any, Any]:
        arrays = map(np.asarray, inputs if pattern.is_list else [inputs])
        found, by_key = respond({**case.inputs, **dict(zip(keys, arrays, strict=True))})
        shapes, due = ([output.shape for output in side] for side in (found, outputs_like))
        if shapes != due:
            raise Violation(f"The outputs have shapes {shapes}, not {due}.")
        outputs = [output.astype(np.float64) for output in found]
        gradients = [by_key[key].astype(np.float64) for key in keys if key in by_key]
        return (
            outputs if spec.returns and spec.returns.is_list else outputs[0],
            gradients if pattern.is_list else next(iter(gradients), None),
        )

    return dict(method(probe, case.arguments()[argument]))
