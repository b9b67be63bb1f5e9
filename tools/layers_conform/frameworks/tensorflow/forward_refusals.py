"""Tells a refusal of forward-mode differentiation from a crash in it."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

from layers_conform.errors import Violation
from layers_conform.trial import Trial, own_words

_NAMES_FORWARD_MODE = re.compile(r"forward[- ]mode|ForwardAccumulator|\bjvps?\b", re.IGNORECASE)
# The functions from which TensorFlow works out an op's tangents.
_RECORDERS = re.compile(r"record_gradient|record_operation|_jvp_")


@contextlib.contextmanager
def unless_refused(trial: Trial) -> Iterator[None]:
    """Passes over a deliberate refusal, and over an op that TensorFlow has no forward mode for.

    The library promises forward mode, so that second excuse does not serve it.
    """
    with _whole_tracebacks():
        try:
            yield
        except Violation:
            raise
        except Exception as error:
            original = _original(error)
            excused = not trial.is_library and _is_a_gap_in_tensorflow(original)
            if not (excused or _is_deliberate(original)):
                raise
            trial.add_remark(f"Forward mode is refused: {own_words(original)[:200]}")


def _original(error: BaseException) -> BaseException:
    """AutoGraph raises a copy, with none of the frames."""
    while error.__context__ is not None and hasattr(error.__context__, "ag_error_metadata"):
        error = error.__context__
    return error


def _is_deliberate(error: BaseException) -> bool:
    if isinstance(error, NotImplementedError):
        return True
    can_refuse = isinstance(error, ValueError | TypeError | LookupError | RuntimeError)
    return can_refuse and bool(_NAMES_FORWARD_MODE.search(own_words(error)))


def _is_a_gap_in_tensorflow(error: BaseException) -> bool:
    """Whether TensorFlow raised it while working out tangents, with no other code in between."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if _RECORDERS.match(frame.name):
            return True
        if not Path(frame.filename).is_relative_to(Path(tf.__file__).parent):
            return False
    return False


@contextlib.contextmanager
def _whole_tracebacks() -> Iterator[None]:
    filtering = [
        each for each in (tf.debugging, keras.config) if each.is_traceback_filtering_enabled()
    ]
    for each in filtering:
        each.disable_traceback_filtering()
    try:
        yield
    finally:
        for each in filtering:
            each.enable_traceback_filtering()
