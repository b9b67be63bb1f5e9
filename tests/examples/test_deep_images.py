"""Files of more than 8 bits a value, written byte by byte since Pillow cannot write them all."""

import struct
import zlib

import numpy as np
import pytest

from layers_lib.examples import pixel_cnn

RAMP = np.array([[0, 200], [40_000, 65_535]])
DARK = np.array([[0, 100], [200, 255]])
COLOURS = np.stack([RAMP, RAMP.T, RAMP[::-1]], -1)


def png(path, pixels, transparent=()):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[np.atleast_3d(pixels).shape[-1]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 2, 16, colour_type, 0, 0, 0))
        + (chunk(b"tRNS", np.array(transparent, ">u2").tobytes()) if len(transparent) else b"")
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )
    return path


def assert_reads_as(path, shades):
    expected = np.broadcast_to(255 * np.atleast_3d(shades), (2, 2, 3))
    np.testing.assert_allclose(pixel_cnn.read(path, 2), expected, atol=1)


@pytest.mark.parametrize("pixels", [RAMP, DARK, COLOURS], ids=["grey", "dark", "colour"])
def test_a_png_with_and_without_alpha(tmp_path, pixels):
    shades, alpha = (
        np.atleast_3d(pixels) / 65_535,
        np.array([[[65_535], [0]], [[13_107], [52_428]]]),
    )
    assert_reads_as(png(tmp_path / "opaque.png", pixels), shades)
    on_white = 1 - (1 - shades) * alpha / 65_535
    assert_reads_as(png(tmp_path / "alpha.png", np.dstack([pixels, alpha])), on_white)


@pytest.mark.parametrize("pixels", [RAMP, DARK, COLOURS], ids=["grey", "dark", "colour"])
def test_a_png_with_one_transparent_value(tmp_path, pixels):
    shades = pixels / 65_535
    shades[1, 0] = 1
    assert_reads_as(png(tmp_path / "a.png", pixels, np.ravel(pixels[1, 0])), shades)


@pytest.mark.parametrize("top", [15, 255, 256, 1023, 4095, 65_535])
@pytest.mark.parametrize("kind", ["P2", "P5", "P6"])
def test_netpbm_with_any_maximum(tmp_path, kind, top):
    for values in (RAMP * top // 65_535, np.array([[0, 1], [1, 0]])):
        pixels = np.dstack([values, values.T, values[::-1]]) if kind == "P6" else values
        binary = pixels.astype(">u2" if top > 255 else "u1").tobytes()
        data = " ".join(map(str, pixels.flat)).encode() if kind == "P2" else binary
        (tmp_path / "a.pgm").write_bytes(f"{kind}\n# A comment\n2 2\n{top}\n".encode() + data)
        assert_reads_as(tmp_path / "a.pgm", pixels / top)
