"""The docs are run as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import layers_lib as ll
from layers_conform.checks import CHECKS
from layers_conform.session import Request, Session

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
CONFORMANCE = (ROOT / "docs/conformance.md").read_text("utf-8")
FINDINGS = re.findall(r"\| `layers-conform (.*)` \|", CONFORMANCE.partition("finds in Keras")[2])


def test_tutorial(tmp_path):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, title, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text("utf-8")):
        if language == "sh":
            run = subprocess.run(
                shlex.split(text), cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert run.returncode == (title == "fails"), f"{text}\n{run.stdout}\n{run.stderr}"
        elif language == "python":
            (tmp_path / title).write_text(text, "utf-8")
        else:
            old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", text, re.M)) for sign in "-+")
            source = (tmp_path / title).read_text("utf-8")
            assert old in source
            (tmp_path / title).write_text(source.replace(old, new), "utf-8")
    assert " 0 failed" in (tmp_path / "report.html").read_text("utf-8")


def run_snippets(page):
    blocks, namespace = BLOCK.findall((ROOT / page).read_text("utf-8")), {}
    exec("\n".join(text for language, _, text in blocks if language == "python"), namespace)
    return namespace


def test_readme_snippets():
    assert run_snippets("README.md")["model"].history.history["loss"][-1] > 0


def test_memory_snippets():
    assert run_snippets("docs/memory.md")["generator"].output_shape == (None, 128, 32768)


def test_decoding_snippets():
    namespace = run_snippets("docs/decoding.md")
    assert len(namespace["generated"]) == 11
    assert namespace["model"].output_shape == (None, None, None, 50)


def test_every_check_is_documented_in_order():
    table = CONFORMANCE.partition("## Checks")[2].partition("###")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(CHECKS)


@pytest.mark.parametrize("flags", FINDINGS)
def test_findings_in_keras_still_stand(flags, monkeypatch):
    monkeypatch.chdir(ROOT)
    given = dict(flag.removeprefix("--").split("=", 1) for flag in shlex.split(flags))
    lists = {name: (given[name],) for name in ("spec", "checks") if name in given}
    session = Session(Request(**{**given, **lists}), shrink=False)
    assert [session.run(*task).status for task in session.plan()] == ["failed"]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=str)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_public_name_and_no_other():
    table = (ROOT / "README.md").read_text("utf-8").partition("| Family |")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines()[2:] for name in row.split("|")[2].split(",")]
    exported = {*ll.__all__, *ll.research.__all__} - {"research"}
    assert sorted(name.strip(" `") for name in listed) == sorted(exported)
