"""Reading and writing video files."""

import struct

import numpy as np
import pytest

from maxdeck.engine.data.media import video_files
from maxdeck.engine.data.media.video_files import read_frames, video_info, write_video
from maxdeck.engine.errors import InputError

pytestmark = pytest.mark.short  # PyAV's newest needs a newer Python.
av = pytest.importorskip("av")
pytest.importorskip("PIL")

FRAMES = np.zeros((12, 32, 48, 3), np.uint8) + 20 * np.arange(12, dtype=np.uint8)[:, None, None, None]
FRAMES[:, :16, :16] = (255, 0, 0)


def distance(found, wanted):
    return np.abs(found.astype(int) - wanted).mean()


def write_webm(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libvpx-vp9", 10)
        stream.codec_context.height, stream.codec_context.width = FRAMES.shape[1:3]
        for frame in [*map(av.VideoFrame.from_ndarray, FRAMES), None]:
            container.mux(stream.encode(frame))


@pytest.mark.parametrize("suffix", ["mp4", "gif", "webm"])
def test_chosen_frames_come_back_in_the_order_asked(tmp_path, suffix):
    path = tmp_path / f"clip.{suffix}"
    write_webm(path) if suffix == "webm" else write_video(path, FRAMES, 10)
    for source in (path, str(path), path.read_bytes()):
        assert video_info(source) == (12, 10, 32, 48)
        assert distance(read_frames(source, [11, 0, 5, 5]), FRAMES[[11, 0, 5, 5]]) < 4
    assert read_frames(path, [1], lambda frame: frame[:4, :6]).shape == (1, 4, 6, 3)


def test_a_phones_rotation_is_undone(tmp_path):
    write_video(tmp_path / "clip.mp4", FRAMES, 10)
    data = bytearray((tmp_path / "clip.mp4").read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)  # A quarter turn clockwise.
    assert video_info(bytes(data))[2:] == (48, 32)
    assert distance(read_frames(bytes(data), [3])[0], np.rot90(FRAMES[3], -1)) < 4


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("clip.mp4", FRAMES, 10)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    with av.open("list.mp4") as unguarded:
        assert next(unguarded.decode(video=0)).width == 48
    with pytest.raises(InputError, match="no MP4, WebM or GIF"):
        video_info("list.mp4")


def test_faults_and_limits_are_named(tmp_path, monkeypatch):
    write_video(path := tmp_path / "clip.mp4", FRAMES, 10)
    with pytest.raises(InputError, match=r"Cannot read .*absent.mp4: No such file"):
        video_info(tmp_path / "absent.mp4")
    for damaged in (b"", b"no video at all", path.read_bytes()[:300]):
        with pytest.raises(InputError, match="damaged"):
            video_info(damaged)
    with pytest.raises(InputError, match="ends before frame 12"):
        read_frames(path, [0, 12])
    with pytest.raises(InputError, match=r"\.mp4 or \.gif"):
        write_video(tmp_path / "clip.avi", FRAMES, 10)
    for limit, value in {"MAX_FRAME_PIXELS": 1500, "MAX_FRAMES": 11, "MAX_READ_BYTES": 9000}.items():
        with monkeypatch.context() as patch, pytest.raises(InputError, match="the limit of"):
            patch.setattr(video_files, limit, value)
            read_frames(path, range(video_info(path).frames))
