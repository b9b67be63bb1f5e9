"""Reads a text file, and cuts it into tokens from which it could be put together again."""

import codecs
import collections
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from layers_lib.examples._program import ExampleError

Array = np.ndarray[Any, Any]

BYTES = 256
# UTF-32's marks come first, since the little-endian one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PIECE = re.compile(r" ?[^\W\d]{1,24}|.", re.DOTALL)
_SHORTEST = 1000


def read(name: str | None) -> str:
    """Returns UTF-8, UTF-16 or UTF-32 text, without a byte-order mark and with `\\n` for lines."""
    if not name:
        raise ExampleError("Give a text file with --text=FILE.")
    try:
        data = Path(name).expanduser().read_bytes()
    except OSError as error:
        raise ExampleError(f"Cannot read --text={name}: {error.strerror}.") from error
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise ExampleError(
            f"--text={name} is not {error.encoding} text, at byte {error.start}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise ExampleError(f"--text={name} holds null characters, so it is no text file.")
    if len(text) < _SHORTEST:
        raise ExampleError(f"--text={name} has {len(text)} characters, and needs {_SHORTEST}.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero byte of each space, on one side of it.
    even, odd = (data[side::2].count(0) for side in (0, 1))
    if max(even, odd) > max(len(data) // 50, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text's first 90%, next 5% and last 5%, as token ids.

    Attributes:
        words: The tokens after the first 256, which are bytes and spell all that is rarer.
    """

    words: list[str]
    train: Array
    validation: Array
    test: Array

    @property
    def vocabulary_size(self) -> int:
        return BYTES + len(self.words)

    def spell(self, ids: Array) -> bytes:
        return b"".join(bytes([i]) if i < BYTES else self.words[i - BYTES].encode() for i in ids)


def tokenize(text: str, vocabulary_size: int) -> Corpus:
    """The vocabulary comes from the training part alone."""
    cuts = [0, len(text) * 18 // 20, len(text) * 19 // 20, len(text)]
    parts = [_PIECE.findall(text[cuts[i] : cuts[i + 1]]) for i in range(3)]
    counts = collections.Counter(piece for piece in parts[0] if len(piece.encode()) > 1)
    words = [word for word, count in counts.most_common(vocabulary_size - BYTES) if count > 1]
    known = {word: [BYTES + index] for index, word in enumerate(words)}
    ids = ([i for piece in part for i in known.get(piece) or piece.encode()] for part in parts)
    return Corpus(words, *(np.array(part, np.int32) for part in ids))
