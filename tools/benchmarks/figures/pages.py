"""Keeps the docs as the results are. A table follows `<!-- figures: NAME -->`."""

import re
from pathlib import Path

from benchmarks.figures import on_backends, on_tensorflow, plots
from benchmarks.figures.results import Results

_REGION = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def machine(found: Results) -> str:
    packages = "; ".join(f"{name} {version}" for name, version in found.versions.items())
    processor = ", ".join([found.machine["processor"], *found.machine["vectors"][-1:]])
    return f"All are from {found.machine['cores']} cores ({processor}), with {packages}."


_TABLES = {table.__name__: table for table in (machine, *on_backends.TABLES, *on_tensorflow.TABLES)}


def _changes(found: Results) -> dict[Path, str]:
    def filled_in(region: re.Match[str]) -> str:
        return f"{region[1]}\n{_TABLES[region[2]](found)}\n\n{region[3]}"

    now = {
        page: page.read_text("utf-8") for page in (Path("README.md"), *Path("docs").glob("*.md"))
    }
    due = {page: _REGION.sub(filled_in, text) for page, text in now.items()}
    return {page: text for page, text in due.items() if text != now[page]}


def stale(found: Results) -> list[Path]:
    return [*_changes(found), *(plot.path for plot in plots.PLOTS if not plot.shows(found))]


def rewrite(found: Results) -> None:
    for page, text in _changes(found).items():
        page.write_text(text, "utf-8")
    for plot in plots.PLOTS:
        plot.save(found)
