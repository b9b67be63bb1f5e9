"""The report as one self-contained HTML page, with no script."""

import html
import importlib.resources

from layers_conform.reports.text import Report, inert, versions
from layers_conform.results import Result

_MARKS = {"passed": "&check;", "failed": "&cross;", "skipped": "skip"}


def _text(text: str) -> str:
    return html.escape(inert(text))


def render(report: Report) -> str:
    anchors = {result: f"result-{index}" for index, result in enumerate(report.results)}
    style = importlib.resources.files(__package__).joinpath("page.css").read_text("utf-8")
    heads = "".join(f'<th scope="col"><span>{check}</span></th>' for check in report.checks)
    rows = "\n".join(
        f'<tr><th scope="row">{_text(spec)}</th>'
        + "".join(_cell(row.get(check), anchors) for check in report.checks)
        + "</tr>"
        for spec, row in report.matrix.items()
    )
    details = "\n".join(_details(result, anchor) for result, anchor in anchors.items())
    software = ", ".join(f"{name} {version}" for name, version in versions().items())
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>layers-conform: {report.tally}</title>
<style>{style}</style>
</head>
<body>
<h1>{report.tally}</h1>{"".join(f"<p>{note}</p>" for note in report.notes)}
<p>Select a cell for its evidence. An empty cell is a check that does not apply.</p>
<div class="matrix"><table>
<thead><tr><td></td>{heads}</tr></thead>
<tbody>
{rows}
</tbody>
</table></div>
<footer>layers-conform, {report.profile} profile, seed {report.seed}, on {_text(report.device)}.
{_text(software)}.</footer>
{details}
</body>
</html>
"""


def _cell(result: Result | None, anchors: dict[Result, str]) -> str:
    if result is None:
        return "<td></td>"
    label = _text(f"{result.spec} {result.check}: {result.status}")
    link = f'<a href="#{anchors[result]}" aria-label="{label}" title="{label}">'
    return f'<td class="{result.status}">{link}{_MARKS[result.status]}</a></td>'


def _details(result: Result, anchor: str) -> str:
    rows = result.evidence()
    if result.status == "passed" and result.cases:
        closest = ", of which this came closest to its tolerance" if result.case else ""
        rows.insert(0, ("cases", f"{result.cases}{closest}"))
    items = "".join(f"<dt>{label}</dt><dd>{_text(text)}</dd>" for label, text in rows)
    return (
        f'<section id="{anchor}" class="{result.status}"><a class="close" href="#closed">Close</a>'
        f"<h2>{_text(result.spec)} {result.check}: {result.status}</h2><dl>{items}</dl></section>"
    )
