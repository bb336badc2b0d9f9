"""Runs `maxdeck generate` for a video model."""

from typing import TYPE_CHECKING

import typer

from maxdeck.cli.output import print_json, say
from maxdeck.cli.waiting import counted
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config

_USED_PARAMETERS = ("model", "overrides", "prompt", "output", "seed", "as_json")


def generate_video(
    context: typer.Context, config: "Config", prompt: str | None, output: str | None, seed: int, as_json: bool
) -> None:
    """Generates a video from a prompt and writes it, with a notice for flags that only apply to text."""
    from maxdeck.engine.data.media.video_files import require_writable, write_video
    from maxdeck.engine.parallel.devices import open_devices

    if not config.is_video:
        raise InputError(
            f"--output is for video models, and {config.model.load_parameters_path} is not one. Remove it."
        )
    if prompt is None or not output:
        raise InputError('This model makes videos. Give it --prompt "A cat." and --output clip.mp4, or clip.gif.')
    require_writable(output)
    others = (
        flag for flag in context.command.params if flag.name not in _USED_PARAMETERS and flag.name in context.params
    )
    if unused := [
        flag.opts[0] for flag in others if (context.params[str(flag.name)] or None) != (flag.default or None)
    ]:
        notice(f"These flags have no effect on a video model: {some(unused)}.")
    with counted("opening") as show:
        devices = open_devices(config.hardware)
        from maxdeck.engine.infer.loading import matmul_precision
        from maxdeck.engine.infer.video import VideoMaker

        maker = VideoMaker(config, devices)
        with matmul_precision(config):
            (frames,) = maker.frames(prompt, maker.noise(seed), show)
    fps = maker.video.video_fps
    write_video(output, frames, fps)
    count, height, width, _ = frames.shape
    if as_json:
        print_json({"path": output, "frames": count, "height": height, "width": width, "fps": fps})
    else:
        say(f"Wrote {output}: {count} frames of {width} x {height}, at {fps:g} frames per second.")
