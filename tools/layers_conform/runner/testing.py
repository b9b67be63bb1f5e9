"""The checks as a pytest test."""

import dataclasses
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layers_conform.errors import UsageError, suggest
from layers_conform.reports.terminal import describe
from layers_conform.results import DEFAULT_DEVICE
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session


def conformance_test(
    spec: str | Sequence[str] = (),
    target: Any = None,
    *,
    spec_path: str | os.PathLike[str] | None = None,
    checks: str | Sequence[str] = (),
    inputs: str | None = None,
    arguments: str | None = None,
    profile: str = "full",
    seed: int = 0,
    device: str = DEFAULT_DEVICE,
    expected_failures: Mapping[str, str] | None = None,
    framework: str | None = None,
    reference: Any = None,
    forward_only: bool = False,
) -> Callable[..., None]:
    """Returns a pytest test with one case for each spec and check.

    Assign it to a name that starts with `test_`. The arguments are the flags of `layers-conform`.

    Args:
        spec: Names or globs. By default, every spec.
        target: A class, a function, an `Adapter` or `"module:name"`.
        spec_path: A file or package of your own specs.
        checks: Names or globs. By default, those of the profile.
        inputs: With a target and no spec, the shape patterns of its inputs.
        arguments: With a target and no spec, its arguments, as in `"units=4"`.
        profile: `"full"` or `"quick"`.
        seed: Seeds every case.
        device: Where the numerical checks run, such as `"GPU:0"`.
        expected_failures: Maps `"check"` or `"Spec.check"` to the reason why it fails. They are
            strict: one that passes fails the test.
        framework: `"tensorflow"`, `"torch"` or `"jax"`. By default, what the target shows.
        reference: With a target and no spec, a plain version to hold it to.
        forward_only: With a target and no spec, whether it has no gradients.
    """
    import pytest

    path = None if spec_path is None else os.fspath(spec_path)
    request = Request(
        *(_names(spec), _names(checks), target, path, inputs, arguments, profile, seed, device),
        framework=framework,
        reference=reference,
        forward_only=forward_only,
    )
    session = Session(request)
    session.prepare()
    plan, reasons = session.plan(), dict(expected_failures or {})
    known = [*dict.fromkeys(check for _, check in plan), *map(".".join, plan)]
    for key, reason in reasons.items():
        if key not in known:
            raise UsageError(f"`expected_failures` names no check: {key!r}. {suggest(key, known)}")
        if not isinstance(reason, str) or not reason.strip():
            raise UsageError(f"Give the reason why {key!r} is expected to fail.")

    skipped = set()

    def parameter(name: str, check: str) -> Any:
        reason = reasons.get(f"{name}.{check}", reasons.get(check, ""))
        expected = pytest.mark.xfail(reason=reason, strict=True, raises=pytest.fail.Exception)
        marks = [expected] if reason else []
        return pytest.param(name, check, id=f"{name}.{check}", marks=marks)

    @pytest.mark.parametrize(("name", "check"), [parameter(*task) for task in plan])
    def test(name: str, check: str) -> None:
        result = session.run(name, check)
        if result.status == "skipped":
            skipped.add((name, check))
            if len(skipped) == len(plan):
                raise UsageError(f"Every check was skipped. {result.message}")
            pytest.skip(result.message)
        if result.status == "failed":
            if not request.can_be_typed:
                repeat = shlex.join(["pytest", "-k", f"{name}.{check}".replace("<lambda>.", "")])
                result = dataclasses.replace(result, command=repeat)
            pytest.fail(describe(result), pytrace=False)

    return test


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(name.strip() for name in (given.split(",") if isinstance(given, str) else given))
