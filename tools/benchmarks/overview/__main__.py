"""Prints the time and the memory of every side of each work: `make bench`."""

import itertools
from collections.abc import Iterator

from absl import flags

from benchmarks import records, timing
from benchmarks.overview import measuring
from benchmarks.overview.works import WORKS

_SCALES = (1, 10)
_REPORTS = {"time": (measuring.milliseconds, "ms"), "memory": (measuring.mebibytes, "MiB")}

WORK = flags.DEFINE_string("work", "", "Measure only the works whose names hold this.")
REPORTS = flags.DEFINE_multi_enum("report", list(_REPORTS), list(_REPORTS), "What to report.")
flags.register_validator(WORK, lambda x: any(x in w for w in WORKS), f"must be in {list(WORKS)}")
flags.FLAGS.set_default("rounds", 12)


def _rows() -> Iterator[records.Row]:
    for report, name, scale in itertools.product(REPORTS.value, WORKS, _SCALES):
        if WORK.value in name:
            measure, unit = _REPORTS[report]
            yield {"work": name, "batch times": scale, "unit": unit, **measure(name, scale)}


if __name__ == "__main__":
    timing.run(_rows)
