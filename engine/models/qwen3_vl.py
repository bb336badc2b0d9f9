"""Defines the vision tower of Qwen3-VL, Qwen3.5 and Cosmos 3 Reasoner, for images and video.

Pictures keep their aspect ratio. The text model uses multimodal RoPE (MRoPE), with coordinates for time, row and
column. Some of the tower's inner layers feed the text model's first layers (DeepStack).
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.block import hf_layers
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.head import Embedding
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import ACTIVATIONS
from maxdeck.engine.layers.moe.experts import HF_TRANSPOSED_EXPERTS, ExpertsShape, hf_fused_experts
from maxdeck.engine.layers.multimodal.encoder import EncoderShape, hf_linear, hf_norm, plain_layer
from maxdeck.engine.layers.multimodal.image_processing import BICUBIC, PixelProcessor, blank_pixels, normalized
from maxdeck.engine.layers.multimodal.towers import SEGMENTS, Clip, MediaItem, Picture
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.models import qwen3, qwen3_5, qwen3_moe
from maxdeck.engine.models.common.family import MediaFamily, with_attention
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, Row, Table, Under

_MAX_ASPECT_RATIO = 200
_CLIP_MEAN_AND_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Sizing:
    """Describes how an image or a video is resized. `least` and `most` bound the pixels of all its frames together."""

    token: int
    pixels: PixelProcessor
    least: int
    most: int

    @staticmethod
    def read(processor: HfConfig, token: int, pixels: PixelProcessor, least: int, most: int) -> "Sizing":
        """Reads a processor's config. `least` and `most` are the defaults."""
        size = processor.part("size")
        least = size.get("shortest_edge", least)
        most = size.get("longest_edge", most)
        return Sizing(token, pixels, processor.get("min_pixels", least), processor.get("max_pixels", most))

    def grid(self, frames: int, height: int, width: int, cell: int, limit: float) -> tuple[int, int]:
        """Returns the rows and columns of cells nearest to the given size, within the bounds and a further `limit`."""
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise ValueError(
                f"it is {width} x {height}, and one side may be {_MAX_ASPECT_RATIO} times the other. Crop it"
            )
        most = min(self.most, limit)
        least = min(self.least, most)
        rows, columns = (round(x / cell) for x in (height, width))
        if frames * rows * columns * cell**2 < least:
            growth = math.sqrt(least / (frames * height * width))
            rows, columns = (math.ceil(x * growth / cell) for x in (height, width))
            most = limit  # Rounding up may pass the processor's own bound.
        if frames * rows * columns * cell**2 > most:
            excess = math.sqrt(frames * height * width / most)
            rows, columns = (max(1, math.floor(x / excess / cell)) for x in (height, width))
        return rows, columns


@dataclass(frozen=True)
class VisionShape:
    """Describes the vision tower. Its unit is one token: `merge` x `merge` patches, over `frames` frames."""

    encoder: EncoderShape
    patch: int
    frames: int
    merge: int
    table_side: int  # The side of the learned position table, which is interpolated over each picture.
    out_width: int
    brackets: tuple[int, int]  # The tokens around a picture.
    images: Sizing
    videos: Sizing
    sampling: tuple[float, int, int]  # Frames per second, and the minimum and maximum number of frames.
    kinds: ClassVar = ("image", "video")
    unit_tokens: ClassVar = 1

    @property
    def unit_positions(self) -> int:
        """Returns the number of patches per token."""
        return self.merge**2

    @property
    def cell(self) -> int:
        """Returns the side of a token's square, in pixels."""
        return self.merge * self.patch

    def blank(self) -> dict[str, np.ndarray]:
        """Returns the inputs of one blank token."""
        coordinates = {name: np.zeros(2, np.int32) for name in ("cells", "grids")}
        return blank_pixels(self.merge**2, self.frames, self.patch, self.patch) | coordinates

    def prepare(self, raw: Picture | Clip, most_tokens: int | None) -> MediaItem:
        """Resizes an image, or samples and resizes a video's frames, which get timestamps as text."""
        limit = (most_tokens or math.inf) * self.cell**2
        cell = self.cell
        if isinstance(raw, Picture):
            height, width, _ = raw.pixels.shape
            rows, columns = self.images.grid(1, height, width, cell, limit)
            still = self.images.pixels.resized(raw.pixels, rows * cell, columns * cell)
            return self.item(np.stack([still] * self.frames), self.images, [""])
        fps, least, most = self.sampling
        most = min(most, (most_tokens or most) * self.frames)
        count = min(max(int(raw.frames / raw.fps * fps), least), most, raw.frames)
        indices = np.pad(np.linspace(0, raw.frames - 1, count).round().astype(int), (0, -count % self.frames), "edge")
        growth = max(1, cell / min(raw.height, raw.width))
        size = int(raw.height * growth), int(raw.width * growth)
        rows, columns = self.videos.grid(len(indices), *size, cell, limit * self.frames)
        fit = partial(self.videos.pixels.resized, height=rows * cell, width=columns * cell)
        seconds = (indices / raw.fps).reshape(-1, self.frames)[:, [0, -1]].mean(1)
        return self.item(raw.read(indices.tolist(), fit), self.videos, [f"<{x:.1f} seconds>" for x in seconds])

    def item(self, frames: np.ndarray, sizing: Sizing, labels: list[str]) -> MediaItem:
        """Cuts `frames` into units. Each label precedes the tokens of one temporal group of frames."""
        merge = self.merge
        patch = self.patch
        grid = (frames.shape[1] // self.cell, frames.shape[2] // self.cell)
        cut = frames.reshape(len(labels), self.frames, grid[0], merge, patch, grid[1], merge, patch, 3)
        units = cut.transpose(0, 2, 5, 3, 6, 1, 4, 7, 8).reshape(-1, merge**2, self.frames, patch, patch, 3)
        coordinates = np.indices((len(labels), *grid), np.int32).reshape(3, -1).T
        where = {
            "cells": coordinates[:, 1:],
            "grids": np.full((len(units), 2), grid, np.int32),
            SEGMENTS: coordinates[:, 0] + 1,
        }
        picture = [self.brackets[0], *[sizing.token] * math.prod(grid), self.brackets[1]]
        pieces = [piece for label in labels for piece in [label, *picture]]
        return MediaItem(sizing.pixels.arrays(units) | where, pieces, sizing.token, coordinates * [0, 1, 1])  # type: ignore[arg-type]

    def make(self, build: Build) -> "Vision":
        """Creates the tower, without values."""
        return Vision(self, build)


class Merger(nnx.Module):
    """Merges a unit's patches into one token of the text model's width."""

    def __init__(self, shape: VisionShape, build: Build, *, norms_together: bool) -> None:
        norm = shape.encoder.layer.norm
        self.joined = norm.size * shape.merge**2
        self.norm = Norm(replace(norm, size=self.joined) if norms_together else norm, build)
        self.up = Linear({"embed": self.joined}, {"mlp": self.joined}, build, bias=True)
        self.down = Linear({"mlp": self.joined}, {"embed": shape.out_width}, build, bias=True)

    def __call__(self, x: Array) -> Array:
        x = self.norm(x.reshape(len(x), -1, self.norm.shape.size)).reshape(len(x), -1, self.joined)
        return self.down(ACTIVATIONS["gelu"](self.up(x)))


class Vision(nnx.Module):
    """Encodes patches with a ViT, and returns the merged output of its last layer and of each DeepStack layer."""

    def __init__(self, shape: VisionShape, build: Build) -> None:
        self.shape = shape
        self.dtype = build.dtype
        width = shape.encoder.layer.norm.size
        patch = {"frame": shape.frames, "row": shape.patch, "column": shape.patch, "channel": 3}
        self.patches = Linear(patch, {"embed": width}, build, bias=True)
        self.positions = Embedding("positions", shape.table_side**2, width, build)
        self.layers = shape.encoder.make(build)
        self.projector: Any = nnx.Dict(
            last=Merger(shape, build, norms_together=False),
            taps=nnx.List([Merger(shape, build, norms_together=True) for _ in shape.encoder.taps]),
        )

    def __call__(self, inputs: dict[str, Array]) -> Array:
        merge = self.shape.merge
        pixels = normalized(inputs, self.dtype)
        within = np.indices((merge, merge)).reshape(2, -1).T
        coordinates = (inputs["cells"][:, :, None] * merge + within).reshape(len(pixels), -1, 2)  # Row, column.
        grids, segments = (jnp.repeat(inputs[name], merge**2, 1) for name in ("grids", SEGMENTS))
        x = self.patches(pixels.reshape(len(pixels), -1, *pixels.shape[3:])) + self._interpolated_positions(
            coordinates, grids * merge
        )
        outputs = self.shape.encoder.run(self.layers, x, segments, coordinates)
        mergers = [self.projector.last, *self.projector.taps]
        return jnp.stack([f(x) for f, x in zip(mergers, outputs, strict=True)])

    def _interpolated_positions(self, coordinates: Array, sizes: Array) -> Array:
        """Interpolates the position table bilinearly, with its corners aligned to the picture's."""
        side = self.shape.table_side
        exact = coordinates * (side - 1) / jnp.maximum(sizes - 1, 1)

        def share(corner: tuple[int, ...]) -> Array:
            near = jnp.floor(exact).astype(int) + np.array(corner)
            weight = (1 - jnp.abs(exact - near)).prod(-1, keepdims=True)
            return weight * self.positions((jnp.minimum(near, side - 1) * np.array([side, 1])).sum(-1))

        return jnp.stack([share(corner) for corner in np.ndindex(2, 2)]).sum(0).astype(self.dtype)


def read_tower(hf: HfConfig, out_width: int, first_token: int, taps: list[int]) -> VisionShape:
    """Reads the vision tower. `first_token` and `taps` are the family's defaults."""
    vision = hf.part("vision_config")
    processor = hf.part("processor")
    images = processor.part("image_processor")
    videos = processor.part("video_processor")
    vision.require("in_channels", 3)
    stated = vision.get("out_hidden_size", 3584)
    if stated != out_width:
        raise InputError(f"The vision tower has out_hidden_size={stated}, but the text model's width is {out_width}.")
    sizes = vision.size("patch_size", 16), vision.size("temporal_patch_size", 2), vision.size("spatial_merge_size", 2)
    for name, size in zip(("patch_size", "temporal_patch_size", "merge_size"), sizes, strict=True):
        images.require(name, size)
        videos.require(name, size)
    videos.require("cap_pixels_per_frame", False)
    videos.require("num_frames", None)

    width = vision.size("hidden_size", 1152)
    heads = vision.size("num_heads", 16)
    depth = vision.size("depth", 27)
    rotary = Rotary.by_axis([width // heads // 2] * 2, vision.part("rope_parameters").get("rope_theta", 10_000.0))
    mlp = vision.size("intermediate_size", 4304), vision.get("hidden_act", "gelu_pytorch_tanh")
    taps = taps and vision.get("deepstack_visual_indexes", taps)
    if taps != [n for n in range(depth) if n in taps]:
        raise InputError(f"deepstack_visual_indexes={taps} should be increasing layer numbers below {depth}.")
    return VisionShape(
        EncoderShape(plain_layer(NormShape(width, 1e-6, centered=True), heads, *mlp, rotary), depth, tuple(taps)),
        *sizes,
        math.isqrt(vision.size("num_position_embeddings", 2304)),
        out_width,
        (hf.get("vision_start_token_id", first_token), hf.get("vision_end_token_id", first_token + 1)),
        Sizing.read(
            images,
            hf.get("image_token_id", first_token + 3),
            PixelProcessor.read(images, BICUBIC, *_CLIP_MEAN_AND_STD),
            3136,
            1003520,
        ),
        Sizing.read(
            videos, hf.get("video_token_id", first_token + 4), PixelProcessor.read(videos, BICUBIC), 131072, 786432
        ),
        (videos.get("fps", 2.0), videos.get("min_frames", 4), videos.get("max_frames", 768)),
    )


def with_three_axes(attention: AttentionShape, sections: list[int]) -> AttentionShape:
    """Turns a layer's RoPE into interleaved MRoPE.

    Time, row and column take the frequencies in turn until a section is used up. Time takes the rest.
    """
    rotary = attention.rotary
    assert rotary
    sections = HfConfig(dict(rotary.parameters)).get("mrope_section", sections)
    if [*map(type, sections)] != [int] * 3:
        raise InputError(f"The model's config has mrope_section={sections}, which should be three whole numbers.")
    axes = tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(len(rotary.frequencies)))
    return replace(attention, rotary=replace(rotary, axes=axes))


def read(hf: HfConfig, text: DecoderShape, is_hybrid: bool = False) -> DecoderShape:
    """Adds the vision tower and MRoPE to the text model's shape. `is_hybrid` selects Qwen3.5's defaults."""
    first_token, taps, sections = (248053, [], [11, 11, 10]) if is_hybrid else (151652, [8, 16, 24], [24, 20, 20])
    tower = read_tower(hf, text.norm.size, first_token, taps)
    return replace(with_attention(text, partial(with_three_axes, sections=sections)), towers=(("vision", tower),))


def _merger(ours: str, theirs: str) -> Under:
    return Under(ours, theirs, hf_norm("norm", "norm"), hf_linear("{up,down}", "linear_fc{1,2}"))


HF_ENCODER = (
    hf_linear("patches", "patch_embed.proj", "embed channel frame row column -> frame row column channel embed"),
    Row("positions.table", "pos_embed.weight"),
    Under(
        "layers.{n}",
        "blocks.{n}",
        hf_linear(
            "attention.{q,k,v}",
            "attn.qkv",
            "(part heads dim) embed -> part embed heads dim",
            "(part heads dim) -> part heads dim",
        ),
        hf_linear("attention.out", "attn.proj", FROM_HEADS),
        hf_linear("mlp.{up,down}", "mlp.linear_fc{1,2}"),
        hf_norm("{attention,mlp}_norm", "norm{1,2}"),
    ),
)
HF_TOWER = Under(
    "towers.vision",
    "model.visual",
    *HF_ENCODER,
    _merger("projector.last", "merger"),
    _merger("projector.taps.{n}", "deepstack_merger_list.{n}"),
)
_FUSED = Under("mlp", "mlp", hf_fused_experts())


def _sparse_weights(shape: DecoderShape) -> Table:
    """Returns the table for the MoE variant, whose published experts are transposed.

    transformers detects that from their shapes, and so does not transpose experts whose shape is ambiguous.
    """
    layers: Any = shape.layers
    experts = [layer.mlp.expert for layer in layers if isinstance(layer.mlp, ExpertsShape)]
    is_square = any(x.width in (x.hidden, 2 * x.hidden) for x in experts)
    return Table(HF_TOWER, hf_layers(_FUSED if is_square else HF_TRANSPOSED_EXPERTS))


# Cosmos 3's checkpoints are flat, have diffusers' names for attention, and hold a generator too.
_COSMOS_SPELLINGS = (
    (r"^(.*(\.add_._proj|\.to_add_out|\.norm_added_|moe_gen)|proj_|time_embedder|audio_|action_).*", ""),
    (r"^(layers|embed_tokens|norm)\.", r"model.language_model.\g<0>"),
    (r"^(blocks|merger|patch_embed|pos_embed|deepstack_merger_list)\.", r"model.visual.\g<0>"),
    (r"self_attn\.to_([qkvo])(ut)?\.", r"self_attn.\1_proj."),
    (r"self_attn\.norm_([qk])\.", r"self_attn.\1_norm."),
)
_read_hybrid = partial(read, is_hybrid=True)

FAMILY = MediaFamily("qwen3_vl", qwen3.FAMILY, read, Table(HF_TOWER))
SPARSE_FAMILY = MediaFamily("qwen3_vl_moe", qwen3_moe.FAMILY, read, _sparse_weights)
HYBRID_FAMILY = MediaFamily("qwen3_5", qwen3_5.FAMILY, _read_hybrid, Table(HF_TOWER))
SPARSE_HYBRID_FAMILY = MediaFamily(
    "qwen3_5_moe", qwen3_5.SPARSE_FAMILY, _read_hybrid, Table(HF_TOWER, hf_layers(_FUSED))
)
COSMOS_FAMILY = MediaFamily("cosmos3_omni", qwen3.FAMILY, read, Table(HF_TOWER), _COSMOS_SPELLINGS)
