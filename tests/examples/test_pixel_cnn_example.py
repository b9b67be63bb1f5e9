import keras
import numpy as np
import pytest
from example_runs import contents, metrics_in, run
from PIL import Image

import layers_lib as ll
from layers_lib.examples import pixel_cnn
from layers_lib.examples.harness import data, training

EXAMPLE = pixel_cnn
RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.fixture(autouse=True)
def _few_blocks(monkeypatch):
    monkeypatch.setattr(pixel_cnn, "BLOCKS", 1)


@pytest.mark.slow
def test_a_short_run_beats_png_on_the_real_data(tmp_path, require):
    require(data.DEBIAN_FASHION_MNIST.is_dir(), "apt-get install dataset-fashion-mnist")
    short = "--width=8", "--epochs=1", "--train_examples=3000", "--learning_rate=0.02", "--grid=2"
    assert run(pixel_cnn, f"--output_dir={tmp_path}", *short) == 0

    metrics = metrics_in(tmp_path)
    assert metrics["test_examples"] == 10_000
    assert 3 < metrics["test_bits_per_dim"] < metrics["png_bits_per_dim"] < 4.2
    assert 3 < metrics["context_model_bits_per_dim"] < 3.5
    with Image.open(tmp_path / "samples.png") as grid:
        assert grid.size == (180, 180) and np.std(grid) > 20


@pytest.mark.slow
def test_a_folder_of_colour_images(tmp_path, error_of):
    rng, folder, out = np.random.default_rng(0), tmp_path / "Fotos é", tmp_path / "out"
    (folder / "more").mkdir(parents=True)
    for name in ("a.JPG", "b.png", "more/c.Gif", "more/d.webp", "e.tiff"):
        size = rng.integers(3, 30, 2)
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(folder / name)
    for stray in ("notes.txt", "Thumbs.db", ".DS_Store", "._a.JPG"):
        (folder / stray).write_bytes(b"stray")
    flags = f"--images={folder}", f"--output_dir={out}", "--size=4", "--width=4", "--epochs=1"
    assert run(pixel_cnn, *flags) == 0

    test = pixel_cnn.load(folder, 4)[-1]
    parameters = keras.models.load_model(out / "model.keras").predict_on_batch(test)
    nats = keras.ops.convert_to_numpy(ll.discretized_mix_logistic_loss(test, parameters))
    assert metrics_in(out)["test_bits_per_dim"] == pytest.approx(np.mean(nats) / np.log(8), 1e-4)
    before = contents(out)
    (folder / "cut.png").write_bytes((folder / "b.png").read_bytes()[:60])
    assert "Cannot read" in (line := error_of(*flags)) and "cut.png" in line
    assert contents(out) == before


def test_no_pixel_sees_itself_or_a_later_one():
    model, images = pixel_cnn.build_model(4, 3), np.random.randint(256, size=(2, 4, 4, 3))
    changed = images.copy()
    changed[:, 2, 1:], changed[:, 3] = 7, 7
    before, after = (np.reshape(model(x), (2, 16, -1)) for x in (images, changed))
    np.testing.assert_allclose(before[:, :10], after[:, :10], atol=1e-6)
    assert abs(before[:, 10] - after[:, 10]).max() > 1e-4


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (5, 9), 77), (77, 77, 77)),
        (Image.new("1", (5, 9), 1), WHITE),
        (Image.new("I;16", (5, 9), 77 * 257), (77, 77, 77)),
        (Image.new("F", (5, 9), 0.2), (51, 51, 51)),
        (Image.new("RGB", (9, 5), RED).convert("P"), RED),
        (Image.new("RGB", (9, 5), RED).convert("CMYK"), RED),
        (Image.new("RGBA", (1, 1), (0, 0, 0, 0)), WHITE),
        (Image.new("LA", (3, 3), (0, 51)), (204, 204, 204)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_mode_reads_as_it_is_shown(image, colour, tmp_path):
    image.save(tmp_path / "a.tif")
    np.testing.assert_array_equal(pixel_cnn.read(tmp_path / "a.tif", 4), np.full((4, 4, 3), colour))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_photograph_is_turned_upright(name, tmp_path):
    upright = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter, clockwise.
    Image.fromarray(np.rot90(upright)).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(pixel_cnn.read(tmp_path / name, 4), upright)


def test_the_baselines_know_noise_from_order():
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(3, 100, 16, 16, 1), dtype=np.uint8)
    assert pixel_cnn.context_model_bits_per_dim(*noise) == pytest.approx(8, abs=0.05)
    assert pixel_cnn.png_bits_per_dim(noise[0]) == pytest.approx(8, abs=0.6)
    flat = np.broadcast_to(noise[:, :, :1, :1] // 64, noise.shape)
    assert pixel_cnn.context_model_bits_per_dim(*flat) < 0.2


def test_too_few_images_get_one_line(tmp_path, error_of):
    flags = f"--images={tmp_path}", f"--output_dir={tmp_path / 'out'}"
    assert "holds no images" in error_of(*flags)
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    assert "need 3 different images, and there are 1" in error_of(*flags)
    assert "is not a folder" in error_of(*flags, f"--images={tmp_path / 'a.png'}")
    assert "--size" in error_of(*flags, "--size=1", status=2)
    assert not (tmp_path / "out").exists()


def test_no_image_is_read_twice_and_no_result_is_read(tmp_path):
    (tmp_path / "2024").mkdir()
    (tmp_path / "run").mkdir()
    for shade in range(10):
        Image.new("L", (2, 2), shade).save(tmp_path / f"2024/{shade}.png")
    Image.new("L", (2, 2), 0).save(tmp_path / "copy.png")
    Image.new("L", (2, 2), 99).save(tmp_path / "run/samples.png")
    (tmp_path / "run/settings.json").touch()
    (tmp_path / "latest").symlink_to("2024")
    (tmp_path / "2024/up").symlink_to("..")
    assert sorted(np.concatenate(pixel_cnn.load(tmp_path, 2))[:, 0, 0, 0]) == list(range(10))


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_initialization_from_data(tmp_path, monkeypatch):
    for index, pixels in enumerate(np.random.randint(256, size=(6, 3, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    flags = f"--images={tmp_path}", "--size=3", "--width=2", "--epochs=2", "--grid=1"
    save = training._save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "_save", save_and_stop)
        assert run(pixel_cnn, *flags, f"--output_dir={tmp_path / 'a'}") == 130
    assert [run(pixel_cnn, *flags, f"--output_dir={tmp_path / d}") for d in "ab"] == [0, 0]
    resumed, whole = (metrics_in(tmp_path / d)["test_bits_per_dim"] for d in "ab")
    assert resumed == pytest.approx(whole, 1e-5)
