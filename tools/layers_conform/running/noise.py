"""Reads a random layer's noise out of it, by probing it from a fixed seed state."""

from typing import Any

import numpy as np

from layers_conform.cases.reference import Noise, noise_method
from layers_conform.errors import Violation
from layers_conform.running.instance import Instance, Run
from layers_specs import Array


def recover_noise(instance: Instance, run: Run, outputs_like: list[Array]) -> Noise:
    """Returns the noise of the run that starts from the instance's remembered state.

    Afterwards the instance is in the state that such a run leaves.
    """
    case, spec = instance.case, instance.case.spec
    if not (spec.has_noise and case.training):
        return None
    argument, pattern = next(iter(spec.tensors.items()))
    keys = [key for key, slot in case.slots.items() if slot.argument == argument]
    ones = [np.ones(output.shape) for output in outputs_like]

    def probe(inputs: Any) -> tuple[Any, Any]:
        arrays = map(np.asarray, inputs if pattern.is_list else [inputs])
        instance.restore_state()
        seen = run({**case.inputs, **dict(zip(keys, arrays, strict=True))}, ones)
        shapes = [output.shape for output in seen.outputs]
        if shapes != [one.shape for one in ones]:
            raise Violation(f"The outputs have shapes {shapes}, not {[o.shape for o in ones]}.")
        outputs = [output.astype(np.float64) for output in seen.outputs]
        gradients = [seen.gradients[k].astype(np.float64) for k in keys if k in seen.gradients]
        return (
            outputs if spec.returns and spec.returns.is_list else outputs[0],
            gradients if pattern.is_list else next(iter(gradients), None),
        )

    return dict(noise_method(case, "recover_noise")(probe, case.arguments()[argument]))
