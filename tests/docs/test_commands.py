"""The commands in the docs. One that takes minutes is run as far as its work would begin."""

import importlib
import os
import shlex
import subprocess
import sys
import tomllib

import pytest
from example_runs import run
from snippets import PAGES, ROOT, RUN_WHOLE, blocks_of, text_of

from layers_conform.errors import UsageError
from layers_conform.runner import cli, commands
from layers_conform.runner.session import Session
from layers_lib.examples import harness

LINES = {
    line
    for page in PAGES
    for language, title, text in blocks_of(page)
    if language != "python" and not title and page not in RUN_WHOLE
    for line in text.splitlines()
}


class Began(Exception):
    pass


def begin(*_):
    raise Began


def plan(request, *_):
    try:
        Session(request).plan()
    except UsageError as error:
        assert "sees no such device" in str(error)
    begin()


@pytest.mark.slow
@pytest.mark.parametrize("line", sorted(LINES))
def test_command(line, tmp_path, monkeypatch, require):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_module.py").write_text("from layers_lib import LayerNorm as MyNorm")
    (tmp_path / "kjv.txt").write_text("word " * 1000)
    words = [word.removeprefix(".venv/bin/") for word in shlex.split(line, comments=True)]
    match words:
        case ["make", *_]:
            assert subprocess.run([*words, "--dry-run"], cwd=ROOT).returncode == 0
        case ["sudo", "apt-get", "install", *packages]:
            assert all(package in text_of(".ci/run") for package in packages)
        case ["bible", *_]:
            require(os.path.exists("/usr/bin/bible"), "apt-get install bible-kjv")
            subprocess.run(line, shell=True, check=True)
            assert (tmp_path / "kjv.txt").stat().st_size > 4e6
        case ["pip", "install", wanted]:
            extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
            assert wanted.strip(".[]") in extras
        case ["layers-conform", *_]:
            monkeypatch.setattr(commands, "Workers", plan)
            with pytest.raises(Began):
                cli.main(words)
        case ["python", "-m", module, *flags]:
            example = importlib.import_module(module)
            for data in ("/usr/share/datasets/fashion-mnist", "/usr/share/asterisk"):
                require(os.path.isdir(data), "apt-get install the packages in .ci/run")
            monkeypatch.setattr(harness, "carry_out", begin)
            monkeypatch.setattr(harness, "claimed", begin)
            monkeypatch.setattr(example, "load_model", begin, raising=False)
            with pytest.raises(Began):
                run(example, *flags)
        case ["PYTHONPATH=tools", "python", *arguments]:
            environment = {**os.environ, "PYTHONPATH": str(ROOT / "tools")}
            command = [sys.executable, *arguments, "--only_check_args"]
            assert subprocess.run(command, env=environment).returncode == 0
        case _:
            pytest.fail("No test knows this command.")
