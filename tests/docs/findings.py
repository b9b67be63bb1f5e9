"""Reruns docs/findings.md: `make findings`. Each run has a process of its own, since some crash."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from snippets import ROOT, blocks_of, text_of

PAGE = "docs/findings.md"
ROWS = re.findall(r"^\|.*?\| `(--.*?)` \|(.*)\|$", text_of(PAGE), re.MULTILINE)


def run(*arguments, with_hub):
    """KerasHub needs another Keras, which `make findings` puts in a folder of its own."""
    environment = os.environ | ({"PYTHONPATH": str(ROOT / "build/hub")} if with_hub else {})
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("title", "code"), [(title, code) for _, title, code in blocks_of(PAGE)], ids=lambda x: x[:20]
)
def test_the_library_alone_confirms_it(title, code):
    assert "layers_" not in code
    done = run("-c", code, with_hub="keras_hub" in title)
    assert done.returncode < 0 if "crashes" in title else done.returncode == 0, done.stderr


@pytest.mark.parametrize(("flags", "failing"), ROWS, ids=[flags for flags, _ in ROWS])
def test_verdict(flags, failing, tmp_path):
    report = tmp_path / "report.json"
    words = [*shlex.split(flags), f"--json={report}"]
    done = run("-m", "layers_conform", *words, with_hub="keras_hub" in flags)
    assert report.exists(), done.stderr
    results = json.loads(report.read_text())["results"]
    failed = {each["check"] for each in results if each["status"] == "failed"}
    assert failed == set(re.findall(r"`(\w+)`", failing)), done.stdout
    assert done.returncode == bool(failed)
