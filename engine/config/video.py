"""Declares the keys of video diffusion, with its presets and the sizes that follow from both."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field

from maxdeck import templates
from maxdeck.engine.config.fields import Amount, BelowOne, Count, Positive, Section, Tag, key
from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.errors import InputError

# A run's own values of these stand when it is sampled.
TRAINED_KEYS = {"video_frames", "video_height", "video_width", "video_fps", "max_caption_length", "flow_shift"}
SAMPLING_KEYS = (
    *TRAINED_KEYS,
    "encoders_path",
    "video_sampler",
    "num_inference_steps",
    "guidance_scale",
    "negative_prompt",
)
Side = Annotated[Count, Field(le=4096)]


class VideoConfig(Section):
    """Holds a clip's size, the data's columns, and the settings of flow matching and of sampling."""

    defines_result = True

    video_frames: Side = key(81, "Frames in a clip. For Wan, one more than a multiple of 4.")
    video_height: Side = key(480, "A clip's height in pixels. For Wan, a multiple of 16.")
    video_width: Side = key(832, "A clip's width in pixels. For Wan, a multiple of 16.")
    video_fps: Annotated[float, Field(ge=0.1, le=240)] = key(16.0, "The rate at which frames are taken, and written.")
    video_column: str = key("video", "The field with each video's path, which may be relative to the data file.")
    caption_column: str = key("caption", "The field with each caption.")
    max_caption_length: Side = key(512, "Captions are cut, or padded, to this many tokens.")
    caption_dropout: BelowOne = key(
        0.1, "The share of clips that are trained with an empty caption, for classifier-free guidance."
    )
    encoders_path: str = key(
        "", "The pipeline whose VAE, text encoder and tokenizer are used, if not the MODEL's own.", Tag.INPUT
    )
    timestep_sampling: Literal["logit_normal", "uniform"] = key("logit_normal", "How training draws noise levels.")
    flow_shift: Positive | None = key(
        None,
        "The shift of the noise schedule, in training and sampling. Above 1 it favours high noise. Auto: the "
        "scheduler's.",
    )
    video_sampler: Literal["unipc", "euler"] | None = key(
        None, "The ODE solver. Auto: that of the pipeline's scheduler."
    )
    num_inference_steps: Annotated[Count, Field(le=1000)] = key(50, "The solver's steps.")
    guidance_scale: Amount = key(
        5.0, "The scale of classifier-free guidance, away from negative_prompt; 1 turns it off."
    )
    negative_prompt: str = key("", "What the video should not show.")

    def latent_sides(self, architecture: Mapping[str, Any]) -> tuple[int, int, int]:
        """Returns the frames, rows and columns of a clip's latents, or refuses a size that the VAE cannot take."""
        halvings, patch = _compression(architecture)
        time = 2 ** sum(halvings)
        space = 2 ** len(halvings)
        sides = (self.video_frames - 1) / time + 1, self.video_height / space, self.video_width / space
        for name, side, size, scale in zip(
            ("frames", "height", "width"), sides, patch, (time, space, space), strict=True
        ):
            if side % size:
                given = getattr(self, f"video_{name}")
                step = size * scale
                above = given + round(-side % size * scale)
                raise InputError(
                    f"video_{name}={given} does not suit this model. Take {above}, or steps of {step} from there."
                )
        return int(sides[0]), int(sides[1]), int(sides[2])

    def tokens(self, architecture: Mapping[str, Any]) -> int:
        """Returns the latent patches in a clip, which are the transformer's sequence."""
        return math.prod(self.latent_sides(architecture)) // math.prod(_compression(architecture)[1])


def _compression(architecture: Mapping[str, Any]) -> tuple[list[bool], list[int]]:
    """Returns whether each of the VAE's spatial downsamplings is also temporal, and the transformer's patch size."""
    match architecture.get("vae"), architecture.get("patch_size", [1, 2, 2]):
        case {"temperal_downsample": [*halvings]}, [int(), int(), int()] as patch if min(patch) > 0:
            return [*map(bool, halvings)], patch
    raise InputError("The model's config should have a list in vae.temperal_downsample, and three sizes in patch_size.")


@cache
def _shapes() -> dict[str, Any]:
    return parse_yaml((templates.FOLDER / "video.yml").read_text(), "video.yml")


def video_presets() -> dict[str, dict[str, Any]]:
    """Returns the architecture of each video preset, by name."""
    return {name: _shapes()["default"] | sizes for name, sizes in _shapes()["presets"].items()}


def tiny_pipeline() -> dict[str, Any]:
    """Returns a tiny video architecture, for tests and suites."""
    return _shapes()["default"] | _shapes()["tiny"]
