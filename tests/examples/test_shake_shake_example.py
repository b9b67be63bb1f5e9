import functools
import gzip
import json
import re
import shutil
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest
import record
from example_runs import contents, run

from layers_lib.examples import harness, shake_shake

EXAMPLE = shake_shake
run_example = functools.partial(run, EXAMPLE)
TINY = ["--width=2", "--epochs=3", "--batch_size=16"]


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


def write_data(directory, seed=0):
    rng = np.random.default_rng(seed)
    directory.mkdir(exist_ok=True)
    for prefix, count in (("train", 70), ("t10k", 20)):
        images, labels = rng.integers(256, size=(count, 28, 28)), rng.integers(10, size=count)
        (directory / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (directory / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(labels))
    return directory


@pytest.fixture(autouse=True)
def _no_download(monkeypatch):
    def refuse():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", refuse)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The flags and the output directory of a run that nothing interrupted."""
    root = tmp_path_factory.mktemp("finished")
    flags = [*TINY, f"--data_dir={write_data(root / 'data')}"]
    assert run_example(*flags, f"--output_dir={root / 'out'}") == 0
    return flags, root / "out"


@pytest.mark.slow
def test_a_short_run_learns_the_real_data(tmp_path, require, capsys):
    require(harness.data.DEBIAN_FASHION_MNIST.is_dir(), "apt-get install dataset-fashion-mnist")
    short = ["--width=8", "--epochs=2", "--train_examples=2000", "--batch_size=50"]
    assert run_example(f"--output_dir={tmp_path}", *short) == 0

    metrics = json.loads((tmp_path / "metrics.json").read_text())
    train, validation, test = harness.fashion_mnist(None)
    assert (len(train[1]), len(validation[1]), metrics["test_examples"]) == (55_000, 5_000, 10_000)
    assert metrics["test_accuracy"] > 0.7
    model = keras.models.load_model(tmp_path / "model.keras")
    predictions = model.predict(test[0], batch_size=500, verbose=0).argmax(-1)
    assert np.mean(predictions == test[1]) == pytest.approx(metrics["test_accuracy"], abs=3e-4)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"Epoch 2/2 .* val_accuracy 0\.\d+", capsys.readouterr().out)


# The real program, killed half-way through writing its second checkpoint.
KILLED_WHILE_SAVING = """
import os, runpy, signal, numpy
save, calls = numpy.savez, []
def savez(path, *args, **kwargs):
    save(path, *args, **kwargs)
    calls.append(path)
    if len(calls) == 2:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
numpy.savez = savez
runpy.run_module("layers_lib.examples.shake_shake", run_name="__main__")
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(finished, tmp_path, capsys):
    flags, whole = finished
    flags = [*flags, f"--output_dir={tmp_path}"]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, *flags], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()

    assert run_example(*flags) == 0
    assert "Resuming after epoch 1 of 3" in capsys.readouterr().out
    assert contents(tmp_path).keys() == contents(whole).keys()
    resumed, expected = (keras.models.load_model(d / "model.keras") for d in (tmp_path, whole))
    for actual, desired in zip(resumed.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-5)
    assert len(json.loads((tmp_path / "metrics.json").read_text())["history"]) == 3


@pytest.mark.slow
def test_a_run_of_an_earlier_release_resumes_to_that_releases_weights(tmp_path, capsys):
    stored = record.RECORDS / "1/shake_shake"
    shutil.copytree(stored / "interrupted", tmp_path, dirs_exist_ok=True)
    assert run_example(*TINY, f"--data_dir={stored / 'data'}", f"--output_dir={tmp_path}") == 0
    assert "Resuming after epoch 1 of 3" in capsys.readouterr().out
    resumed, expected = (keras.models.load_model(d / "model.keras") for d in (tmp_path, stored))
    for actual, desired in zip(resumed.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-3)


def test_a_finished_run_is_left_as_it_is(finished, error_of, tmp_path):
    flags, directory = finished
    flags, before = [*flags, f"--output_dir={directory}"], contents(directory)
    assert run_example(*flags) == 0
    assert "--seed was 0 and is now 1" in error_of(*flags, "--seed=1")
    assert "--epochs was 3 and is now 4" in error_of(*flags, "--epochs=4")
    assert "data was" in error_of(*flags, f"--data_dir={write_data(tmp_path, seed=1)}")
    assert contents(directory) == before


@pytest.mark.parametrize("name", ["metrics.json", "model.keras", "curves.png", "settings.json"])
def test_other_peoples_files_are_not_overwritten(name, finished, tmp_path, error_of):
    (tmp_path / name).write_text("precious")
    assert name in error_of(*finished[0], f"--output_dir={tmp_path}")
    assert contents(tmp_path) == {name: b"precious"}


def test_a_damaged_checkpoint_is_reported_and_kept(finished, tmp_path, error_of):
    flags, directory = finished
    (tmp_path / "settings.json").write_bytes((directory / "settings.json").read_bytes())
    (tmp_path / "checkpoint.npz").write_bytes((directory / "checkpoint.npz").read_bytes()[:999])
    before = contents(tmp_path)
    assert "checkpoint.npz is damaged" in error_of(*flags, f"--output_dir={tmp_path}")
    assert contents(tmp_path) == before


def test_two_runs_cannot_share_a_directory(finished, tmp_path, error_of):
    with harness.claimed(tmp_path, {}, []):
        assert "Another run is using" in error_of(*finished[0], f"--output_dir={tmp_path}")


@pytest.mark.slow
def test_divergence_leaves_no_result(finished, tmp_path, error_of):
    assert "diverged" in error_of(*finished[0], f"--output_dir={tmp_path}", "--learning_rate=1e30")
    assert list(contents(tmp_path)) == ["settings.json"]


@pytest.mark.parametrize(
    "flag",
    ["--epochs=0", "--width=two", "--learning_rate=nan", "--seed=-1", "--epoch=1", "--output_dir="],
)
def test_a_bad_flag_gets_one_line(flag, tmp_path, error_of):
    line = error_of(f"--output_dir={tmp_path / 'out'}", flag, status=2)
    assert flag.partition("=")[0].lstrip("-") in line
    assert not (tmp_path / "out").exists()


def test_the_output_dir_cannot_be_a_file(finished, tmp_path, error_of):
    (tmp_path / "file").touch()
    assert "--output_dir" in error_of(*finished[0], f"--output_dir={tmp_path / 'file'}")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("train-images-idx3-ubyte.gz", None, "Cannot read .*train-images.*No such file"),
        ("train-images-idx3-ubyte.gz", lambda data: data[:-20], "Cannot read .*train-images"),
        ("t10k-images-idx3-ubyte.gz", lambda _: b"<html>", "t10k-images.*Not a gzipped file"),
        (
            "t10k-images-idx3-ubyte.gz",
            lambda _: gzip.compress(idx(np.zeros((20, 14, 56)))),
            "is not Fashion",
        ),
        ("t10k-labels-idx1-ubyte", lambda data: data[:-1], "t10k-labels.* is cut short"),
        ("t10k-labels-idx1-ubyte", lambda _: idx(np.zeros(19)), "20 images and 19 labels"),
        ("t10k-labels-idx1-ubyte", lambda _: idx(np.full(20, 10)), "up to 10"),
    ],
)
def test_unreadable_data_gets_one_line(name, damage, cause, tmp_path, error_of):
    path = write_data(tmp_path) / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert re.search(cause, error_of(f"--data_dir={tmp_path}", f"--output_dir={tmp_path / 'out'}"))
    assert not (tmp_path / "out").exists()


def test_without_any_data_it_says_what_to_install(tmp_path, monkeypatch, error_of):
    monkeypatch.setattr(harness.data, "DEBIAN_FASHION_MNIST", tmp_path / "absent")
    assert "apt-get install dataset-fashion-mnist" in error_of(f"--output_dir={tmp_path}")


def test_kerass_copy_gives_the_same_splits_as_the_files(tmp_path, monkeypatch):
    train, validation, test = splits = harness.fashion_mnist(write_data(tmp_path))
    images, labels = map(np.concatenate, zip(train, validation, strict=True))
    download = (images[..., 0], labels), (test[0][..., 0], test[1])
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: download)
    monkeypatch.setattr(harness.data, "DEBIAN_FASHION_MNIST", tmp_path / "absent")
    for actual, expected in zip(harness.fashion_mnist(None), splits, strict=True):
        np.testing.assert_array_equal(actual[0], expected[0], strict=True)
        np.testing.assert_array_equal(actual[1], expected[1], strict=True)


def test_a_missing_extra_is_reported_before_any_work(tmp_path, monkeypatch, error_of):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in error_of(f"--output_dir={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
