import subprocess
import sys
from pathlib import Path

import pytest

from layers_conform.reading.catalogue import find_definitions
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def judge():
    """Runs one check in this process."""

    def run(spec, check, target=None, *, shrink=False, **request):
        if spec in find_definitions("sample_specs"):
            request["spec_path"] = str(SAMPLES / "sample_specs.py")
        request = Request((spec,), (check,), target, **{"profile": "full", **request})
        return Session(request, shrink=shrink).run(spec, check)

    return run


@pytest.fixture
def command(tmp_path):
    """Runs `layers-conform` as a user would, in an empty folder."""

    def run(*arguments):
        program = [sys.executable, "-m", "layers_conform", "--jobs=1", *arguments]
        return subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run
