import codecs
import shutil
import subprocess

import numpy as np
import pytest
from example_runs import metrics_in, run

from layers_lib.examples import harness, long_text

EXAMPLE = long_text
TEXT = "Grüße, naïve 世界 🙂\nand a second line\n" * 40


@pytest.mark.slow
def test_a_short_run_learns_real_text_and_measures_its_memory(tmp_path, require):
    require(shutil.which("bible"), "apt-get install bible-kjv")
    (tmp_path / "a.txt").write_bytes(subprocess.check_output(["bible", "-f", "gen1:1-lev27:34"]))
    short = "--width=16", "--blocks=2", "--length=1024", "--epochs=1", "--learning_rate=0.03"
    assert run(long_text, f"--output_dir={tmp_path}", f"--text={tmp_path / 'a.txt'}", *short) == 0

    metrics = metrics_in(tmp_path)
    assert 1 < metrics["test_bits_per_byte"] < 3
    # How much less it is depends on when the readings fall, so that is left to the docs' run.
    assert metrics["peak_mib"] == metrics["length_loss_and_mib"]["lean"][-1][2] > 0
    assert metrics["largest_difference_in_loss"] < 1e-5
    assert [row[0] for row in metrics["length_loss_and_mib"]["plain"]] == [128, 256, 512, 1024]
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-le", codecs.BOM_UTF16_LE),
        ("utf-16-be", codecs.BOM_UTF16_BE),
        ("utf-16-le", b""),
        ("utf-16-be", b""),
        ("utf-32-le", codecs.BOM_UTF32_LE),
    ],
)
def test_every_way_of_saving_text_reads_the_same(encoding, mark, newline, tmp_path):
    (tmp_path / "a").write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert harness.read_text(tmp_path / "a", 1) == TEXT


@pytest.mark.parametrize("size", [256, 259, 8192])
def test_the_tokens_spell_the_whole_text(size):
    corpus = long_text.tokenize(TEXT + "unseen €", size)
    tokens = np.concatenate([corpus.train, corpus.validation, corpus.test])
    assert corpus.spell(tokens).decode() == TEXT + "unseen €"
    assert tokens.max() < corpus.vocabulary_size <= size


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has 0 characters"),
        (("café " * 300).encode("latin-1"), "is not utf-8 text, at byte 3"),
        (bytes(2000), "null characters"),
        (None, "Cannot read"),
    ],
    ids=["empty", "latin-1", "binary", "missing"],
)
def test_unreadable_text_gets_one_line(content, cause, tmp_path, error_of):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    assert cause in error_of(f"--text={tmp_path / 'a'}", f"--output_dir={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
