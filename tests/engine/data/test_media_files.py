"""Ordinary files of images and audio, and bad ones."""

import io
import subprocess
import sys
import wave

import numpy as np
import pytest

from maxdeck.engine.data.media import files
from maxdeck.engine.data.media.files import read_audio, read_image
from support import TINY, write_sentences

pytestmark = pytest.mark.short  # PyAV's newest needs a newer Python.
COLOURS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [255, 255, 255], [255, 255, 0]]], np.uint8)


@pytest.fixture
def pillow():
    return pytest.importorskip("PIL.Image")


def encoded(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def test_images_of_every_usual_mode(pillow):
    image, grey = pillow.fromarray(COLOURS), np.array([[0, 100, 255]], np.uint8)
    for data in (encoded(image), encoded(image.quantize(), "GIF"), encoded(image.convert("CMYK"), "TIFF")):
        np.testing.assert_array_equal(read_image(data), COLOURS)
    (exif := pillow.Exif())[0x0112] = 6  # The camera was turned.
    np.testing.assert_array_equal(read_image(encoded(image, exif=exif)), np.rot90(COLOURS, -1))
    for values in (grey, grey.astype(np.uint16) * 257):
        np.testing.assert_array_equal(read_image(encoded(pillow.fromarray(values))), np.dstack([grey] * 3))
    black = pillow.fromarray(np.dstack([0 * grey] * 3 + [grey]))
    np.testing.assert_array_equal(read_image(encoded(black)), np.dstack([255 - grey] * 3))
    palette = image.quantize()
    assert read_image(encoded(palette, transparency=palette.getpixel((0, 0))))[0, 0].tolist() == [255] * 3
    printed = pillow.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK")
    np.testing.assert_allclose(read_image(encoded(printed, "JPEG"))[8, 8], (200, 40, 90), atol=3)


def test_bad_images(pillow):
    whole = encoded(pillow.effect_noise((64, 64), 50))
    huge = encoded(pillow.new("1", (8193, 8192)))
    for data, cause in ((whole[:300], "damaged"), (b"", "none of"), (b"%!PS-Adobe", "none of"), (huge, "67,108,864")):
        with pytest.raises(ValueError, match=cause):
            read_image(data)


def tones(rate, *pitches):
    """A second, with a channel for each."""
    samples = np.sin(2 * np.pi * np.arange(rate)[:, None] / rate * pitches) / 2
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((len(pitches), 2, rate, 0, "NONE", ""))
        sound.writeframes((samples * 2**15).round().astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize(("rate", "pitches"), [(16000, [440]), (44100, [440, 1000]), (8000, [300, 500, 700])])
def test_audio_at_any_rate_with_any_channels(rate, pitches):
    pytest.importorskip("av")
    expected = np.sin(2 * np.pi * np.arange(16000)[:, None] / 16000 * pitches).mean(1) / 2
    found = read_audio(tones(rate, *pitches), 16000)
    assert found.shape == (16000,) and found.dtype == np.float32
    np.testing.assert_allclose(found[100:-100], expected[100:-100], atol=1e-3)


def test_a_title_that_is_not_utf_8():
    pytest.importorskip("av")
    plain, title = tones(8000, 440), b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0"
    at = plain.index(b"data")
    np.testing.assert_array_equal(read_audio(plain[:at] + title + plain[at:], 8000), read_audio(plain, 8000))


def test_bad_audio(monkeypatch):
    pytest.importorskip("av")
    with pytest.raises(ValueError, match="damaged"):
        read_audio(b"#EXTM3U\nother.wav\n", 16000)
    monkeypatch.setattr(files, "MAX_AUDIO_SECONDS", 0.5)
    with pytest.raises(ValueError, match=r"up to 0\.5 seconds"):
        read_audio(tones(8000, 440), 16000)


@pytest.mark.slow
def test_a_text_job_imports_no_reader_of_media():
    arguments = ["train", *TINY, f"dataset_path={write_sentences()}", "steps=1", "final_sample_tokens=2"]
    script = f"import sys; from maxdeck.cli.main import run; code = run({arguments})\n"
    script += "print(code, {'PIL', 'av', 'torch'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "0 set()"
