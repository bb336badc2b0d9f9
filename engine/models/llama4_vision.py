"""Defines Llama 4's vision tower. An image is cut into a grid of square tiles, followed by a one-tile thumbnail."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import ACTIVATIONS
from maxdeck.engine.layers.multimodal.encoder import HF_QKV, EncoderShape, hf_linear, hf_norm, plain_layer
from maxdeck.engine.layers.multimodal.image_processing import BILINEAR, PixelProcessor
from maxdeck.engine.layers.multimodal.towers import MediaItem, Picture
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.models import llama4
from maxdeck.engine.models.common.family import MediaFamily
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, Row, Table, Under

# The value of each byte after the published processor, which scales to [-1, 1] in bfloat16.
_LEVELS = (2 * (np.arange(256) / 255).astype(jnp.bfloat16).astype(float) - 1).astype(jnp.bfloat16).astype(np.float32)


@dataclass(frozen=True)
class TiledVisionShape:
    """Describes the vision tower. Its unit is one tile, and each 2 x 2 patches of a tile become a token."""

    encoder: EncoderShape
    tile: int
    patch: int
    widths: tuple[int, int]  # The projector's hidden width, and the text model's width.
    max_tiles: int
    token: int
    pixels: PixelProcessor
    kinds: ClassVar = ("image",)

    @property
    def side(self) -> int:
        """Returns the number of patches along a tile's side."""
        return self.tile // self.patch

    @property
    def unit_tokens(self) -> int:
        """Returns the number of tokens per tile."""
        return self.side**2 // 4

    @property
    def unit_positions(self) -> int:
        """Returns the number of patches in a tile, plus one for the class token."""
        return self.side**2 + 1

    def blank(self) -> dict[str, np.ndarray]:
        """Returns the inputs of a blank tile."""
        return {"pixels": np.zeros((self.tile, self.tile, 3), np.uint8)}

    def grid(self, height: int, width: int, limit: int) -> tuple[int, int]:
        """Returns the rows and columns of tiles that enlarge the image least or, if none holds it, shrink it least."""

        def mismatch(grid: tuple[int, int]) -> tuple[bool, float, int]:
            scale = min(grid[0] * self.tile / height, grid[1] * self.tile / width)
            return scale < 1, abs(scale - 1), grid[0] * grid[1]

        return min(((r, c) for r in range(1, limit + 1) for c in range(1, limit // r + 1)), key=mismatch)

    def prepare(self, raw: Picture, most_tokens: int | None) -> MediaItem:
        """Resizes and pads an image to a grid of tiles, and adds the thumbnail and the separator tokens."""
        height, width, _ = raw.pixels.shape
        tile = self.tile
        run = [self.token] * self.unit_tokens
        limit = min(self.max_tiles, max(1, most_tokens // len(run) - 1)) if most_tokens else self.max_tiles
        rows, columns = self.grid(height, width, limit)
        high = min(max(height, tile), rows * tile)
        wide = min(max(width, tile), columns * tile)
        fitted = (height * (wide / width), wide) if wide / width < high / height else (high, width * (high / height))
        scaled = self.pixels.resized(raw.pixels, *(max(1, int(x)) for x in fitted))
        canvas = np.pad(scaled, [(0, rows * tile - scaled.shape[0]), (0, columns * tile - scaled.shape[1]), (0, 0)])
        tiles = [*canvas.reshape(rows, tile, columns, tile, 3).swapaxes(1, 2).reshape(-1, tile, tile, 3)]
        pieces = []
        if len(tiles) > 1:
            tiles.append(self.pixels.resized(raw.pixels, tile, tile))
            pieces = [*[*run, "<|tile_x_separator|>"] * (columns - 1), *run, "<|tile_y_separator|>"] * rows
        pieces = ["<|image_start|>", *pieces, "<|image|>", *run, "<|image_end|>"]
        return MediaItem({"pixels": np.stack(tiles)}, pieces, self.token)  # type: ignore[arg-type]

    def make(self, build: Build) -> "TiledVision":
        """Creates the tower, without values."""
        return TiledVision(self, build)


class TiledVision(nnx.Module):
    """Encodes tiles with a ViT, merges patches by pixel shuffle, and projects them to the text model's width."""

    def __init__(self, shape: TiledVisionShape, build: Build) -> None:
        self.shape = shape
        self.dtype = build.dtype
        norm = shape.encoder.layer.norm
        inner = shape.widths[0]
        self.patches = Linear({"row": shape.patch, "column": shape.patch, "channel": 3}, {"embed": norm.size}, build)
        self.summary = build.weight("embedding", None, embed=norm.size)  # The class token, after the patches.
        self.positions = build.weight("embedding", None, positions=shape.unit_positions, embed=norm.size)
        self.first_norm = Norm(norm, build)
        self.layers = shape.encoder.make(build)
        self.final_norm = Norm(norm, build)
        self.up = Linear({"embed": 4 * norm.size}, {"mlp": inner}, build)
        self.down = Linear({"mlp": inner}, {"embed": inner}, build)
        self.projector = Linear({"pooled": inner}, {"embed": shape.widths[1]}, build)

    def __call__(self, inputs: dict[str, Array]) -> Array:
        side = self.shape.side
        patch = self.shape.patch
        gelu = ACTIVATIONS["gelu"]
        x = jnp.asarray(_LEVELS, self.dtype)[inputs["pixels"]].reshape(-1, side, patch, side, patch, 3).swapaxes(2, 3)
        x = self.patches(x.reshape(-1, side**2, patch, patch, 3))
        x = jnp.concatenate([x, jnp.broadcast_to(self.summary[...], x[:, :1].shape)], 1) + self.positions[...]
        coordinates = np.pad(np.indices((side, side))[::-1].reshape(2, -1).T + 1, ((0, 1), (0, 0)))
        x = self.first_norm(x.astype(self.dtype))
        ones = jnp.ones(x.shape[:2], int)
        (x,) = self.shape.encoder.run(self.layers, x, ones, ones[..., None] * coordinates)
        x = self.final_norm(x)[:, :-1].reshape(len(x), side // 2, 2, side // 2, 2, -1).swapaxes(2, 3)
        x = x.reshape(len(inputs["pixels"]), -1, 4 * x.shape[-1])
        return self.projector(gelu(self.down(gelu(self.up(x)))))[None]


def read(hf: HfConfig, text: DecoderShape) -> DecoderShape:
    """Adds the vision tower to the text model's shape."""
    vision = hf.part("vision_config")
    processor = hf.part("processor").part("image_processor")
    tile = vision.size("image_size", 448)
    patch = vision.size("patch_size", 14)
    width = vision.size("hidden_size", 768)
    heads = vision.size("num_attention_heads", 16)
    if tile % (2 * patch):
        raise InputError(f"The tower's image_size={tile} should be an even multiple of its patch_size={patch}.")
    vision.require("pixel_shuffle_ratio", 0.5)
    built = {"size": {"height": tile, "width": tile}, "resize_to_max_canvas": False, "do_normalize": True}
    for name, value in (built | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}).items():
        processor.require(name, value)
    base = vision.part("rope_parameters").get("rope_theta", vision.get("rope_theta", 10_000.0))
    rotary = Rotary.by_axis([width // heads // 2] * 2, base, interleaved=True)
    norm = NormShape(width, 1e-5, centered=True)
    layer = plain_layer(norm, heads, vision.size("intermediate_size", 5632), "gelu", rotary)
    tower = TiledVisionShape(
        EncoderShape(layer, vision.size("num_hidden_layers", 34)),
        tile,
        patch,
        (vision.size("projector_output_dim", 4096), text.norm.size),
        max(1, processor.get("max_patches", 16)),
        hf.get("image_token_index", 200092),
        PixelProcessor.read(processor, BILINEAR),
    )
    return replace(text, towers=(("vision", tower),))


HF_WEIGHTS = Table(
    Under(
        "towers.vision",
        "vision_model",
        hf_linear("patches", "patch_embedding.linear", "embed (channel row column) -> row column channel embed"),
        Row("{summary,positions}", "{class_embedding,positional_embedding_vlm}"),
        hf_norm("{first,final}_norm", "layernorm_{pre,post}"),
        Under(
            "layers.{n}",
            "model.layers.{n}",
            HF_QKV,
            hf_linear("attention.out", "self_attn.o_proj", FROM_HEADS),
            hf_linear("mlp.{up,down}", "mlp.fc{1,2}"),
            hf_norm("{attention,mlp}_norm", "{input,post_attention}_layernorm"),
        ),
        hf_linear("{up,down}", "vision_adapter.mlp.fc{1,2}"),
    ),
    hf_linear("towers.vision.projector", "multi_modal_projector.linear_1"),
    Row("unembed.table", "language_model.lm_head.weight"),
)
SPELLINGS = ((r"^lm_head", r"language_model.\g<0>"),)
FAMILY = MediaFamily("llama4", llama4.FAMILY, read, HF_WEIGHTS, SPELLINGS, text_prefix="language_model.model.")
