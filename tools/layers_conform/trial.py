"""One check of one spec in progress: it supplies cases and collects evidence."""

import contextlib
import dataclasses
import math
import re
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import cases
from layers_conform.cases.precision import FLOAT32, Policy, largest, sensitivity
from layers_conform.cases.search import Search
from layers_conform.errors import CannotRun, Clause, Unsuitable, Violation
from layers_conform.reading.spec import Spec
from layers_conform.results import DEFAULT_TIMEOUT, Compared
from layers_conform.seam.framework import Framework
from layers_conform.seam.subject import Subject
from layers_conform.targets import Adapter, rules_for

_SMALLEST_POOL = 40
_PACKAGES = "layers_conform|keras|tensorflow|torch|jax|flax|equinox|numpy|hypothesis"
_MACHINERY = re.compile(rf"[/\\]({_PACKAGES})[/\\]|__autograph|contextlib")


@dataclasses.dataclass
class Evidence:
    """The comparison that came closest to its tolerance."""

    error: float | None = None
    tolerance: float | None = None
    case: str = ""
    clause: Clause | None = None
    closeness: float = -1.0


class Trial:
    """The state that a check works with.

    Attributes:
        own: Whether the target is the spec's own implementation, rather than someone else's.
        clause: The clause being checked, which a failure will cite.
        case: The case being run, which a failure will show.
        latest: The subject that was set up last, whose run a failure spells as code.
        compared: What kinds of thing it has compared so far.
        smallest_pool: How many cases are drawn, to choose the few that are run.
        remark: How far the check went, for the report of a pass.
    """

    def __init__(
        self,
        spec: Spec,
        target: Adapter,
        framework: Framework,
        check: str,
        *,
        seed: int,
        thorough: bool,
        own: bool,
        shrink: bool,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.spec, self.target, self.thorough, self.own = spec, target, thorough, own
        self.framework, self.timeout = framework, timeout
        self.latest: Subject | None = None
        self.seed = zlib.crc32(f"{seed} {spec.name} {check}".encode()) >> 2
        self.clause: Clause = spec.doc.formula
        self.case: Case | str = ""
        self.closest = Evidence()
        self.cases = 0
        self.compiled: list[dict[str, Any]] = []
        self.compared: set[Compared] = set()
        self.remark = ""
        self.demands_stability = check == "hard_inputs"
        self.smallest_pool = _SMALLEST_POOL
        self.shrinks = shrink
        self._comparisons = 0
        self._unsuitable = ""

    @property
    def is_library(self) -> bool:
        """Whether the target is one of this library's. They are many, so each gets fewer cases."""
        return self.own and self.spec.is_library

    @property
    def is_keras(self) -> bool:
        return self.framework.subject.is_keras

    @property
    def is_borrowed(self) -> bool:
        """Whether one of the library's specs judges a target that was not written for Keras.

        Such a target is held to the maths, and not to the library's interface.
        """
        return self.spec.is_library and not self.is_keras

    @property
    def has_a_plain_version(self) -> bool:
        """Whether its reference is the user's, from `--reference`."""
        return self.spec.plain_version is not None

    @property
    def pinned(self) -> set[str]:
        """The names that the adapter fixes, which no check may vary."""
        return {*rules_for(self.spec, self.target)}

    def fewer_if_random(self, count: int) -> int:
        """A random function is run hundreds of times for each case, so it gets fewer."""
        return max(1, count // 5) if self.spec.declared.random else count

    def subject(self, case: Case, policy: Policy = FLOAT32, *, seeded: bool = True) -> Any:
        """Constructs the target for `case`. The result is a `framework.subject`."""
        self.latest = None
        self.latest = self.framework.subject(
            self.framework, self.target, case, policy, seeded=seeded
        )
        return self.latest

    def loaded(self, case: Case, policy: Policy = FLOAT32) -> Any:
        """A subject that has the case's weights."""
        return self.subject(case, policy).build().load()

    def seeded(self, case: Case, seed: int | None) -> Any:
        """A loaded subject whose noise follows from `seed` alone, or from nothing."""
        subject = self.subject(case.replace(names={**case.names, "seed": seed}), seeded=False)
        return subject.build().load()

    def conditioning(self, case: Case, policy: Policy, quantity: Callable[[Case], Any]) -> float:
        """What an ill-conditioned `quantity` adds to its tolerance.

        A textbook formula such as `mean(x**2) - mean(x)**2` squares the condition number, and some
        frameworks choose it for speed. Outside Keras, only `hard_inputs` holds that against them.
        """
        moves = sensitivity(case, policy.roundoff, quantity)
        if self.is_keras or self.demands_stability or policy.roundoff != FLOAT32.roundoff:
            return 2 * moves
        size = max(largest(quantity(case)), 1.0)
        return 2 * moves + min(moves**2 / (policy.roundoff * size), size / 10)

    def words_for(self, policy: Policy) -> str:
        return f"in {policy.name if self.is_keras else policy.compute_dtype}"

    def add_remark(self, remark: str) -> None:
        if remark not in self.remark:
            self.remark = f"{self.remark} {remark}".strip()

    def count(self, quick: int, library: int, other: int) -> int:
        """Picks a number of cases by the profile and the target. A few need only a small pool."""
        if self.thorough and not self.is_library:
            return other
        self.smallest_pool = _SMALLEST_POOL // 2
        return library if self.thorough else quick

    def search(
        self, count: int, rules: Mapping[str, Any] | None = None, *, weights: bool = True
    ) -> Search:
        self.seed += 1
        rules = {**rules_for(self.spec, self.target), **(rules or {})}
        strategy = cases(self.spec, rules, self.seed, weights=weights)
        return Search(strategy, self.seed, max(self.smallest_pool, 2 * count))

    def for_cases(
        self,
        count: int,
        body: Callable[[Case], Any],
        *,
        rules: Mapping[str, Any] | None = None,
        where: Callable[[Case], Any] = lambda case: True,
        weights: bool = True,
        shrink: bool = True,
    ) -> None:
        """Runs `body` on `count` suitable cases. The first to fail is shrunk, and fails again."""
        search = self.search(count, rules, weights=weights)
        wanted = self.cases + count
        for case in search.varied(4 * count, where):
            try:
                self._run(body, case)
            except CannotRun:
                raise
            except Exception as error:
                if not (self.shrinks and shrink):
                    raise
                raise self._shrunk(search, case, error, body, where) from None
            if self.cases >= wanted:
                break
        self.case, self.latest = "", None

    def _shrunk(
        self,
        search: Search,
        case: Case,
        error: Exception,
        body: Callable[[Case], Any],
        where: Callable[[Case], Any],
    ) -> Exception:
        """Returns the error of the smallest case that fails as `case` did."""
        failures = {repr(case.drawn): (error, self.case, self.clause, self.latest)}

        def fails(smaller: Case) -> bool:
            try:
                if where(smaller):
                    self._run(body, smaller)
            except Exception as again:
                failures[repr(smaller.drawn)] = again, self.case, self.clause, self.latest
                return type(again) is type(error)
            return False

        found = failures[repr(search.shrink(case, fails).drawn)]
        smallest, self.case, self.clause, self.latest = found
        return smallest

    def _run(self, body: Callable[[Case], Any], case: Case) -> None:
        self.case, before = case, self._comparisons
        with self.if_suitable():
            body(case)
        self.cases += self._comparisons > before

    @contextlib.contextmanager
    def if_suitable(self) -> Iterator[None]:
        """Passes over a case that shows nothing, and keeps the reason in case none does."""
        try:
            yield
        except Unsuitable as reason:
            self._unsuitable = str(reason) or self._unsuitable

    def note_compared(self, *kinds: Compared) -> None:
        self._comparisons += 1
        self.compared |= {"facts", *kinds}

    @contextlib.contextmanager
    def circumstance(self, words: str) -> Iterator[None]:
        """Adds `words`, such as "under XLA", to whatever goes wrong inside."""
        try:
            yield
        except Exception as error:
            if words:
                error.add_note(words)
            raise

    def require(self, condition: Any, message: str) -> None:
        self.note_compared()
        if not condition:
            raise Violation(message)

    def note_compiled(self, figures: dict[str, Any]) -> None:
        """Records what a compiler said of a program that it accepted."""
        self.note_compared()
        self.compiled.append(figures)

    def within(self, what: str, error: float, tolerance: float, detail: str = "") -> None:
        """Records an error, and fails if it exceeds its tolerance or is NaN."""
        self.note_compared("values")
        if not error <= tolerance:
            raise Violation(f"{what}{detail}", error=error, tolerance=tolerance)
        closeness = error / tolerance if error else 0.0
        if closeness > self.closest.closeness:
            self.closest = Evidence(error, tolerance, self.describe_case(), self.clause, closeness)

    def close(
        self,
        what: str,
        actual: Any,
        expected: Any,
        tolerance: Any,
        *,
        conditioning: Callable[[], float] = lambda: 0.0,
        where: Any = True,
    ) -> None:
        """Compares arrays. `conditioning` is costly, so it is added only where it is needed."""
        actual, expected = np.asarray(actual), np.asarray(expected)
        if actual.shape != expected.shape:
            raise Violation(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}.")
        if not (actual.size and np.any(where)):
            return
        with np.errstate(all="ignore"):
            errors = np.where(where, abs(actual.astype(np.float64) - expected), 0.0)
            tolerance = np.broadcast_to(tolerance, errors.shape)
            if np.isfinite(errors).all() and (errors > tolerance).any():
                tolerance = tolerance + conditioning()
            excess = np.where(np.isnan(errors), math.inf, errors / np.maximum(tolerance, 1e-300))
        index = np.unravel_index(excess.argmax(), excess.shape)
        place = f" at {[int(i) for i in index]}" if index else ""
        found, due = float(actual[index]), float(expected[index])
        digits = 17 if f"{found:.9g}" == f"{due:.9g}" else 9
        detail = f"{place} is {found:.{digits}g}, not {due:.{digits}g}."
        self.within(what, float(errors[index]), float(tolerance[index]), detail)

    def require_evidence(self, kind: Compared) -> None:
        """A check that compared nothing of what it is about has not passed."""
        if kind not in self.compared:
            what = "nothing" if kind == "facts" else f"no {kind}"
            if "declines" in self.remark:
                raise CannotRun(self.remark)
            raise CannotRun(
                f"It compared {what}. None of the cases that the spec allows can show this. "
                f"{self._unsuitable}".strip()
            )

    def describe_case(self) -> str:
        return self.case if isinstance(self.case, str) else self.case.describe()


def describe_error(error: BaseException) -> str:
    """Says what went wrong, in what circumstances, and for a crash also where."""
    notes = ", ".join(n for n in reversed(getattr(error, "__notes__", [])) if "\n" not in n)
    prefix = f"{notes[0].upper()}{notes[1:]}: " if notes else ""
    if isinstance(error, Violation):
        return f"{prefix}{error}"
    text = own_words(error)
    text = text if len(text) <= 1200 else f"{text[:400]} [...] {text[-800:]}"
    frame = (frames_of_the_target(error) or traceback.extract_tb(error.__traceback__))[-1]
    return f"{prefix}{type(error).__name__}: {text}\nRaised at {frame.filename}:{frame.lineno}."


def frames_of_the_target(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames that an error passed through, apart from the judge's and the frameworks'."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not _MACHINERY.search(frame.filename)]


def own_words(error: BaseException) -> str:
    """An exception's message, without the colours and the argument list that Keras adds."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    return " ".join(text.partition("Arguments received by")[0].split())
