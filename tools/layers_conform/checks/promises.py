"""What the library promises of all its layers, beyond what any one spec says."""

from layers_conform.reading.catalogue import LIBRARY_SPECS
from layers_conform.trial import Trial


def is_the_library(trial: Trial) -> bool:
    """Whether the target is the library's implementation of one of its own specs."""
    return trial.own and trial.spec.definition.__module__.partition(".")[0] == LIBRARY_SPECS
