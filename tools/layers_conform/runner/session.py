"""Plans a run and carries out its checks. The command and pytest both go through here."""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Iterator
from typing import Any

from layers_conform import frameworks
from layers_conform.cases.drawing import cases
from layers_conform.cases.search import Search
from layers_conform.checks import CHECKS, functions_of, parts_of
from layers_conform.errors import CannotRun, SpecError, Unsuitable, UsageError, Violation, suggest
from layers_conform.frameworks import KNOWN, Choice
from layers_conform.reading.catalogue import load_specs, select
from layers_conform.reading.spec import Spec
from layers_conform.results import DEFAULT_DEVICE, Result
from layers_conform.runner.choosing import choose, frameworks_in, is_a_layer, require_written_in
from layers_conform.runner.request import PROFILES, Request
from layers_conform.seam.framework import Framework
from layers_conform.seam.snippets import snippet
from layers_conform.targets import (
    Adapter,
    check_adapter,
    own_target,
    resolve,
    rules_for,
    without_an_absent_layout,
)
from layers_conform.trial import Trial, describe_error
from layers_conform.unspecified.flags import Description
from layers_conform.unspecified.spec import stand_in


class Session:
    """The specs and targets of one request. Making one raises `UsageError` on any misuse."""

    def __init__(self, request: Request, *, shrink: bool = True) -> None:
        if request.profile not in PROFILES:
            raise UsageError(f"Unknown profile {request.profile!r}. {suggest('', PROFILES)}")
        if request.framework not in (None, *KNOWN):
            raise UsageError(f"Unknown framework {request.framework!r}. {suggest('', KNOWN)}")
        if request.framework:
            frameworks.require_installed(request.framework)
        frameworks.prepare_for_imports()
        self.request, self._shrink = request, shrink
        by_profile = [
            name
            for name, check in CHECKS.items()
            if check.quick
            or check.quick_part
            or (request.profile == "full" and not check.by_name_only)
        ]
        self._checks = select("check", request.checks, CHECKS) if request.checks else by_profile
        self._targets: dict[str, Adapter] = {}
        self._choices: dict[str, Choice] = {}
        self._ready: set[str] = set()
        self._framework = functools.cache(Choice.load)
        self._specs = self._stand_in() if request.has_no_spec else self._select_specs()
        if not self.plan():
            raise UsageError(
                f"None of the checks {', '.join(self._checks)} applies to {', '.join(self._specs)}."
            )

    def _stand_in(self) -> dict[str, Spec]:
        request = self.request
        target = resolve(request.target)
        reference = None if request.reference is None else resolve(request.reference)
        is_layer, choice = is_a_layer(target), choose(request.framework, target, reference)
        if reference and is_a_layer(reference) != is_layer:
            raise UsageError("--target and --reference must both be functions, or both be layers.")
        is_numpy = bool(reference and frameworks_in(reference.implementation) == {"numpy"})
        described = Description(
            target,
            is_layer,
            reference,
            is_numpy,
            request.inputs,
            request.arguments,
            request.forward_only,
        )
        framework = self._framework(choice)
        with self._checking(framework, request.device):
            spec, target = stand_in(framework, described, require_written_in)
        self._targets[spec.name], self._choices[spec.name] = target, choice
        self._ready.add(spec.name)
        return {spec.name: spec}

    def _select_specs(self) -> dict[str, Spec]:
        request = self.request
        for flag in ("inputs", "arguments", "reference", "forward_only"):
            if getattr(request, flag):
                raise UsageError(f"--{flag} is for a --target that has no spec.")
        specs = load_specs(request.spec_path, request.spec)
        if request.target is not None and len(specs) > 1:
            raise UsageError(f"A target needs one spec. Choose with --spec: {', '.join(specs)}.")
        for name, spec in specs.items():
            _check_spec(spec)
            given = request.target
            self._targets[name] = target = resolve(own_target(spec) if given is None else given)
            check_adapter(spec, target)
            self._choices[name] = choose(request.framework, target)
            if given is not None:
                self._targets[name] = without_an_absent_layout(spec, target)
        return specs

    def plan(self) -> list[tuple[str, str]]:
        """Each selected spec with each selected check that has a meaning for its target."""

        def applies(spec: Spec, choice: Choice, check: str) -> bool:
            # The library's names and errors do not bind a target that was not written for Keras.
            is_excused = CHECKS[check].of_the_interface and spec.is_library and not choice.is_keras
            return bool(CHECKS[check].applies(spec) and parts_of(check, choice) and not is_excused)

        return [
            (name, check)
            for name, spec in self._specs.items()
            for check in self._checks
            if applies(spec, self._choices[name], check)
        ]

    def left_out(self) -> list[str]:
        """The selected checks that only TensorFlow has, and that a Keras target would get there."""
        on_tensorflow = Choice("tensorflow", is_keras=True)
        return [
            check
            for check in self._checks
            if parts_of(check, on_tensorflow)
            and any(
                choice.is_keras
                and not parts_of(check, choice)
                and CHECKS[check].applies(self._specs[name])
                for name, choice in self._choices.items()
            )
        ]

    def prepare(self) -> None:
        """Starts the frameworks, and makes sure that each target can be called as its spec says."""
        for name, spec in self._specs.items():
            framework = self._framework(self._choices[name])
            framework.existing_device(self.request.device)
            if name in self._ready or (spec.is_library and self.request.target is None):
                continue
            if spec.computes_on_tensors:
                self._targets[name] = target = framework.subject.fitted(spec, self._targets[name])
                strategy = cases(spec, rules_for(spec, target), seed=0)
                for case in Search(strategy, seed=0, size=1).varied(1, lambda _: True):
                    require_written_in(framework, target, case)
            self._ready.add(name)

    @contextlib.contextmanager
    def _checking(self, framework: Framework, device_name: str) -> Iterator[None]:
        device, quiet = (
            framework.existing_device(device_name),
            warnings.catch_warnings(action="ignore"),
        )
        with quiet, framework.checking(device), framework.subject.checking(device):
            yield

    @contextlib.contextmanager
    def trial(self, name: str, check: str) -> Iterator[Trial]:
        """A check about to begin, inside the settings that it needs."""
        self.prepare()
        request, framework = self.request, self._framework(self._choices[name])
        with self._checking(framework, DEFAULT_DEVICE if CHECKS[check].on_cpu else request.device):
            yield Trial(
                self._specs[name],
                self._targets[name],
                framework,
                check,
                seed=request.seed,
                thorough=request.profile == "full",
                own=request.target is None,
                shrink=self._shrink,
                timeout=request.timeout,
            )

    def run(self, name: str, check: str) -> Result:
        """Runs one check. Whatever the target does, the outcome is a result."""
        spec, request, choice = self._specs[name], self.request, self._choices[name]
        result = Result(name, check, "skipped", command=request.command(name, check))
        with self.trial(name, check) as trial:
            if check in spec.declared.exceptions:
                reason = f"The spec declares an exception: {spec.declared.exceptions[check]}"
                return dataclasses.replace(result, message=reason)
            in_part = CHECKS[check].quick_part and not (trial.thorough or request.checks)
            if in_part and choice.is_keras:
                trial.remark = f"Only its quick part ran. For the rest, add --checks={check}."
            functions, start = functions_of(check, choice, in_part=in_part), time.perf_counter()
            outcome = _outcome(trial, functions, check)
        seconds = time.perf_counter() - start
        return dataclasses.replace(result, **outcome, cases=trial.cases, seconds=seconds)


def _outcome(trial: Trial, functions: list[Any], check: str) -> dict[str, Any]:
    try:
        for function in functions:
            function(trial)
        trial.require_evidence(CHECKS[check].compares)
    except (CannotRun, Unsuitable) as reason:
        return {"message": str(reason)}
    except (Exception, SystemExit) as error:
        assumption = trial.latest.assumption if trial.latest else ""
        message = f"{describe_error(error)}\n{assumption}".strip()
        outcome = {"status": "failed", "message": message, "clause": trial.clause}
        outcome |= {"case": trial.describe_case(), "snippet": _snippet(trial)}
        if isinstance(error, Violation):
            return outcome | {"error": error.error, "tolerance": error.tolerance}
        return outcome
    closest = trial.closest
    return {
        "status": "passed",
        "message": trial.remark,
        "error": closest.error,
        "tolerance": closest.tolerance,
        "clause": closest.clause or trial.clause,
        "case": closest.case,
        "compiled": trial.compiled,
    }


def _snippet(trial: Trial) -> str:
    if trial.latest is None or isinstance(trial.case, str):
        return ""
    try:
        return snippet(trial.latest)
    except Exception:  # The target may be too broken to describe, and the failure still stands.
        return ""


def _check_spec(spec: Spec) -> None:
    for check in spec.declared.exceptions:
        if check not in CHECKS:
            problem = f"`exceptions` names no check: {check!r}. {suggest(check, CHECKS)}"
            raise SpecError(spec.doc.whole, problem)
    # A rule that crashes is a fault of the spec, and must not be blamed on the target.
    try:
        if spec.has_reference:
            Search(cases(spec, {}, seed=0), seed=0, size=3).varied(1, lambda _: True)
    except Exception as error:
        problem = f"Its `cases` or `weights` fail: {describe_error(error)}"
        raise SpecError(spec.doc.whole, problem) from None
