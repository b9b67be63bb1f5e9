"""The command, run as a user runs it."""

import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from layers_conform.errors import UsageError
from layers_conform.runner import cli, commands, workers
from layers_conform.runner.request import Request

DOUBLING = '''
@spec(target="trouble:{name}_implemented", exceptions={exceptions})
def {name}(x):
    """Doubles `x`.

    Args:
        x: `Float[n]`.

    Returns:
        `Float[n]`.
    """
    return 2 * x


def {name}_implemented(x):
    {body}
'''


@pytest.fixture
def trouble(tmp_path):
    """Specs whose implementations go wrong in every way that a process can."""
    bodies = {
        "aborts": "os.abort()",
        "exits": "raise SystemExit(0)",
        "hangs": "time.sleep(600)",
        "wrong": "return 3 * x",
        "excused": "return x",
        "right": "print('chatter'); return x + x",
    }
    source = "import os, time\nfrom layers_specs import spec\n" + "".join(
        DOUBLING.format(
            name=name, body=body, exceptions={"reference": "Not yet."} if name == "excused" else {}
        )
        for name, body in bodies.items()
    )
    (tmp_path / "trouble.py").write_text(source)
    return ["--spec_path=trouble.py", "--checks=reference"]


def test_conformance_exits_0_and_ends_on_the_table(command):
    run = command("--spec=layer_*,LayerNorm", "--checks=signature,weights")
    assert run.returncode == 0
    assert run.stdout.split("\n")[1:5] == [
        "            signature",
        "            |    weights",
        "layer_norm  ok   -",
        "LayerNorm   ok   ok",
    ]
    assert run.stdout.splitlines()[-1].startswith("3 passed, 0 failed, 0 skipped")
    assert [line.split()[0] for line in run.stderr.splitlines()] == ["[1/3]", "[2/3]", "[3/3]"]


@pytest.mark.slow
def test_the_run_outlives_crashes_and_reports_them(command, trouble, tmp_path):
    reports = ["--json=out/r.json", "--junit=out/r.xml", "--html=out/r.html"]
    run = command(*trouble, *reports, "--timeout=15", "--seed=7")
    assert run.returncode == 1
    assert "chatter" not in run.stdout
    report = json.loads((tmp_path / "out/r.json").read_text())
    results = {result["spec"]: result for result in report["results"]}
    assert {spec: result["status"] for spec, result in results.items()} == {
        **dict.fromkeys(["aborts", "exits", "hangs", "wrong"], "failed"),
        "excused": "skipped",
        "right": "passed",
    }
    assert "ended with code" in results["aborts"]["message"]
    assert results["hangs"]["message"].startswith("Timed out")
    assert "--timeout=15" in results["hangs"]["message"]
    assert report["profile"] == "full"
    assert "Not yet." in results["excused"]["message"] and "Not yet." in run.stdout
    assert report["seed"] == 7 and report["versions"]["keras"].startswith("3.")
    junit = ElementTree.parse(tmp_path / "out/r.xml")
    assert [len(junit.findall(f".//{tag}")) for tag in ("testcase", "failure", "skipped")] == [
        6,
        4,
        1,
    ]
    assert "1 passed, 4 failed, 1 skipped" in (tmp_path / "out/r.html").read_text()

    again = command(*shlex.split(results["wrong"]["command"])[1:], "--json=again.json")
    (repeated,) = json.loads((tmp_path / "again.json").read_text())["results"]
    assert again.returncode == 1
    assert (repeated["case"], repeated["error"]) == (
        results["wrong"]["case"],
        results["wrong"]["error"],
    )


def test_a_hang_at_start_up_is_a_timeout(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(workers, "_SECONDS_TO_START", 0)
    request = Request(spec_path=str(tmp_path / "stuck.py"), timeout=1)
    with pytest.raises(UsageError, match=r"Timed out.*--timeout=1 s"):
        list(workers.Workers(request, jobs=1).results())


@pytest.mark.parametrize(
    ("arguments", "profile"),
    [
        ([], "quick"),
        (["--target=a:b"], "full"),
        (["--spec_path=a.py"], "full"),
        (["--target=a:b", "--profile=quick"], "quick"),
    ],
)
def test_ones_own_code_gets_the_full_profile(monkeypatch, capsys, arguments, profile):
    def stop(request, jobs):
        raise UsageError(request.profile)

    monkeypatch.setattr(commands, "Workers", stop)
    monkeypatch.setattr(sys, "path", [*sys.path])
    cli.main(["layers-conform", *arguments])
    assert capsys.readouterr().err == f"layers-conform: {profile}\n"


@pytest.mark.slow
def test_a_run_in_which_nothing_passed_is_an_error(command, trouble):
    run = command(*trouble, "--spec=excused")
    assert run.returncode == 2
    assert "nothing was shown" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--spec=LayerNrom"], "Did you mean LayerNorm"),
        (["--spec="], "--spec is empty"),
        (["--profile=fast"], "quick|full"),
        (["--sepc=LayerNorm"], "Unknown command line flag"),
        (["LayerNorm"], "--spec=NAME"),
        (["--json=."], "it is a folder"),
        (["--check"], "--checks"),
        (["new"], "one name"),
    ],
)
def test_misuse_exits_2_with_the_fix(command, arguments, message):
    run = command(*arguments)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr and "Traceback" not in run.stderr


def test_help_imports_nothing_heavy():
    program = [sys.executable, "-X", "importtime", "-m", "layers_conform", "--help"]
    run = subprocess.run(program, capture_output=True, text=True, check=True)
    assert "--spec_path" in run.stdout and "sync" in run.stdout
    assert not any(heavy in run.stderr for heavy in ("tensorflow", "numpy", "hypothesis"))
