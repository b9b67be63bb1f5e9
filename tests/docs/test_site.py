"""The manual builds strictly, draws its formulas and needs no network."""

import subprocess
import sys

import pytest
from snippets import ROOT

from manual import formulas, reference


@pytest.mark.slow
def test_the_site_in_a_browser(tmp_path, tab):
    build = [sys.executable, "-m", "manual", f"--site={tmp_path}"]
    subprocess.run(build, cwd=ROOT, env={"PYTHONPATH": "tools"}, check=True)
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    for page in sorted(tmp_path.rglob("[a-z]*.html"), key=lambda page: page.stem == "reference"):
        tab.goto(page.as_uri())
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth)"), page.name
    assert [url for url in requests if not url.startswith(tmp_path.as_uri())] == []
    assert tab.locator("math").count() > 30
    fraction = tab.locator("#layernorm ~ p math mfrac").first
    above, below = (part.bounding_box() for part in fraction.locator("> *").all())
    assert above["y"] + above["height"] <= below["y"]


def test_an_export_without_a_spec_stops_the_build(monkeypatch):
    specs = {name: spec for name, spec in reference.load_specs().items() if name != "NALU"}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(reference, "load_specs", lambda: specs)
    with pytest.raises(LookupError, match=r"research\.NALU is exported"):
        reference.page()


@pytest.mark.parametrize(
    ("source", "brackets"),
    [
        ("y = a - (b - c)", 1),
        ("y = (a - b) - c", 0),
        ("y = (a + b) * c", 1),
        ("y = (a + b) / (c + d)", 0),
        ("y = (a / b)**2", 1),
        ("y = -(a + b)", 1),
        ("y = a * (b @ c)", 1),
    ],
)
def test_a_formula_keeps_the_brackets_that_it_needs(source, brackets):
    assert formulas.mathml(source).count(">(</mo>") == brackets


@pytest.mark.parametrize("source", ["Float[batch depth]", "axis=-1", "f(x)", "y = x if a else b"])
def test_other_code_stays_code(source):
    assert formulas.in_page(page := f"<p><code>{source}</code></p>") == page
