"""Decodes a case in chunks, and compares that with the reference's full pass."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import resized
from layers_conform.cases.precision import FLOAT32, Policy
from layers_conform.cases.reference import evaluate_derived
from layers_conform.comparing.agreement import compare_form, compare_outputs
from layers_conform.errors import Unsuitable
from layers_conform.seam.subject import Observed, Tensors, parameters_of
from layers_conform.trial import Trial

LENGTH = 12  # A multiple of every small stride.
_UNEVEN = (1, 2, 1, 3, 5)

# Takes some steps' tensors and a state, and returns the outputs, their mask and the next state.
Step = Callable[[Tensors, Any], tuple[Any, Any, Any]]


def for_causal_cases(
    trial: Trial,
    count: int,
    words: str,
    body: Callable[["Decoder"], None],
    policy: Policy = FLOAT32,
    where: Callable[[Case], bool] = lambda case: True,
) -> None:
    def decode(case: Case) -> None:
        decoder = Decoder(trial, case, policy)
        with decoder.subject.scope():
            body(decoder)

    trial.clause = trial.spec.doc.methods["step"]
    with trial.circumstance(words):
        trial.for_cases(
            count,
            decode,
            rules={"training": False},
            where=lambda case: case.ask(trial.spec.declared.causal) and where(case),
        )


class Decoder:
    """The target, with a case that is `LENGTH` steps long.

    Attributes:
        stride: How many steps the reference takes for each output.
        uneven: Sizes of chunks, in whole strides.
        timed: The keys of the tensors that have the steps' axis.
    """

    def __init__(self, trial: Trial, case: Case, policy: Policy) -> None:
        axis = case.first_axes[1] if len(case.first_axes) > 2 else None
        if axis is None:
            raise Unsuitable
        self.trial = trial
        self.case = trial.case = case = policy.rounded(resized(case, {axis: LENGTH}))
        self.expected = evaluate_derived(case)
        self.stride, rest = divmod(LENGTH, self.expected.outputs[0].shape[1])
        if rest:
            raise Unsuitable
        self.subject = trial.loaded(case, policy)
        self.uneven = [size * self.stride for size in _UNEVEN]
        self.timed = [key for key in case.inputs if case.slots[key].axes[1:2] == (axis,)]
        self.batch_size = len(self.expected.outputs[0])

    def initial_state(self, batch_size: Any) -> Any:
        start = self.subject.decoder().initial_state
        has_a_cache = "max_length" in parameters_of(start)
        return start(batch_size, **({"max_length": LENGTH} if has_a_cache else {}))

    def chunk(self, start: int, size: int, examples: slice = slice(None)) -> Tensors:
        inputs = self.case.inputs
        steps = {key: inputs[key][examples, start : start + size] for key in self.timed}
        return dict(self.subject.tensors(inputs | steps))

    def step(self, tensors: Tensors, state: Any, mask_by_name: bool = False) -> tuple[Any, ...]:
        by_name = mask_by_name and bool(re.search(r"\bmask=", self.trial.clause.text))
        return tuple(self.subject.step(tensors, state, mask_by_name=by_name))

    def decode(self, step: Step, sizes: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """Returns the outputs and masks of chunks of these sizes, repeated up to the length."""
        outputs, masks = [], []
        start, state = 0, self.initial_state(self.batch_size)
        form = form_of(state)
        for size in itertools.cycle(sizes):
            if start >= LENGTH:
                break
            chunk = self.chunk(start, min(size, LENGTH - start))
            step(chunk, state)  # A search steps from one state twice, so that must not change it.
            y, mask, state = step(chunk, state)
            self.trial.require(
                form_of(state) == form, f"The state {form} becomes {form_of(state)}."
            )
            outputs.append(y)
            masks.append(mask)
            start += size
        return outputs, masks

    def compare(self, outputs: list[Any], masks: list[Any]) -> None:
        array = self.trial.framework.array
        y = np.concatenate([*map(array, outputs)], axis=1)
        mask = None if any(m is None for m in masks) else np.concatenate([*map(array, masks)], 1)
        policy, observed = self.subject.policy, Observed([y], [mask], {}, {})
        compare_form(self.trial, self.case, policy, observed, self.expected)
        compare_outputs(self.trial, self.case, policy, None, [y], self.expected)


def form_of(state: Any) -> Any:
    """The dtype and the shape of each tensor in a state."""
    if isinstance(state, Mapping):
        return {key: form_of(part) for key, part in state.items()}
    if isinstance(state, list | tuple):
        return [*map(form_of, state)]
    if not hasattr(state, "shape"):
        return type(state).__name__
    return f"{getattr(state.dtype, 'name', state.dtype)}{list(state.shape)}"
