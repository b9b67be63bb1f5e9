"""The report on the terminal: progress, failures in full, then the matrix."""

import sys
import textwrap

from layers_conform.reports.text import Report, inert
from layers_conform.results import DEFAULT_DEVICE, Result, cost_in_words

_MARKS = {"passed": "ok", "failed": "FAIL", "skipped": "skip"}
_NO_RESULT = "-"


def show_progress(result: Result, done: int, total: int) -> None:
    """Writes to standard error: one line that rewrites itself on a terminal, else a log."""
    line = inert(f"[{done}/{total}] {result.spec} {result.check}: {result.status}")
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line if done < total else ''}", end="", file=sys.stderr, flush=True)
    else:
        print(f"{line} ({result.seconds:.1f} s)", file=sys.stderr, flush=True)


def describe(result: Result) -> str:
    lines = [f"{result.status.upper()} {result.spec} {result.check}"]
    for label, text in result.evidence():
        if label == "paste":  # Not indented, so that it runs as it is copied.
            lines += [f"  {label}", "", text]
        elif result.status != "skipped" or label == "reason":
            lines.append(f"  {label:<8} {textwrap.indent(text, ' ' * 11).lstrip()}")
    return inert("\n".join(lines))


def render(report: Report) -> str:
    notable = [r for status in ("skipped", "failed") for r in report.results if r.status == status]
    summary = f"{report.tally} in {report.seconds:.0f} s (seed {report.seed})"
    summary += "" if report.device == DEFAULT_DEVICE else f" on {inert(report.device)}"
    costs = [_costs(report)] if any(result.compiled for result in report.results) else []
    return "\n\n".join([*map(describe, notable), _table(report), *costs, *report.notes, summary])


def _costs(report: Report) -> str:
    """The first program in each policy. The other reports have all, with their cases."""
    width, lines = max(len(inert(spec)) for spec in report.matrix), []
    for result in report.results:
        firsts = {each["policy"]: each for each in reversed(result.compiled)}
        if firsts:
            costs = "; ".join(cost_in_words(firsts[policy]) for policy in sorted(firsts))
            lines.append(f"{inert(result.spec):<{width}}  {result.check}  {costs}")
    return "\n".join(lines)


def _table(report: Report) -> str:
    """Columns are headed in a staircase, so that the full table fits a terminal."""
    width = max(len(inert(spec)) for spec in report.matrix) + 2
    lines = [" " * width + "|    " * index + check for index, check in enumerate(report.checks)]
    for spec, row in report.matrix.items():
        marks = [
            _MARKS[row[check].status] if check in row else _NO_RESULT for check in report.checks
        ]
        lines.append((inert(spec).ljust(width) + " ".join(m.ljust(4) for m in marks)).rstrip())
    return "\n".join(lines)
