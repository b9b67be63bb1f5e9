"""Reads a folder of WAV files, writes one, and gives the size that a model must beat."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from layers_lib.examples import _files, _output
from layers_lib.examples._program import ExampleError

Array = np.ndarray[Any, Any]

DEBIAN_DIR = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
_SHORTEST = 1000


def load(folder: str | None, rate: int) -> list[Array]:
    """Returns three splits of 16-bit samples. Only a file of over 5% of them is cut up."""
    if folder is None and not DEBIAN_DIR.is_dir():
        raise ExampleError(
            "Give a folder of WAV files with --audio, or run "
            "`sudo apt-get install asterisk-core-sounds-en-wav`."
        )
    paths = _files.find("audio", DEBIAN_DIR if folder is None else folder, [".wav"], "WAV files")
    clips = [clip for clip in (read(path, rate) for path in paths) if len(clip)]
    if 0 < (count := sum(map(len, clips))) < _SHORTEST:
        raise ExampleError(f"--audio={folder} is too short: {count} samples, not {_SHORTEST}.")
    if clips and max(map(len, clips)) > count / 20:  # Whole files would split unevenly.
        clips = [part for clip in clips for part in _pieces(clip, math.ceil(count / 20))]
    return [np.concatenate(part) for part in _files.split(clips, "WAV files that are not empty")]


def _pieces(clip: Array, longest: int) -> list[Array]:
    return np.array_split(clip, math.ceil(len(clip) / longest))


def read(path: Path, rate: int) -> Array:
    """Returns any WAV file as 16-bit mono at `rate`. One that is so already is unchanged."""
    import soundfile
    from scipy import signal

    try:
        with path.open("rb") as file:  # soundfile cannot open a name that is not Unicode.
            channels, own_rate = soundfile.read(file, always_2d=True)
    except soundfile.SoundFileError as error:
        raise ExampleError(f"Cannot read {path} as audio ({error}). Remove it.") from error
    if not np.isfinite(channels).all():
        raise ExampleError(f"{path} has samples that are not finite. Remove it.")
    samples, common = channels.mean(1), math.gcd(rate, own_rate)
    samples /= max(np.abs(samples).max(initial=0), 1)  # A float file may exceed full scale.
    if len(samples):
        samples = signal.resample_poly(samples, rate // common, own_rate // common)
    return np.clip(np.round(samples * 32768), -32768, 32767).astype(np.int16)


def write(path: Path, samples: Array, rate: int) -> None:
    import soundfile

    with _output.atomically(path) as partial:
        soundfile.write(partial, samples.astype(np.int16), rate)


def flac_bits_per_sample(samples: Array, rate: int) -> float:
    """The size of one FLAC stream of all the samples, at the best of its nine levels."""
    import soundfile

    def size(level: int) -> int:
        file = io.BytesIO()
        # The rate only labels the stream, and FLAC has no label for some high ones.
        soundfile.write(
            file, samples, min(rate, 48_000), format="FLAC", compression_level=level / 8
        )
        return len(file.getvalue())

    return 8 * min(map(size, range(9))) / len(samples)
