"""Text from specs and targets stays text, and the page works in a real browser."""

import json
from xml.etree import ElementTree

import pytest

from layers_conform.errors import Clause
from layers_conform.reports import data, page, terminal
from layers_conform.reports.text import Report
from layers_conform.results import Result

HOSTILE = "</dd><script>document.title='run'</script><img src=x> & ]]> \x1b[2J\x00\u202e\ud800 é"
REPORT = Report(
    [
        Result(
            "A<b>", "reference", "failed", HOSTILE, Clause(HOSTILE, "a.py", 3), HOSTILE, 2.0, 0.5
        ),
        Result("A<b>", "masks", "skipped", HOSTILE),
        Result(
            "B", "reference", "passed", "", Clause("`y = x`", "b.py", 9), "x [2]", 1e-8, 1e-6, 4
        ),
        Result("C", "reference", "failed", "NaN", error=float("nan"), tolerance=1.0),
    ],
    checks=["reference", "masks"],
    seed=5,
    profile="full",
    seconds=1.0,
)


def test_terminal_shows_control_characters_instead_of_obeying_them():
    text = terminal.render(REPORT)
    assert r"\x1b[2J\x00\u202e\ud800 é" in text
    assert text.replace("\n", "").isprintable()


def test_junit_is_well_formed():
    root = ElementTree.fromstring(data.render_junit(REPORT).encode())
    assert "<script>" in root.find(".//failure").get("message")
    assert root.find(".//script") is None


def test_json_is_strict_and_exact():
    results = json.loads(data.render_json(REPORT), parse_constant=pytest.fail)["results"]
    assert results[0]["message"] == HOSTILE
    assert results[3]["error"] is None


def test_page_in_a_browser(tmp_path, tab):
    path = tmp_path / "report.html"
    path.write_text(page.render(REPORT), "utf-8")
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(path.as_uri())
    shown = tab.locator("section:visible")
    assert tab.locator("tbody th").all_inner_texts() == ["A<b>", "B", "C"]
    assert shown.count() == 0

    tab.get_by_label("A<b> reference: failed").click()
    assert all(text in shown.inner_text() for text in ("<script>", "a.py:3", "2, tolerance 0.5"))
    tab.get_by_label("B reference: passed").click()
    assert all(text in shown.inner_text() for text in ("`y = x`", "x [2]", "tolerance 1e-06"))
    shown.get_by_role("link", name="Close").click()
    assert shown.count() == 0
    assert tab.locator("script, img").count() == 0
    assert requests == [path.as_uri()]
