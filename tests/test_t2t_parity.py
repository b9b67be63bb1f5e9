"""Replays recordings of Tensor2Tensor through the recipes of docs/migration.md."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest

from tests.t2t import hooks, page
from tests.t2t.replay import Recording

hooks.load()
DISCRETE_LABELS = ("discretized_mix_logistic_loss", "dml_loss")


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        folder = metafunc.config.getoption("--t2t-recordings")
        cases = json.loads((folder / "cases.json").read_text("utf-8"))
        assert cases, f"{folder} holds no recordings."
        metafunc.parametrize("case", cases, ids=[case["id"] for case in cases])


@pytest.fixture(scope="module")
def arrays(pytestconfig):
    with np.load(pytestconfig.getoption("--t2t-recordings") / "arrays.npz") as file:
        yield file


@pytest.mark.slow
def test_recording(case, arrays):
    recording, tags = Recording(case, arrays), set(case["tags"])
    found = recording.replayed()
    may_be_wrong = tags & {"quirk", "dml_inaccurate"}
    expected = (may_be_wrong and recording.corrected()) or recording.recorded()
    if case["function"] in DISCRETE_LABELS:
        expected.pop("d labels", None)
    tolerance = 5e-5 if tags & {"dml_benign", "dml_inaccurate"} else 1e-5
    for name, due in expected.items():
        assert found[name].shape == due.shape, name
        assert (found[name].dtype.kind == "f") == (due.dtype.kind == "f"), name
        assert np.isfinite(due).all(), name
        atol = tolerance * max(1, np.abs(due).max(initial=0))
        np.testing.assert_allclose(found[name], due, rtol=0, atol=atol, err_msg=name)


def test_each_symbol_has_one_row():
    symbols = (Path(__file__).parent / "t2t/symbols.txt").read_text("utf-8").split()
    rows = [row for row in page.rows() if not row.symbol.startswith("common_attention.")]
    assert len(symbols) == 158
    assert collections.Counter(row.symbol for row in rows) == collections.Counter(symbols)


def test_a_row_that_points_to_a_recipe_has_one_and_any_other_says_why():
    for row in page.rows():
        if row.replacement.startswith("The recipe below"):
            assert row.name in page.recipes(), row.symbol
        elif not row.parameters:
            assert row.note, row.symbol


def test_each_correction_is_listed_as_a_difference():
    differing = {row.symbol for row in page.rows() if "**Differs:**" in row.note}
    assert set(hooks.CORRECTIONS) <= differing
