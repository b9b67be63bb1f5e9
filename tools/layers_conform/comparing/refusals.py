"""Tells a refusal from an accident. Any other exception from a target fails its check."""

import contextlib
import dis
import re
from collections.abc import Callable, Iterator
from typing import Any

from layers_conform.cases.case import Case
from layers_conform.cases.precision import Policy
from layers_conform.cases.reference import evaluate_checked
from layers_conform.comparing.slopes import random_cotangents
from layers_conform.errors import CannotRun, Unsuitable, Violation
from layers_conform.reading.docstrings import Entry
from layers_conform.seam.subject import Run
from layers_conform.trial import Trial, own_words

BAD_DATA = "InvalidArgumentError"

# Where an error is an accident of the target's, even if a `raise` stands there.
_INSIDE_A_FRAMEWORK = re.compile(
    r"[/\\](layers_conform|keras|tensorflow|torch(?![/\\]nn)|jax|numpy)[/\\]"
)
# Compiled code has no `raise` to see, so its words must say both that and what it lacks.
_NOT_OFFERED = re.compile(r"not implemented|unsupported|not support|must be contiguous", re.I)
_WHAT_IS_LACKED = re.compile(
    r"type|half|float|double|contiguous|dim|size|derivative|differentia|forward|backward", re.I
)


def is_of_type(error: Exception, name: str) -> bool:
    return name in (kind.__name__ for kind in type(error).__mro__)


def quoted_arguments(trial: Trial, entry: Entry) -> list[str]:
    """The arguments that a `Raises` entry puts in backticks, under the target's names."""
    spec, renamed = trial.spec, trial.target.arguments
    quoted = re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", entry.clause.text)))
    methods = " ".join(clause.text for clause in spec.doc.methods.values())
    of_methods = re.findall(r"\w+", " ".join(re.findall(r"`\w+\(([^`]*)\)`", methods)))
    known = {*spec.parameters, *spec.doc.call_arguments, *of_methods}
    return [renamed.get(name) or name for name in dict.fromkeys(quoted) if name in known]


def mentions(error: Exception, names: list[str]) -> bool:
    return any(re.search(rf"\b{name}\b", own_words(error), re.IGNORECASE) for name in names)


def is_documented(trial: Trial, error: Exception) -> bool:
    """Whether `error` has the type of a `Raises` entry, and names what that entry quotes."""
    return any(
        (is_of_type(error, entry.name) or not _binds(trial, entry.name))
        and mentions(error, quoted_arguments(trial, entry))
        for entry in trial.spec.doc.raises
    )


def _binds(trial: Trial, name: str) -> bool:
    """The class of an error is Keras's habit, and that for bad data TensorFlow's."""
    return trial.is_keras and (name != BAD_DATA or trial.framework.name == "tensorflow")


def require_raises(trial: Trial, name: str, action: Callable[[], Any]) -> Exception:
    try:
        action()
    except Unsuitable:
        raise
    except Exception as error:
        trial.require(
            is_of_type(error, name) or not _binds(trial, name),
            f"It raises {type(error).__name__}, not {name}: {own_words(error)[:300]}",
        )
        return error
    raise Violation(f"It raises no {name}.")


def is_deliberate(error: Exception) -> bool:
    """Whether the target's own `raise` or `assert` gave it, or a framework's lack of a kernel."""
    if isinstance(error, Violation | Unsuitable | CannotRun):
        return False
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_a_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_torch_check = code.co_name == "_check_with"
    is_stated = is_a_raise and (is_torch_check or not _INSIDE_A_FRAMEWORK.search(code.co_filename))
    says_so = all(words.search(own_words(error)) for words in (_NOT_OFFERED, _WHAT_IS_LACKED))
    is_lacking = isinstance(error, RuntimeError | ValueError) and says_so
    return is_stated or isinstance(error, NotImplementedError) or is_lacking


@contextlib.contextmanager
def unless_declined(trial: Trial, what: str) -> Iterator[None]:
    """A kernel may say that it does not take something. A Keras layer is to take it all."""
    try:
        yield
    except Exception as error:
        if (trial.is_keras and not trial.has_a_plain_version) or not is_deliberate(error):
            raise
        trial.add_remark(f"It declines {what}.")
        raise Unsuitable(f"It declines {what}: {own_words(error)[:200]}") from error


def compiles(trial: Trial, run: Run, case: Case, policy: Policy) -> bool:
    """Whether the compiler takes an ordinary case. If it does not, `execution` reports that."""
    cotangents = None
    if case.spec.differentiable:
        cotangents = random_cotangents(case, evaluate_checked(case), policy)
    try:
        run(case.inputs, cotangents)
    except trial.framework.cannot_compile:
        return False
    return True
