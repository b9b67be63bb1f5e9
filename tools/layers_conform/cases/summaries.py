"""Compares one large random array with a reference's draws, by averages along its longest axis.

That takes a few calls, where a test of the whole distribution takes hundreds.
"""

from collections.abc import Callable, Mapping

import numpy as np

from layers_specs import Array

LONG = 64

_REFERENCE_DRAWS = 32
# An event that the reference's draws all miss strikes this often in a row in under one run of
# a million, whatever its probability is.
_STRIKES = 5
_MOST_COLUMNS = 16

Draw = Callable[[], Mapping[str, Array]]


def unlike(ours: Draw, theirs: Draw) -> str:
    """Describes an average that is far from the reference's in draw after draw, if one is."""
    known = [_summaries(theirs()) for _ in range(_REFERENCE_DRAWS)]
    suspects = dict.fromkeys(known[0], "")
    for _ in range(_STRIKES):
        found = _summaries(ours())
        for what in list(suspects):
            values = np.array([each[what] for each in known])
            slack = 2 * np.ptp(values) + 0.02 * max(abs(values).max(), 1.0)
            if abs(found[what] - values.mean()) <= slack:
                del suspects[what]
            else:
                suspects[what] = f"{what} is {found[what]:.3g}, not about {values.mean():.3g}"
        if not suspects:
            break
    return next(iter(suspects.values()), "")


def has_a_long_axis(arrays: Mapping[str, Array]) -> bool:
    return any(max(np.shape(array), default=0) >= LONG for array in arrays.values())


def _summaries(arrays: Mapping[str, Array]) -> dict[str, float]:
    found = {}
    for name, array in arrays.items():
        if not np.size(array) or not has_a_long_axis({name: array}):
            continue
        rows = np.moveaxis(array, int(np.argmax(array.shape)), 0)
        rows = rows.reshape(len(rows), -1)[:, :_MOST_COLUMNS].astype(float)
        for part, values in {name: rows, f"the end of {name}": rows[-len(rows) // 12 :]}.items():
            found[f"the mean of {part}"] = values.mean()
            found[f"the mean square of {part}"] = np.mean(values**2)
        # Noise that repeats with any block size repeats at the largest power of two.
        for lag in (1, 1 << (len(rows) - 1).bit_length() - 1):
            found[f"the distance between entries {lag} apart in {name}"] = np.mean(
                abs(rows[lag:] - rows[:-lag])
            )
    return found
