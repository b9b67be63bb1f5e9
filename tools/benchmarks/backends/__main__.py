"""Prints the time and the peak memory of a training step, and their ratios to the first peer's."""

from collections.abc import Iterator

from absl import app, flags

from benchmarks import records, resident
from benchmarks.backends.measuring import peaks, seconds
from benchmarks.backends.works import WORKS

_WORKS = flags.DEFINE_multi_enum("work", list(WORKS), list(WORKS), "What to measure.")


def _rows() -> Iterator[records.Row]:
    with (
        resident.new_process(for_memory=False) as timing,
        resident.new_process(for_memory=True) as reading,
    ):
        for work in _WORKS.value:
            times, sizes = timing(seconds, work), reading(peaks, work)
            peer = next(iter(times))
            for name, (median, compiling) in times.items():
                yield {
                    "work": work,
                    "variant": name,
                    "ms": median and 1000 * median,
                    "speed": median and times[peer][0] / median,
                    "MiB": sizes[name],
                    "less memory": sizes[peer] / sizes[name],
                    "compiling, s": compiling,
                }


if __name__ == "__main__":
    app.run(lambda _: records.report(_rows()))
