"""The docs are run as they are written."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from snippets import BLOCK, PAGES, ROOT, blocks_of, python_of, text_of

import layers_lib as ll
from layers_conform.checks import CHECKS
from layers_conform.runner.request import Request
from layers_conform.runner.session import Session

CONFORMANCE = text_of("docs/conformance.md")


@pytest.mark.slow
def test_tutorial(tmp_path):
    follow(blocks_of("docs/tutorial.md"), tmp_path)
    assert " 0 failed" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/tutorial_pytorch.md", "docs/kernels.md"])
def test_judging_pytorch(page, tmp_path, require):
    require(importlib.util.find_spec("torch"), "make frameworks")
    assert "passed" in follow(blocks_of(page), tmp_path)


@pytest.mark.slow
def test_tuning_a_real_model(tmp_path, require):
    require(importlib.util.find_spec("transformers"), "make frameworks")
    assert "The wren was logged" in follow(blocks_of("docs/tutorial_tuning.md"), tmp_path)


@pytest.mark.slow
def test_the_readmes_failure_is_real(tmp_path):
    assert "2 passed, 1 failed" in follow([b for b in blocks_of("README.md") if b[1]], tmp_path)


def follow(blocks, tmp_path):
    """Writes a page's files and runs its commands. Returns what they print."""
    printed = ""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, title, text in blocks:
        if language == "sh":
            run = subprocess.run(
                shlex.split(text), cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert run.returncode == (title == "fails"), f"{text}\n{run.stdout}\n{run.stderr}"
            printed += run.stdout
        elif title == "prints":
            assert [line for line in text.splitlines() if line not in printed] == [], printed
        elif language == "python":
            (tmp_path / title).write_text(text, "utf-8")
        else:
            old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", text, re.M)) for sign in "-+")
            source = (tmp_path / title).read_text("utf-8")
            assert old in source
            (tmp_path / title).write_text(source.replace(old, new), "utf-8")
    return printed


def optuna_pruned_the_poor_trial(names):
    trials = [(trial.state.name, trial.last_step) for trial in names["study"].trials]
    return trials == [("COMPLETE", 6), ("PRUNED", 1)] and "hidden" in str(names["finding"])


def adapter_fits(names):
    session = Session(Request(("LayerNorm",), ("reference",), target=names["adapted"]))
    return [session.run(*task).status for task in session.plan()] == ["passed"]


# What a page's Python must have done. The migration page's is replayed by test_t2t_parity.py.
OUTCOMES = {
    "README.md": lambda names: names["model"].history.history["loss"][-1] > 0,
    "docs/accelerators.md": lambda names: names["losses"][-1] < names["losses"][0],
    "docs/conformance.md": adapter_fits,
    "docs/decoding.md": lambda names: (
        len(names["generated"]) == 11 and names["model"].output_shape == (None, None, None, 50)
    ),
    "docs/insight.md": optuna_pruned_the_poor_trial,
    "docs/memory.md": lambda names: names["generator"].output_shape == (None, 128, 32768),
    "docs/transformers.md": lambda names: len(names["generated"]) == 5,
    "docs/tutorial_layers.md": lambda names: names["written"] == b"the quick brown fox jumps",
    "docs/specs.md": lambda names: "norm" in names["cases"],
}


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if python_of(p) and "migration" not in p])
def test_python_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(python_of(page), names := {"__name__": "snippet"})
    assert OUTCOMES[page](names)


def test_every_check_is_documented_in_order():
    table = CONFORMANCE.partition("## Checks")[2].partition("###")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == list(CHECKS)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", text_of(page))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []


def test_the_readme_lists_every_public_name_and_no_other():
    table = text_of("README.md").partition("| Family |")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines()[2:] for name in row.split("|")[2].split(",")]
    exported = {*ll.__all__, *ll.research.__all__} - {"research"}
    assert sorted(name.strip(" `") for name in listed) == sorted(exported)


@pytest.mark.parametrize("page", PAGES)
def test_no_page_is_over_20_kb(page):
    assert (ROOT / page).stat().st_size <= 20_000
