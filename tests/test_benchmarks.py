"""The benchmarks still run, and the compiler's counts, which are no timings, still hold."""

import importlib.util

import pytest
from absl import flags
from absl.testing import flagsaver

from benchmarks import compiled, layer_norm, logistic_loss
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
