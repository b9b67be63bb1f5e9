"""Checks that `initial_state` and `step` give what the full pass gives, however it is cut up."""

import functools

from layers_conform.cases.case import Case
from layers_conform.cases.precision import FLOAT64, MIXED_BFLOAT16, NARROWED_FLOAT64
from layers_conform.comparing.decoder import Decoder, for_causal_cases
from layers_conform.errors import CannotRun, Unsuitable
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    if trial.is_borrowed:
        trial.for_cases(1, functools.partial(_require_the_methods, trial))
    for_causal_cases(trial, 12, "in uneven chunks", _in_chunks)
    for policy in (FLOAT64 if trial.is_keras else NARROWED_FLOAT64, MIXED_BFLOAT16):
        for_causal_cases(trial, 2, trial.words_for(policy), _in_chunks, policy)
    if trial.is_keras:
        for_causal_cases(trial, 2, "with an empty batch", _empty_batch)


def _require_the_methods(trial: Trial, case: Case) -> None:
    layer = trial.loaded(case).object
    if not (hasattr(layer, "initial_state") or hasattr(layer, "step")):
        raise CannotRun("The target has no `initial_state` and no `step`.")


def _in_chunks(decoder: Decoder) -> None:
    sizes = decoder.uneven
    decoder.compare(*decoder.decode(decoder.step, sizes))
    if decoder.case.mask is not None:
        by_name = functools.partial(decoder.step, mask_by_name=True)
        decoder.compare(*decoder.decode(by_name, sizes[1:]))


def _empty_batch(decoder: Decoder) -> None:
    """A search ends with no sequence left."""
    if len(decoder.case.inputs) > len(decoder.timed):
        raise Unsuitable
    empty = decoder.chunk(0, decoder.stride, slice(0))
    found = list(decoder.step(empty, decoder.initial_state(0))[0].shape)
    due = [0, 1, *decoder.expected.outputs[0].shape[2:]]
    decoder.trial.require(found == due, f"The output has the shape {found}, not {due}.")
