"""Each example runs from a copy of its one file, and `--strategy` works or says what is missing."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tiny_job
from example_runs import metrics_in, run
from hand_loop import only_jax, only_torch
from PIL import Image

from layers_lib.examples import language_model
from layers_lib.examples.harness import training

RECORDS = Path(__file__).parents[1] / "compatibility/records"


def images(folder):
    for index, pixels in enumerate(np.random.randint(256, size=(6, 3, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return [f"--images={folder}", "--size=3", "--grid=1"]


def audio(folder):
    soundfile.write(folder / "a.wav", np.random.uniform(-0.5, 0.5, 4000), 8000)
    return [f"--audio={folder}", "--generate=8", "--train_examples=8"]


def text(folder):
    (folder / "a.txt").write_text("Words, and more words, for a model.\n" * 50, "utf-8")
    return [f"--text={folder / 'a.txt'}", "--length=16", "--blocks=1", "--train_examples=4"]


def checkpoint(folder):
    import tiny_checkpoints

    model = tiny_checkpoints.write(folder / "model", "llama")
    return [f"--model={model}", *text(folder)[:2], "--prompt=Words", "--generate=3"]


def fashion(folder):
    return [f"--data_dir={RECORDS / '1/shake_shake/data'}", "--batch_size=32"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "score"),
    [
        ("shake_shake", fashion, "test_accuracy"),
        ("pixel_cnn", images, "test_bits_per_dim"),
        ("wavenet", audio, "test_bits_per_sample"),
        ("long_text", text, "test_bits_per_byte"),
        ("language_model", checkpoint, "perplexity_after"),
    ],
)
def test_a_copy_of_an_example_runs(name, data, score, tmp_path):
    copy = shutil.copy(importlib.util.find_spec(f"layers_lib.examples.{name}").origin, tmp_path)
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError(name='tensorflow')")
    flags = [
        *data(tmp_path),
        *["--width=2"] * (data is not checkpoint),
        "--epochs=1",
        f"--output_dir={tmp_path / 'out'}",
    ]
    subprocess.run([sys.executable, copy, *flags], check=True)
    assert np.isfinite(metrics_in(tmp_path / "out")[score])


def test_an_interrupted_run_ends_as_a_whole_one(tmp_path, monkeypatch):
    save = training._save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "_save", save_and_stop)
        assert run(tiny_job, "--epochs=2", f"--output_dir={tmp_path / 'a'}") == 130
    assert [run(tiny_job, "--epochs=2", f"--output_dir={tmp_path / d}") for d in "ab"] == [0, 0]
    assert metrics_in(tmp_path / "a")["bits"] == metrics_in(tmp_path / "b")["bits"]


@only_jax
@pytest.mark.slow
def test_two_devices_match_one(tmp_path):
    assert run(tiny_job, f"--output_dir={tmp_path / 'one'}") == 0
    command = [sys.executable, tiny_job.__file__, "--strategy=mirrored"]
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([*command, f"--output_dir={tmp_path / 'two'}"], env=settings, check=True)
    one, two = (metrics_in(tmp_path / name)["bits"] for name in ("one", "two"))
    assert two == pytest.approx(one, 1e-5)


@pytest.mark.parametrize(
    ("strategy", "saying"),
    [
        pytest.param("tpu", "pip install 'jax[tpu]'", marks=only_jax),
        pytest.param("tpu", "Set KERAS_BACKEND=jax", marks=only_torch),
        ("multi-worker", "Set KERAS_BACKEND=tensorflow"),
    ],
)
def test_what_a_strategy_lacks_is_named(strategy, saying, tmp_path, capsys):
    assert run(tiny_job, f"--strategy={strategy}", f"--output_dir={tmp_path}") == 1
    assert saying in capsys.readouterr().err


@pytest.mark.parametrize("variant", ["qwen3", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_a_checkpoint_gives_the_results_of_transformers(variant, tmp_path):
    import tiny_checkpoints

    folder = tiny_checkpoints.write(tmp_path, variant)
    tiny_checkpoints.assert_same_as_transformers(language_model, folder)
