"""Reads MP4, WebM and GIF files as upright RGB frames, and writes frames as MP4 or GIF."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from maxdeck.engine.errors import InputError, first_line, require_extra
from maxdeck.engine.storage.buckets import any_path, failures_as_bad_input, in_bucket, write_whole

VideoSource = str | Path | bytes
MAX_FRAME_PIXELS = 2**25  # 8K.
MAX_FRAMES = 2**20  # In a file: ten hours at 30 a second.
MAX_READ_BYTES = 2**32  # Of the frames that one call returns.
WRITTEN_SUFFIXES = (".mp4", ".gif")


class VideoInfo(NamedTuple):
    """Holds a video's number of frames, frame rate and size."""

    frames: int
    fps: float
    height: int  # Once it is upright.
    width: int


def _name(source: VideoSource) -> str:
    return "The video" if isinstance(source, bytes) else str(source)


def open_container(file: IO[bytes], formats: str, **options: Any) -> Any:
    """Opens a file with FFmpeg, which is allowed to follow no playlist and to open nothing that it names."""
    import av

    if int(av.__version__.partition(".")[0]) < 19:  # Later ones take tags that are not UTF-8 without being asked.
        options["metadata_errors"] = "ignore"
    return av.open(file, "r", container_options={"format_whitelist": formats, "protocol_whitelist": "none"}, **options)


@contextmanager
def _opened(source: VideoSource) -> Iterator[Any]:
    """Yields the file's first video stream."""
    require_extra("Reading video", "media", "av")
    import av

    path = Path() if isinstance(source, bytes) else any_path(str(source))
    bound = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # For a stream that is larger than its header says.
    with failures_as_bad_input(path), io.BytesIO(source) if isinstance(source, bytes) else path.open("rb") as file:
        try:
            with open_container(file, "mov,matroska,gif", options=bound) as found:
                codec = found.streams.video[0].codec_context if found.streams.video else None
                if codec is None:
                    raise InputError(f"{_name(source)} holds no video that can be decoded. Convert it to H.264.")
                if codec.width * codec.height > MAX_FRAME_PIXELS:
                    raise InputError(
                        f"{_name(source)} has frames of {codec.width} x {codec.height}, over the limit of "
                        f"{MAX_FRAME_PIXELS:,} pixels. Scale it down."
                    )
                codec.options = bound
                yield found.streams.video[0]
        except (av.FFmpegError, OSError) as error:  # A bad offset in the file fails in our own file object.
            raise InputError(
                f"{_name(source)} is damaged, or is no MP4, WebM or GIF ({error.strerror or first_line(error)}). "
                "Convert or replace it."
            ) from error


def _upright(frame: Any) -> np.ndarray:
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def video_info(source: VideoSource) -> VideoInfo:
    """Describes a video by decoding one frame. The rest are counted, since WebM and GIF store no count."""
    with _opened(source) as stream:
        frames = 0
        first = list[Any]()
        for packet in stream.container.demux(stream):
            first = first or packet.decode()
            frames += packet.size > 0 and not packet.is_discard
            if frames > MAX_FRAMES:
                raise InputError(f"{_name(source)} has more than the limit of {MAX_FRAMES:,} frames. Cut it up.")
        if not first:
            raise InputError(f"{_name(source)} has no frames. Replace it.")
        return VideoInfo(frames, float(stream.average_rate or stream.guessed_rate or 1), *_upright(first[0]).shape[:2])


def read_frames(
    source: VideoSource, indices: Sequence[int], fit: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> np.ndarray:
    """Returns the frames at `indices` as [len(indices), height, width, 3] in uint8.

    Each goes through `fit`, and no other frame is kept.
    """
    wanted = set(map(int, indices))
    kept = dict[int, np.ndarray]()
    with _opened(source) as stream:
        for index, frame in enumerate(stream.container.decode(stream)):
            if index in wanted:
                kept[index] = fit(_upright(frame))
                if kept[index].nbytes * len(indices) > MAX_READ_BYTES:
                    raise InputError(
                        f"{len(indices):,} frames of {_name(source)} exceed the limit of {MAX_READ_BYTES >> 30} GiB. "
                        "Take fewer, or scale it down."
                    )
            if len(kept) == len(wanted):
                break
    if missing := wanted - kept.keys():
        raise InputError(f"{_name(source)} ends before frame {min(missing)}. If it is cut short, replace it.")
    if len({frame.shape for frame in kept.values()}) > 1:
        raise InputError(f"{_name(source)} changes its size midway. Convert it to one size.")
    return np.stack([kept[int(index)] for index in indices])


def require_writable(name: str) -> Path:
    """Returns the path for a video, or raises if it cannot be written. Call it before making the frames."""
    path = any_path(name)
    if path.suffix.lower() not in WRITTEN_SUFFIXES:
        raise InputError(f"Cannot write a video to {name}. End the name with {' or '.join(WRITTEN_SUFFIXES)}.")
    if not in_bucket(path) and (path.is_dir() or not path.parent.is_dir()):
        raise InputError(f"Cannot write {name}. Name a file in a folder that exists.")
    require_extra("Writing video", "media", "av", "PIL")
    return path


def write_video(name: str | Path, frames: np.ndarray, fps: float) -> None:
    """Writes frames of [count, height, width, 3] in uint8. The suffix picks the format."""
    path = require_writable(str(name))
    data = (_as_gif if path.suffix.lower() == ".gif" else _as_mp4)(frames, fps)
    with failures_as_bad_input(path, "write"):
        write_whole(path, data)


def _as_gif(frames: np.ndarray, fps: float) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    first, *rest = map(Image.fromarray, frames)
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return file.getvalue()


def _as_mp4(frames: np.ndarray, fps: float) -> bytes:
    import av

    file = io.BytesIO()
    frames = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], "edge")  # For 4:2:0.
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "17"})
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[1:3]
        codec.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
