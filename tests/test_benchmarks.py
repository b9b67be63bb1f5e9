"""The benchmarks still run, the docs follow their results, and the compiler's counts hold."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from absl import flags
from absl.testing import flagsaver

from benchmarks import compiled, layer_norm, logistic_loss
from benchmarks.figures import pages, results, running
from benchmarks.overview import measuring, works
from layers_conform.frameworks.tensorflow.compilers.process import compiler


@pytest.mark.parametrize(
    "make",
    [lambda: layer_norm.case((32, 256, 768)), lambda: logistic_loss.case((8, 32, 32, 3), "t2t")],
    ids=["layer norm", "logistic loss"],
)
@pytest.mark.tpu
def test_a_tpu_accesses_no_more_bytes_than_for_the_peer(make, require):
    require(importlib.util.find_spec("libtpu"), "pip install '.[tpu-check]'")
    peer, ours = compiled.traffic(compiler("tpu"), make(), "float32")
    assert 0 < ours <= peer


@pytest.mark.slow
def test_the_overview_times_every_side(monkeypatch):
    tiny = works.Work(lambda scale: layer_norm.case((scale, 4, 8)), "layer_norm")
    monkeypatch.setitem(works.WORKS, "tiny", tiny)
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(rounds=1):
        sides = measuring.milliseconds("tiny", 2).keys() - {measuring.PYTORCH}
    assert sides == {"Floor", "Keras, Graph", "Keras, XLA", "Ours, Graph", "Ours, XLA"}


@pytest.fixture
def docs(tmp_path, monkeypatch):
    root = Path(__file__).parents[1]
    shutil.copytree(root / "docs", tmp_path / "docs")
    shutil.copy(root / "README.md", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_table_that_was_edited_by_hand_is_stale(docs):
    page = Path("docs/memory.md")
    page.write_text(page.read_text("utf-8").replace(" less, at ", " less, at 1", 1), "utf-8")
    assert pages.stale(results.stored()) == [page]


def test_a_new_result_reaches_its_tables_and_its_plot(docs):
    found = results.stored()
    found.runs["overview"][0]["Ours, Graph"] *= 2
    assert {path.name for path in pages.stale(found)} == {
        "README.md",
        "benchmarks.md",
        "benchmarks.png",
    }
    pages.rewrite(found)
    assert not pages.stale(found)


def test_results_of_two_machines_are_never_mixed(docs, monkeypatch):
    before = results.stored()
    monkeypatch.setattr(running, "_rows", lambda *_: [{"ms": 1.0}])
    monkeypatch.setattr(running, "_setting", lambda: (before.machine, before.versions))
    running.measure(["depth"])
    assert results.stored().runs == before.runs | {"depth": [{"ms": 1.0}]}
    monkeypatch.setattr(running, "_setting", lambda: ({"cores": 96}, before.versions))
    running.measure(["depth"])
    assert list(results.stored().runs) == ["depth"]
