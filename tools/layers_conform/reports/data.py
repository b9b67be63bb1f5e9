"""Reports for programs: JSON and JUnit XML."""

import dataclasses
import json
import math
from typing import Any
from xml.etree import ElementTree

from layers_conform.reports.terminal import describe
from layers_conform.reports.text import Report, inert, versions


def render_json(report: Report) -> str:
    def strict(value: Any) -> Any:
        """JSON has no NaN or infinity."""
        return None if isinstance(value, float) and not math.isfinite(value) else value

    results = [
        {name: strict(value) for name, value in dataclasses.asdict(result).items()}
        for result in report.results
    ]
    run = {"seed": report.seed, "profile": report.profile, "device": report.device}
    run["left_out"] = report.left_out
    return (
        json.dumps({**run, "versions": versions(), "results": results}, indent=2, allow_nan=False)
        + "\n"
    )


def render_junit(report: Report) -> str:
    root = ElementTree.Element("testsuites", name="layers-conform")
    for spec, row in report.matrix.items():
        statuses = [result.status for result in row.values()]
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=inert(spec),
            tests=str(len(row)),
            failures=str(statuses.count("failed")),
            errors="0",
            skipped=str(statuses.count("skipped")),
            time=f"{sum(result.seconds for result in row.values()):.3f}",
        )
        for check, result in row.items():
            case = ElementTree.SubElement(
                suite, "testcase", classname=inert(spec), name=check, time=f"{result.seconds:.3f}"
            )
            if result.status != "passed":
                tag = "failure" if result.status == "failed" else "skipped"
                outcome = ElementTree.SubElement(case, tag, message=inert(result.message))
                outcome.text = describe(result)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
