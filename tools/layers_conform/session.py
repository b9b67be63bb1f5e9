"""Plans a run and carries out its checks. The command and pytest both go through here."""

import dataclasses
import shlex
import time
from typing import Any

from layers_conform.cases.drawing import cases
from layers_conform.cases.search import Search
from layers_conform.checks import CHECKS
from layers_conform.errors import CannotRun, SpecError, UsageError, Violation, suggest
from layers_conform.reading.catalogue import load_specs, select
from layers_conform.reading.spec import Spec
from layers_conform.results import DEFAULT_DEVICE, DEFAULT_TIMEOUT, Result
from layers_conform.targets import (
    Adapter,
    check_adapter,
    own_target,
    resolve,
    without_an_absent_layout,
)
from layers_conform.trial import Trial, describe_error

PROFILES = ("quick", "full")


@dataclasses.dataclass(frozen=True)
class Request:
    """What to judge and how. The fields are the command's flags."""

    spec: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    target: Any = None
    spec_path: str | None = None
    inputs: str | None = None
    arguments: str | None = None
    profile: str = ""
    seed: int = 0
    device: str = DEFAULT_DEVICE
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if not self.profile:  # Someone who judges their own code wants the whole answer.
            is_library = self.target is None and self.spec_path is None
            object.__setattr__(self, "profile", "quick" if is_library else "full")

    @property
    def has_no_spec(self) -> bool:
        return self.target is not None and not self.spec and not self.spec_path

    @property
    def can_be_typed(self) -> bool:
        return self.target is None or isinstance(self.target, str)

    def command(self, spec: str, check: str) -> str:
        """The command that repeats one check."""
        flags = {
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)},
            "spec": None if self.has_no_spec else spec,
            "checks": check,
            "device": None if self.device == DEFAULT_DEVICE else self.device,
            "timeout": None if self.timeout == DEFAULT_TIMEOUT else f"{self.timeout:g}",
        }
        given = [f"--{name}={shlex.quote(str(v))}" for name, v in flags.items() if v is not None]
        return " ".join(["layers-conform", *given])


class Session:
    """The specs and targets of one request. Making one raises `UsageError` on any misuse."""

    def __init__(self, request: Request, *, shrink: bool = True) -> None:
        if request.profile not in PROFILES:
            raise UsageError(f"Unknown profile {request.profile!r}. {suggest('', PROFILES)}")
        self.request, self._shrink = request, shrink
        by_profile = [
            name
            for name, check in CHECKS.items()
            if check.quick
            or check.quick_part
            or (request.profile == "full" and not check.by_name_only)
        ]
        self._checks = select("check", request.checks, CHECKS) if request.checks else by_profile
        self._specs = self._select_specs()
        self._targets: dict[str, Adapter] = {}
        for spec in self._specs.values():
            for check in spec.declared.exceptions:
                if check not in CHECKS:
                    problem = f"`exceptions` names no check: {check!r}. {suggest(check, CHECKS)}"
                    raise SpecError(spec.doc.whole, problem)
            if spec.has_reference:
                _try_rules(spec)
        if not self.plan():
            raise UsageError(
                f"None of the checks {', '.join(self._checks)} applies to {', '.join(self._specs)}."
            )

    def _select_specs(self) -> dict[str, Spec]:
        request = self.request
        if request.has_no_spec:
            from layers_conform.running.stand_in import stand_in_spec

            start_tensorflow()
            spec = stand_in_spec(resolve(request.target), request.inputs, request.arguments)
            return {spec.name: spec}
        if request.inputs or request.arguments:
            raise UsageError("--inputs and --arguments are for a --target that has no spec.")
        specs = load_specs(request.spec_path, request.spec)
        if request.target is not None and len(specs) > 1:
            raise UsageError(f"A target needs one spec. Choose with --spec: {', '.join(specs)}.")
        return specs

    def plan(self) -> list[tuple[str, str]]:
        """Each selected spec with each selected check that applies to it."""
        return [
            (name, check)
            for name, spec in self._specs.items()
            for check in self._checks
            if CHECKS[check].applies(spec)
        ]

    def import_targets(self) -> None:
        """Starts TensorFlow and imports the implementations."""
        start_tensorflow()
        from layers_conform.running.environment import existing_device

        self._device = existing_device(self.request.device)
        for name, spec in self._specs.items():
            if name not in self._targets:
                given = self.request.target
                self._targets[name] = resolve(own_target(spec) if given is None else given)
                check_adapter(spec, self._targets[name])
                if given is not None:
                    self._targets[name] = without_an_absent_layout(spec, self._targets[name])

    def run(self, name: str, check: str) -> Result:
        """Runs one check. Whatever the target does, the outcome is a result."""
        self.import_targets()
        from layers_conform.running.environment import checking

        spec, request = self._specs[name], self.request
        result = Result(name, check, "skipped", command=request.command(name, check))
        if check in spec.declared.exceptions:
            reason = f"The spec declares an exception: {spec.declared.exceptions[check]}"
            return dataclasses.replace(result, message=reason)
        trial = Trial(
            spec,
            self._targets[name],
            check,
            seed=request.seed,
            thorough=request.profile == "full",
            own=request.target is None,
            shrink=self._shrink,
            timeout=request.timeout,
        )
        in_part = bool(CHECKS[check].quick_part) and not (trial.thorough or request.checks)
        if in_part:
            trial.remark = f"Only its quick part ran. For the rest, add --checks={check}."
        function, start = CHECKS[check].load(in_part=in_part), time.perf_counter()
        outcome: dict[str, Any]
        try:
            with checking(DEFAULT_DEVICE if CHECKS[check].on_cpu else self._device):
                function(trial)
            trial.require_evidence(CHECKS[check].compares)
        except CannotRun as reason:
            outcome = {"message": str(reason)}
        except (Exception, SystemExit) as error:
            outcome = {"status": "failed", "message": describe_error(error)}
            outcome |= {"clause": trial.clause, "case": trial.describe_case()}
            if isinstance(error, Violation):
                outcome |= {"error": error.error, "tolerance": error.tolerance}
        else:
            closest = trial.closest
            outcome = {"status": "passed", "error": closest.error, "tolerance": closest.tolerance}
            outcome |= {"clause": closest.clause or trial.clause, "case": closest.case}
            outcome |= {"compiled": trial.compiled, "message": trial.remark}
        seconds = time.perf_counter() - start
        return dataclasses.replace(result, **outcome, cases=trial.cases, seconds=seconds)


def _try_rules(spec: Spec) -> None:
    """A rule that crashes is a fault of the spec, and must not be blamed on the target."""
    try:
        Search(cases(spec, {}, seed=0), seed=0, size=3).varied(1, lambda _: True)
    except Exception as error:
        problem = f"Its `cases` or `weights` fail: {describe_error(error)}"
        raise SpecError(spec.doc.whole, problem) from None


def start_tensorflow() -> None:
    from layers_conform.running.environment import request_two_devices

    request_two_devices()
