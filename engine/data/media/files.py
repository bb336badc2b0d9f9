"""Decodes image, video and audio files for the towers. A ValueError says what is wrong with one."""

import base64
import binascii
import io
import itertools
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from maxdeck.engine.data.media.video_files import open_container, read_frames, video_info
from maxdeck.engine.errors import InputError, first_line, require_extra
from maxdeck.engine.layers.multimodal.towers import Clip, Picture, Sound
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_whole

MAX_IMAGE_PIXELS = 2**26
MAX_FILE_BYTES = 2**30
MAX_AUDIO_SECONDS = 3600
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Some of Pillow's others start programs.
_AUDIO_FORMATS = "wav,flac,mp3,ogg,aac,mov,matroska"


def from_base64(text: str) -> bytes:
    """Decodes base64 text, or a data: URL."""
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("its data is not valid base64. Encode it again") from None


def file_bytes(path: Path) -> bytes:
    """Reads a media file, if it exists and is within the size limit."""
    try:
        with failures_as_bad_input(path):
            if not path.is_file():
                raise ValueError("there is no such file. Check the path")
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB. Make it smaller")
            return read_whole(path)
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from error


def require_reader(kind: str) -> None:
    """Raises unless the optional packages that decode this kind of media are installed."""
    require_extra(f"Reading {kind}", "media", *{"image": ["PIL"], "video": ["PIL", "av"], "audio": ["av"]}[kind])


def opened(kind: str, data: bytes) -> Picture | Clip | Sound:
    """Returns a file as a tower takes it. An image is decoded at once, and video and audio when they are read."""
    if kind == "video":
        return Clip(*video_info(data), partial(read_frames, data))
    return Picture(read_image(data)) if kind == "image" else Sound(partial(read_audio, data))


def read_image(data: bytes) -> np.ndarray:
    """Decodes an image, or an animation's first frame, as upright RGB with white behind any transparency."""
    from PIL import Image, ImageOps

    too_large = ValueError(f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as stored:
            if stored.width * stored.height > MAX_IMAGE_PIXELS:  # Only the header has been read.
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to white.
                image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(image.convert("RGB"))
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is damaged, or none of {', '.join(_IMAGE_FORMATS)}. Convert or replace it") from None
    except Exception as error:  # Each decoder has its own kinds.
        raise ValueError(f"it is damaged ({first_line(error)}). Replace it") from error


def read_audio(data: bytes, rate: int) -> np.ndarray:
    """Decodes audio as the mean of its channels, at `rate` samples per second."""
    import av

    parts = []
    count = 0
    try:
        with open_container(io.BytesIO(data), _AUDIO_FORMATS) as file:
            resampler = av.AudioResampler("fltp", rate=rate)
            frames = file.decode(audio=0) if file.streams.audio else ()
            for frame in (piece for each in itertools.chain(frames, [None]) for piece in resampler.resample(each)):
                parts.append(frame.to_ndarray().mean(0))
                if (count := count + frame.samples) > MAX_AUDIO_SECONDS * rate:
                    break
    except (av.FFmpegError, OSError, ValueError) as error:
        raise ValueError("it is damaged, or no WAV, FLAC, MP3, Ogg, AAC, MP4 or WebM. Convert or replace it") from error
    if not 0 < count <= MAX_AUDIO_SECONDS * rate:
        raise ValueError(f"it should hold sound, for up to {MAX_AUDIO_SECONDS} seconds. Cut or replace it")
    return np.concatenate(parts)
