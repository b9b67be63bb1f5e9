import keras
import numpy as np
import pytest
import soundfile
from example_runs import metrics_in, run

import layers_lib as ll
from layers_lib.examples import wavenet

EXAMPLE = wavenet


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 5) / rate)


@pytest.mark.slow
def test_a_short_run_learns_real_speech(tmp_path, require):
    require(wavenet.DEBIAN_DIR.is_dir(), "apt-get install asterisk-core-sounds-en-wav")
    short = "--width=8", "--epochs=1", "--train_examples=800", "--learning_rate=0.02"
    digits = f"--audio={wavenet.DEBIAN_DIR / 'digits'}"
    assert run(wavenet, f"--output_dir={tmp_path}", digits, *short, "--generate=300") == 0

    metrics = metrics_in(tmp_path)
    assert 8 < metrics["test_bits_per_sample"] < metrics["flac_bits_per_sample"] + 1 < 12
    audio, rate = soundfile.read(tmp_path / "sample.wav", dtype="int16")
    assert (len(audio), rate) == (300, 8000) and audio.std() > 0

    # The score is that of one pass over all the test samples.
    test = wavenet.load(wavenet.DEBIAN_DIR / "digits", 8000)[-1].astype("float32")[None, :, None]
    silence = wavenet.RECEPTIVE_FIELD
    model = keras.models.load_model(tmp_path / "model.keras")
    mixtures = model(np.pad(test[:, :-1], [(0, 0), (silence + 1, 0), (0, 0)]))[:, silence:]
    nats = keras.ops.convert_to_numpy(
        ll.discretized_mix_logistic_loss(test, mixtures, **wavenet.LEVELS)
    )
    assert metrics["test_bits_per_sample"] == pytest.approx(np.mean(nats) / np.log(2), 1e-4)

    cached, recomputed = (wavenet.Generator(model, 60, cached=c).samples(3) for c in (True, False))
    np.testing.assert_allclose(cached, recomputed, atol=2)


@pytest.mark.parametrize(
    ("subtype", "rate", "channels"),
    [("PCM_U8", 8000, 1), ("PCM_24", 44100, 2), ("FLOAT", 11025, 1), ("DOUBLE", 4000, 6)],
)
def test_every_kind_of_wav_reads_the_same(subtype, rate, channels, tmp_path):
    spread = np.linspace(0.5, 1.5, channels) if channels > 1 else 1
    soundfile.write(tmp_path / "a.WAV", tone(rate)[:, None] * spread, rate, subtype)
    samples = wavenet.read(tmp_path / "a.WAV", 8000) / 32768
    np.testing.assert_allclose(samples[50:-50], tone(8000)[50:-50], atol=0.01)


def test_one_long_file_is_split_and_keeps_every_bit(tmp_path):
    samples = np.arange(-32768, 32768).astype(np.int16)
    soundfile.write(tmp_path / "ALL.WAV", samples, 8000)
    (tmp_path / "notes.txt").touch()
    np.testing.assert_array_equal(np.sort(np.concatenate(wavenet.load(tmp_path, 8000))), samples)


def test_unreadable_audio_gets_one_line(tmp_path, error_of, monkeypatch):
    flags = f"--audio={tmp_path}", f"--output_dir={tmp_path / 'out'}"
    assert "holds no WAV files" in error_of(*flags)
    (tmp_path / "a.wav").write_text("<html>")
    assert "a.wav as audio" in error_of(*flags)
    soundfile.write(tmp_path / "a.wav", [0, np.nan], 8000, "FLOAT")
    assert "a.wav has samples that are not finite" in error_of(*flags)
    soundfile.write(tmp_path / "a.wav", [], 8000)
    assert "not empty" in error_of(*flags)
    soundfile.write(tmp_path / "a.wav", [0.1, 0.2], 8000)
    assert "too short" in error_of(*flags)
    monkeypatch.setattr(wavenet, "DEBIAN_DIR", tmp_path / "absent")
    assert "apt-get install asterisk" in error_of(flags[1])
    assert not (tmp_path / "out").exists()


def test_most_samples_are_for_training_whatever_the_files_lengths(tmp_path):
    for name, length in (("a", 80), ("b\udce9", 48_000), ("c", 80)):  # One name is not UTF-8.
        with (tmp_path / f"{name}.wav").open("wb") as file:
            soundfile.write(file, np.random.uniform(-1, 1, length), 8000, format="WAV")
    train, _, test = wavenet.load(tmp_path, 8000)
    assert len(train) > 0.85 * 48_160 and wavenet.flac_bits_per_sample(test, 88_201) > 15
