"""What the tests of kernels share. It imports no framework."""

import importlib
import importlib.util
import os

import pytest

from layers_conform.runner.request import Request
from layers_conform.runner.session import Session

ROWS = "x: Float[batch depth]"
NORM = "x: Float[batch depth], gain: Float[depth]"
HEADS = ", ".join(f"{name}: Float[batch heads time depth]" for name in ("query", "key", "value"))
PADDED = "x: Float[batch time depth], mask: Bool[batch time]"


def needs(*packages):
    """Skips the module without them, but never in CI."""
    if not all(map(importlib.util.find_spec, packages)) and not os.environ.get("CI"):
        pytest.skip(f"needs {', '.join(packages)}: make frameworks", allow_module_level=True)


def verdicts(target, *checks, spec=None, shrink=False, **request):
    """The results of `checks`, by default all, in this process."""
    session = Session(Request((spec,) if spec else (), checks, target, **request), shrink=shrink)
    return {check: session.run(name, check) for name, check in session.plan()}


def failures(results):
    return {check: r.message for check, r in results.items() if r.status == "failed"}
