import json
import sys

import pytest
from absl.testing import flagsaver


def run(example, *arguments):
    """Runs the program in this process and returns its exit status."""
    with pytest.MonkeyPatch.context() as patch, flagsaver.flagsaver():
        patch.setattr(sys, "argv", [example.__name__, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            example.run()
    return stop.value.code or 0


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def metrics_in(directory):
    return json.loads((directory / "metrics.json").read_text())
