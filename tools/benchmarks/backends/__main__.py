"""Prints the time and the peak memory of a training step, and their ratios to the first peer's."""

from absl import app, flags

from benchmarks import resident
from benchmarks.backends.measuring import peaks, seconds
from benchmarks.backends.works import WORKS

_WORKS = flags.DEFINE_multi_enum("work", list(WORKS), list(WORKS), "What to measure.")


def main(_: list[str]) -> None:
    print("| Work | Variant | ms | Speed | MiB | Less memory | Compiling, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with (
        resident.new_process(for_memory=False) as timing,
        resident.new_process(for_memory=True) as reading,
    ):
        for work in _WORKS.value:
            times, sizes = timing(seconds, work), reading(peaks, work)
            peer = next(iter(times))
            for name, (median, compiling) in times.items():
                speed = f"{1000 * median:.1f} | {times[peer][0] / median:.2f}"
                memory = f"{sizes[name]:.0f} | {sizes[peer] / sizes[name]:.1f}"
                print(f"| {work} | {name} | {speed} | {memory} | {compiling:.1f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
