"""Defines Gemma 4's tower for images and video. A picture keeps its aspect ratio, and is scaled to a token budget."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.block import HF_NORMS_AROUND, LayerShape, ModuleShape
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import TRANSPOSED, MlpShape
from maxdeck.engine.layers.multimodal.encoder import EncoderShape, hf_linear
from maxdeck.engine.layers.multimodal.image_processing import BICUBIC, PixelProcessor, blank_pixels, normalized
from maxdeck.engine.layers.multimodal.towers import SEGMENTS, Clip, MediaItem, Picture
from maxdeck.engine.layers.norm import NormShape, rms_normalized
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.models import gemma4
from maxdeck.engine.models.common.family import MediaFamily
from maxdeck.engine.notices import notice
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Table, Under


class AxialRotary(Rotary):
    """Applies 2D RoPE, in which each half of a head is rotated like a whole head, by one of two coordinates."""

    def __call__(self, x: Array, positions: Array) -> Array:
        halves = enumerate(jnp.split(x, 2, -1))
        return jnp.concatenate([Rotary.__call__(self, half, positions[..., n]) for n, half in halves], -1)


class ClippedLinear(Linear):
    """Clips a projection's input and output to stored bounds, as the small models were trained."""

    def __init__(self, plain: Linear) -> None:
        super().__init__(*plain.sides, plain.build, name=plain.name)
        self.input_min = plain.build.buffer(-math.inf)
        self.input_max = plain.build.buffer(math.inf)
        self.output_min = plain.build.buffer(-math.inf)
        self.output_max = plain.build.buffer(math.inf)

    def __call__(self, x: Array) -> Array:
        def clipped(x: Array, *bounds: Any) -> Array:
            return jnp.clip(x, *(bound[...].astype(x.dtype) for bound in bounds))

        return clipped(super().__call__(clipped(x, self.input_min, self.input_max)), self.output_min, self.output_max)


@dataclass(frozen=True)
class Clipped:
    """Wraps the shape of an attention or MLP, so that all of its projections are clipped."""

    part: ModuleShape

    def make(self, build: Build) -> Any:
        """Creates the module, and replaces each `Linear` in it by a `ClippedLinear`."""
        module = self.part.make(build)
        for name, plain in [(name, x) for name, x in vars(module).items() if isinstance(x, Linear)]:
            setattr(module, name, ClippedLinear(plain))
        return module


class Budget(NamedTuple):
    """Holds the placeholder token, the token budget and the pixel settings, for images or for videos."""

    token: int
    tokens: int  # The budget per image or frame.
    pixels: PixelProcessor

    @staticmethod
    def read(processor: HfConfig, token: int, tokens: int) -> "Budget":
        """Reads a processor's config. `tokens` is the default budget."""
        return Budget(
            token, max(1, processor.get("max_soft_tokens", tokens)), PixelProcessor.read(processor, BICUBIC, 0, 1)
        )


@dataclass(frozen=True)
class Gemma4VisionShape:
    """Describes the vision tower. Its unit is one token, which is the mean of `pool` x `pool` patches."""

    encoder: EncoderShape
    patch: int
    pool: int
    positions: int  # The size of the position table along each side.
    standardizes: bool
    out_width: int
    brackets: tuple[int, int]  # The tokens before and after a picture.
    images: Budget
    videos: Budget
    max_frames: int
    kinds: ClassVar = ("image", "video")
    unit_tokens: ClassVar = 1

    @property
    def unit_positions(self) -> int:
        """Returns the number of patches per token."""
        return self.pool**2

    def blank(self) -> dict[str, np.ndarray]:
        """Returns the inputs of one blank token."""
        return blank_pixels(self.pool**2, self.patch, self.patch) | {"cells": np.zeros(2, np.int32)}

    def _fitted(self, picture: np.ndarray, pixels: PixelProcessor, tokens: int) -> np.ndarray:
        height, width, _ = picture.shape
        cell = self.pool * self.patch
        scale = math.sqrt(tokens * cell**2 / (height * width))
        rows, columns = (min(max(1, int(scale * side / cell)), tokens) for side in (height, width))
        return pixels.resized(picture, rows * cell, columns * cell)

    def prepare(self, raw: Picture | Clip, most_tokens: int | None) -> MediaItem:
        """Resizes an image, or evenly sampled frames with their timestamps, and cuts them into patches."""
        budget = self.images if isinstance(raw, Picture) else self.videos
        labels = [""]
        tokens = min(budget.tokens, most_tokens or budget.tokens)
        fit = partial(self._fitted, pixels=budget.pixels, tokens=tokens)
        if isinstance(raw, Picture):
            frames = fit(raw.pixels)[None]
        else:
            count = min(self.max_frames, raw.frames, most_tokens // tokens if most_tokens else raw.frames)
            indices = [n * raw.frames // count for n in range(count)]
            frames = raw.read(indices, fit)
            times = (divmod(int(index / raw.fps), 60) for index in indices)
            labels = [f"{minutes:02}:{seconds:02} " for minutes, seconds in times]
            labels[1:] = [f" {label}" for label in labels[1:]]
        pool = self.pool
        patch = self.patch
        rows, columns = (x // (self.pool * self.patch) for x in frames.shape[1:3])
        cut = frames.reshape(-1, rows, pool, patch, columns, pool, patch, 3).transpose(0, 1, 4, 2, 5, 3, 6, 7)
        coordinates = np.indices((len(frames), rows, columns), np.int32).reshape(3, -1).T
        arrays = budget.pixels.arrays(cut.reshape(-1, pool**2, patch, patch, 3))
        picture = [self.brackets[0], *[budget.token] * (rows * columns), self.brackets[1]]
        pieces: list[Any] = [piece for label in labels for piece in [label, *picture]]
        return MediaItem(
            arrays | {"cells": coordinates[:, 1:], SEGMENTS: coordinates[:, 0] + 1},
            pieces,
            budget.token,
            is_two_way=True,
        )

    def make(self, build: Build) -> "Gemma4Vision":
        """Creates the tower, without values."""
        return Gemma4Vision(self, build)


class Gemma4Vision(nnx.Module):
    """Encodes patches with a ViT, average-pools them, and projects them to the text model's width."""

    def __init__(self, shape: Gemma4VisionShape, build: Build) -> None:
        self.shape = shape
        self.dtype = build.dtype
        width = shape.encoder.layer.norm.size
        self.patches = Linear({"row": shape.patch, "column": shape.patch, "channel": 3}, {"embed": width}, build)
        self.positions = build.weight("embedding", None, axis=2, positions=shape.positions, embed=width)
        self.layers = shape.encoder.make(build)
        self.shift = build.buffer(0.0, norm=width) if shape.standardizes else None
        self.gain = build.buffer(1.0, norm=width) if shape.standardizes else None
        self.projector = Linear({"pooled": width}, {"embed": shape.out_width}, build)

    def __call__(self, inputs: dict[str, Array]) -> Array:
        pool = self.shape.pool
        norm = self.shape.encoder.layer.norm
        pixels = 2 * normalized(inputs, "float32") - 1
        within = np.indices((pool, pool)).reshape(2, -1).T
        coordinates = (inputs["cells"][:, :, None] * pool + within).reshape(len(pixels), -1, 2)[
            ..., ::-1
        ]  # Column, row.
        x = self.patches(pixels.reshape(len(pixels), -1, *pixels.shape[3:]).astype(self.dtype))
        x += self.positions[...][np.arange(2), coordinates].sum(2).astype(self.dtype)
        (x,) = self.shape.encoder.run(self.layers, x, jnp.repeat(inputs[SEGMENTS], pool**2, 1), coordinates)
        x = x.reshape(len(x), -1, pool**2, norm.size).mean(2, jnp.float32) * norm.size**0.5
        if self.shift is not None and self.gain is not None:
            x = (x - self.shift[...]) * self.gain[...]
        return self.projector(rms_normalized(x, norm.epsilon).astype(self.dtype))[None]


def read_layer(vision: HfConfig) -> LayerShape:
    """Reads the shape of one layer of the vision tower."""
    vision.assume(hidden_size=768, intermediate_size=3072, num_attention_heads=12, num_key_value_heads=12, head_dim=64)
    vision.require("attention_bias", False)
    norm = NormShape.read(vision)
    dim = vision.get("head_dim")
    half = Rotary.of(dim // 2, vision.part("rope_parameters").get("rope_theta", 100.0), {})
    rotary = AxialRotary(half.base, half.frequencies, axes=(0, 1))
    attention = AttentionShape.read(vision, scale=1.0, rotary=rotary, is_causal=False)
    parts: Any = (
        attention.with_head_norm(norm, value_norm=replace(norm, size=dim, learned=False)),
        MlpShape.read(vision, activation=vision.get("hidden_activation", "gelu_pytorch_tanh")),
    )
    mixer, mlp = map(Clipped, parts) if vision.get("use_clipped_linears", False) else parts
    return LayerShape(mixer, mlp, norm, norms_after=True)


def read(hf: HfConfig, text: DecoderShape) -> DecoderShape:
    """Adds the vision tower to the text model's shape. An audio tower is left out, with a notice."""
    vision = hf.part("vision_config")
    processor = hf.part("processor")
    images = processor.part("image_processor")
    videos = processor.part("video_processor")
    if hf.get("audio_config", {}):
        notice("Gemma 4's audio tower is not supported, and is left out.")
        hf.settle(audio_config=None)
    sizes = {"patch_size": vision.size("patch_size", 16), "pooling_kernel_size": vision.size("pooling_kernel_size", 3)}
    for name, size in sizes.items():
        images.require(name, size)
        videos.require(name, size)
    tower = Gemma4VisionShape(
        EncoderShape(read_layer(vision), vision.size("num_hidden_layers", 16)),
        sizes["patch_size"],
        sizes["pooling_kernel_size"],
        vision.size("position_embedding_size", 10240),
        vision.get("standardize", False),
        text.norm.size,
        (hf.get("boi_token_id", 255999), hf.get("eoi_token_id", 258882)),
        Budget.read(images, hf.get("image_token_id", 258880), 280),
        Budget.read(videos, hf.get("video_token_id", 258884), 70),
        max(1, videos.get("num_frames", 32)),
    )
    inputs = text.layer_inputs and replace(text.layer_inputs, placeholders=(tower.images.token, tower.videos.token))
    return replace(text, layer_inputs=inputs, towers=(("vision", tower),))


def _clipped(ours: str, theirs: str, axes: str = TRANSPOSED) -> Under:
    bounds = "{input_min,input_max,output_min,output_max}"
    return Under(ours, theirs, Row("kernel", "linear.weight", axes), Row(bounds, bounds))


HF_WEIGHTS = Table(
    Under(
        "towers.vision",
        "model.vision_tower",
        hf_linear("patches", "patch_embedder.input_proj", "embed (row column channel) -> row column channel embed"),
        Row("{positions,shift,gain}", "{patch_embedder.position_embedding_table,std_bias,std_scale}"),
        Under(
            "layers.{n}",
            "encoder.layers.{n}",
            *(_clipped(f"attention.{name}", f"self_attn.{name}_proj", TO_HEADS) for name in "qkv"),
            _clipped("attention.out", "self_attn.o_proj", FROM_HEADS),
            *(_clipped(f"mlp.{name}", f"mlp.{name}_proj") for name in ("gate", "up", "down")),
            Row("attention.{q,k}_norm.scale", "self_attn.{q,k}_norm.weight"),
            HF_NORMS_AROUND,
        ),
    ),
    hf_linear("towers.vision.projector", "model.embed_vision.embedding_projection"),
)
FAMILY = MediaFamily("gemma4", gemma4.FAMILY, read, HF_WEIGHTS, ((r"^model\.(audio_tower|embed_audio)\..*", ""),))
