"""Judges the kernels in `kernels/`, and prints a line for each and the totals.

It fails if a wrong kernel gets past the judge, or if a right one raises an alarm.
"""

import concurrent.futures
import fnmatch
import multiprocessing
import os

from absl import app, flags

from evidence.judging import judge_the_right_one, judge_the_wrong_one, kernels

_SEEDS = flags.DEFINE_integer("seeds", 10, "On how many seeds to judge each right kernel.", 0)
_NAMES = flags.DEFINE_string("names", "*", "The kernels to judge: a glob on `framework.name`.")
_JOBS = flags.DEFINE_integer("jobs", min(os.cpu_count() or 1, 4), "Processes.", 1)


def main(_: list[str]) -> int:
    chosen = [k for k in kernels() if fnmatch.fnmatch(f"{k.framework}.{k.wrong}", _NAMES.value)]
    # A process is replaced now and then, since the frameworks keep all that they have compiled.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(
        _JOBS.value, context, max_tasks_per_child=20
    ) as pool:
        verdicts = []
        for kernel, found in zip(chosen, pool.map(judge_the_wrong_one, chosen), strict=True):
            verdicts.append(found)
            peers = [name for name, is_so in found.items() if is_so is True]
            print(
                f"{kernel.framework}.{kernel.wrong}: {found['judge'] or 'MISSED'} {peers}",
                flush=True,
            )
        runs = [(kernel, seed) for seed in range(_SEEDS.value) for kernel in chosen]
        futures = [pool.submit(judge_the_right_one, *run) for run in runs]
        for (kernel, seed), future in zip(runs, futures, strict=True):
            for check, message in future.result().items():
                print(
                    f"ALARM {kernel.framework}.{kernel.right}, seed {seed}, {check}: {message}",
                    flush=True,
                )
    for name in verdicts[0]:
        print(f"{name}: {sum(bool(found[name]) for found in verdicts)} of {len(verdicts)}")
    alarms = sum(bool(future.result()) for future in futures)
    print(f"The judge's false alarms: {alarms} of {len(runs)} runs")
    return int(alarms > 0 or not all(found["judge"] for found in verdicts))


if __name__ == "__main__":
    app.run(main)
