"""Defines Qwen3-Omni's thinker: Qwen3-MoE with Qwen3-VL's vision tower and an audio tower. The talker is left out."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import ACTIVATIONS
from maxdeck.engine.layers.multimodal.encoder import EncoderShape, hf_linear, hf_norm
from maxdeck.engine.layers.multimodal.spectrogram import Spectrogram
from maxdeck.engine.layers.multimodal.towers import SEGMENTS, Clip, MediaItem, Picture, Sound
from maxdeck.engine.layers.norm import Norm
from maxdeck.engine.models import qwen3_moe, qwen3_vl, whisper
from maxdeck.engine.models.common.family import MediaFamily
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table, Under

_CHUNK = 100  # The spectrogram frames in a unit.
_DOWNSAMPLING = 8  # The frames that the three strided convolutions turn into one token.


@dataclass(frozen=True)
class TimedVisionShape(qwen3_vl.VisionShape):
    """Describes a vision tower in which a video's time is a RoPE coordinate, where Qwen3-VL writes it as text.

    The bounds on pixels apply to each frame.
    """

    ticks: float = 25  # The increase of that coordinate per second.

    def prepare(self, raw: Picture | Clip, most_tokens: int | None) -> MediaItem:
        """Preprocesses an image as Qwen3-VL does, or a video as one run of placeholders with time coordinates."""
        if isinstance(raw, Picture):
            return super().prepare(raw, most_tokens)
        fps, min_frames, max_frames = self.sampling
        cell = self.cell
        count = min(
            max(raw.frames / raw.fps * fps, min_frames),
            max_frames,
            raw.frames,
            (most_tokens or max_frames) * self.frames,
        )
        groups = max(1, int(count // self.frames))
        indices = np.arange(groups * self.frames) * raw.frames // (groups * self.frames)
        rows, columns = self.videos.grid(1, raw.height, raw.width, cell, (most_tokens or math.inf) * cell**2 / groups)
        fit = partial(self.videos.pixels.resized, height=rows * cell, width=columns * cell)
        item = self.item(raw.read(indices.tolist(), fit), self.videos, [""] * groups)
        offsets = np.indices((groups, rows, columns)).reshape(3, -1).T * [self.ticks * self.frames / fps, 1, 1]
        return item._replace(pieces=[self.brackets[0], *[item.token] * item.units, self.brackets[1]], offsets=offsets)


@dataclass(frozen=True)
class AudioShape:
    """Describes the audio tower. Its unit is one second, which is convolved separately from the others.

    Attention stays within windows of a few units.
    """

    encoder: EncoderShape
    spectrogram: Spectrogram
    channels: int
    window: int  # The attention window, in units.
    out_width: int
    token_ids: tuple[int, int, int]  # The start-of-audio, placeholder and end-of-audio tokens.
    kinds: ClassVar = ("audio",)
    unit_tokens: ClassVar = -(-_CHUNK // _DOWNSAMPLING)
    unit_positions: ClassVar = unit_tokens

    def blank(self) -> dict[str, np.ndarray]:
        """Returns the inputs of one silent unit."""
        return {"frames": np.zeros((_CHUNK, self.spectrogram.bins), np.float32), "sizes": np.zeros(2, np.int32)}

    def prepare(self, raw: Sound, most_tokens: int | None) -> MediaItem:
        """Converts a sound to a spectrogram, cut into units.

        `sizes` holds each unit's real frames, and the frames that are convolved. The second includes the last unit's
        padding, except in a sound of under a second.
        """
        frames = self.spectrogram(raw.read(self.spectrogram.rate))
        units = np.pad(frames, ((0, -len(frames) % _CHUNK), (0, 0))).reshape(-1, _CHUNK, frames.shape[1])
        real_frames = np.minimum(len(frames) - _CHUNK * np.arange(len(units)), _CHUNK)
        sizes = np.stack([real_frames, np.full_like(real_frames, real_frames[0])], 1).astype(np.int32)
        arrays = {"frames": units, "sizes": sizes, SEGMENTS: 1 + np.arange(len(units), dtype=np.int32) // self.window}
        start, token, end = self.token_ids
        return MediaItem(arrays, [start, *[token] * int(np.ceil(real_frames / _DOWNSAMPLING).sum()), end], token)

    def make(self, build: Build) -> "Audio":
        """Creates the tower, without values."""
        return Audio(self, build)


class Audio(nnx.Module):
    """Encodes spectrogram frames with three convolutions and a transformer, and projects them to the text's width."""

    def __init__(self, shape: AudioShape, build: Build) -> None:
        self.shape = shape
        self.dtype = build.dtype
        norm = shape.encoder.layer.norm
        channels = shape.channels
        self.convolutions = nnx.List(
            [
                Linear({"bin": 3, "tap": 3, "channel": n}, {"filter": channels}, build, bias=True)
                for n in (1, *[channels] * 2)
            ]
        )
        bands = -(-shape.spectrogram.bins // _DOWNSAMPLING)
        self.patches = Linear({"channel": channels, "bin": bands}, {"embed": norm.size}, build)
        self.layers = shape.encoder.make(build)
        self.final_norm = Norm(norm, build)
        self.projector = nnx.Dict(
            up=Linear({"embed": norm.size}, {"mlp": norm.size}, build, bias=True),
            down=Linear({"mlp": norm.size}, {"embed": shape.out_width}, build, bias=True),
        )

    def __call__(self, inputs: dict[str, Array]) -> Array:
        shape = self.shape
        frames = inputs["frames"]
        rows = len(inputs["frames"])
        x = frames.reshape(-1, *frames.shape[2:], 1).astype(self.dtype)
        real_frames, reach = inputs["sizes"].reshape(-1, 2).T
        for linear in self.convolutions:
            x *= (np.arange(x.shape[1]) < reach[:, None])[..., None, None]
            x = jax.lax.conv_general_dilated(
                x, linear.matrix(), (2, 2), [(1, 1)] * 2, dimension_numbers=("NWHC", "HWIO", "NWHC")
            )
            x = whisper.gelu(x + linear.bias[...].astype(x.dtype))  # type: ignore[index]
            reach = (reach + 1) // 2
        position_embeddings = np.tile(
            whisper.sinusoids(shape.unit_tokens, self.final_norm.shape.size), (frames.shape[1], 1)
        )
        x = self.patches(x.reshape(rows, -1, *x.shape[2:]).mT) + position_embeddings.astype(self.dtype)
        is_real = (_DOWNSAMPLING * np.arange(shape.unit_tokens) < real_frames[:, None]).reshape(rows, -1)
        (x,) = shape.encoder.run(self.layers, x, jnp.repeat(inputs[SEGMENTS], shape.unit_tokens, 1) * is_real)
        activate = ACTIVATIONS[shape.encoder.layer.mlp.activation]
        return self.projector.down(activate(self.projector.up(self.final_norm(x))))[None]


def read(hf: HfConfig, text: DecoderShape) -> DecoderShape:
    """Adds the vision tower to the text model's shape, and the audio tower if the config has one."""
    text = qwen3_vl.read(hf, text)
    processor = hf.part("processor")
    audio = hf.part("audio_config")
    base_vision = text.towers[0][1]
    assert isinstance(base_vision, qwen3_vl.VisionShape)
    videos = qwen3_vl.Sizing.read(  # The processor's own bounds override those of its video processor.
        processor.part("videos_kwargs"), base_vision.videos.token, base_vision.videos.pixels, 128 * 32**2, 768 * 32**2
    )
    vision = replace(
        TimedVisionShape(**vars(base_vision)), videos=videos, ticks=hf.get("position_id_per_seconds", 25.0)
    )
    if not audio.values:
        return replace(text, towers=(("vision", vision),))
    audio.require("n_window", _CHUNK // 2)
    output_dim = audio.get("output_dim", 3584)
    if output_dim != text.norm.size:
        raise InputError(
            f"The audio tower has output_dim={output_dim}, but the text model's width is {text.norm.size}."
        )
    start = hf.get("audio_start_token_id", 151647)
    audio_tower = AudioShape(
        whisper.read_layers(audio, key_bias=True),
        Spectrogram.read(processor.part("feature_extractor"), audio.size("num_mel_bins", 128)),
        audio.size("downsample_hidden_size", 480),
        max(1, audio.get("n_window_infer", 800) // _CHUNK),
        output_dim,
        (start, hf.get("audio_token_id", 151646), hf.get("audio_end_token_id", start + 1)),
    )
    return replace(text, towers=(("vision", vision), ("audio", audio_tower)))


def _merger(ours: str, theirs: str) -> Under:
    return Under(ours, theirs, hf_norm("norm", "ln_q"), hf_linear("{up,down}", "mlp.{0,2}"))


HF_WEIGHTS = Table(
    Under(
        "towers.vision",
        "model.visual",
        *qwen3_vl.HF_ENCODER,
        _merger("projector.last", "merger"),
        _merger("projector.taps.{n}", "merger_list.{n}"),
    ),
    Under(
        "towers.audio",
        "model.audio_tower",
        hf_linear("convolutions.{0,1,2}", "conv2d{1,2,3}", "filter channel bin tap -> bin tap channel filter"),
        Row("patches.kernel", "conv_out.weight", "embed (channel bin) -> channel bin embed"),
        whisper.HF_LAYERS,
        hf_norm("final_norm", "ln_post"),
        hf_linear("projector.{up,down}", "proj{1,2}"),
    ),
)
SPELLINGS = (
    (r"^(talker|code2wav)\..*|^thinker\.", ""),
    (r"^(audio_tower|visual)\.", r"model.\g<0>"),
    (r"^model\.(?=layers|embed_|norm)", "model.language_model."),
)
FAMILY = MediaFamily("qwen3_omni_moe_thinker", qwen3_moe.FAMILY, read, HF_WEIGHTS, SPELLINGS)
