"""Runs the benchmarks on this machine, and rewrites the docs' figures: `make figures`."""

import fnmatch

from absl import app, flags

from benchmarks.figures import pages, results, running

_RUNS = flags.DEFINE_list("runs", ["*"], f"Patterns of what to measure, among {[*running.RUNS]}.")
_CHECK = flags.DEFINE_bool("check", False, "Only fail if the docs differ from docs/figures.json.")


def main(_: list[str]) -> str | None:
    if not _CHECK.value:
        chosen = [fnmatch.filter(running.RUNS, pattern) for pattern in _RUNS.value]
        if not all(chosen):
            raise app.UsageError(f"--runs must match some of {', '.join(running.RUNS)}.")
        running.measure([run for runs in chosen for run in runs])
    found = results.stored()
    if missing := [run for run in running.RUNS if run not in found.runs]:
        return f"The docs also need --runs={','.join(missing)}"
    if not _CHECK.value:
        pages.rewrite(found)
    elif stale := ", ".join(map(str, pages.stale(found))):
        return f"Not as in {results.FILE}: {stale}. Run `make figures FLAGS=--runs=`."
    return None


if __name__ == "__main__":
    app.run(main)
