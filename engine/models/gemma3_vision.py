"""Defines Gemma 3's SigLIP vision tower.

Each image is resized to a square, and becomes a fixed number of tokens with bidirectional attention among them.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.head import Embedding
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.multimodal.encoder import HF_QKV, EncoderShape, hf_linear, hf_norm, plain_layer
from maxdeck.engine.layers.multimodal.image_processing import BILINEAR, PixelProcessor, blank_pixels, normalized
from maxdeck.engine.layers.multimodal.towers import MediaItem, Picture
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.models import gemma3
from maxdeck.engine.models.common.family import MediaFamily, with_attention
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, Ignore, Row, Table, Under


@dataclass(frozen=True)
class SiglipShape:
    """Describes the SigLIP tower. Its unit is one image."""

    encoder: EncoderShape
    image_size: int
    patch: int
    unit_tokens: int
    out_width: int
    token_ids: tuple[int, int, int]  # The start-of-image, placeholder and end-of-image tokens.
    pixels: PixelProcessor
    kinds: ClassVar = ("image",)

    @property
    def side(self) -> int:
        """Returns the number of patches along an image's side."""
        return self.image_size // self.patch

    @property
    def unit_positions(self) -> int:
        """Returns the number of patches in an image."""
        return self.side**2

    def blank(self) -> dict[str, np.ndarray]:
        """Returns the inputs of a blank image."""
        return blank_pixels(self.image_size, self.image_size)

    def prepare(self, raw: Picture, most_tokens: int | None) -> MediaItem:
        """Resizes an image to the tower's square. The number of tokens is fixed, so no limit applies."""
        start, token, end = self.token_ids
        arrays = self.pixels.arrays(self.pixels.resized(raw.pixels, self.image_size, self.image_size)[None])
        return MediaItem(arrays, ["\n\n", start, *[token] * self.unit_tokens, end, "\n\n"], token, is_two_way=True)

    def make(self, build: Build) -> "Siglip":
        """Creates the tower, without values."""
        return Siglip(self, build)


class Siglip(nnx.Module):
    """Encodes images with a ViT, average-pools the patches, and projects them to the text model's width."""

    def __init__(self, shape: SiglipShape, build: Build) -> None:
        self.shape = shape
        self.dtype = build.dtype
        norm = shape.encoder.layer.norm
        patch = {"row": shape.patch, "column": shape.patch, "channel": 3}
        self.patches = Linear(patch, {"embed": norm.size}, build, bias=True)
        self.positions = Embedding("positions", shape.side**2, norm.size, build)
        self.layers = shape.encoder.make(build)
        self.final_norm = Norm(norm, build)
        self.projector = nnx.Dict(
            norm=Norm(NormShape(norm.size, norm.epsilon, offset=1.0), build),
            out=Linear({"pooled": norm.size}, {"embed": shape.out_width}, build),
        )

    def __call__(self, inputs: dict[str, Array]) -> Array:
        shape = self.shape
        pixels = normalized(inputs, self.dtype)
        side = shape.side
        patch = shape.patch
        tokens = math.isqrt(shape.unit_tokens)
        x = pixels[:, :, : side * patch, : side * patch].reshape(-1, side, patch, side, patch, 3).swapaxes(2, 3)
        x = self.patches(x.reshape(-1, side**2, patch, patch, 3)) + self.positions(jnp.arange(side**2)[None])
        (x,) = shape.encoder.run(self.layers, x, jnp.ones(x.shape[:2], int))
        x = self.final_norm(x).reshape(len(x), tokens, side // tokens, tokens, side // tokens, -1).mean((2, 4))
        return self.projector.out(self.projector.norm(x.reshape(len(pixels), -1, x.shape[-1])))[None]


def read(hf: HfConfig, text: DecoderShape) -> DecoderShape:
    """Adds the vision tower to the text model's shape, and allows bidirectional attention within each image."""
    vision = hf.part("vision_config")
    processor = hf.part("processor").part("image_processor")
    vision.require("num_channels", 3)
    processor.require("do_pan_and_scan", False)
    size = vision.size("image_size", 224)
    patch = vision.size("patch_size", 16)
    tokens = hf.size("mm_tokens_per_image", 256)
    processor.require("size", {"height": size, "width": size})
    if math.isqrt(tokens) ** 2 != tokens or size // patch % math.isqrt(tokens):
        raise InputError(
            f"mm_tokens_per_image={tokens} should be a square number whose root divides the patches per side."
        )
    layer = plain_layer(
        NormShape(vision.size("hidden_size", 768), vision.get("layer_norm_eps", 1e-6), centered=True),
        vision.size("num_attention_heads", 12),
        vision.size("intermediate_size", 3072),
        vision.get("hidden_act", "gelu_pytorch_tanh"),
    )
    ids = hf.get("boi_token_index", 255999), hf.get("image_token_index", 262144), hf.get("eoi_token_index", 256000)
    encoder = EncoderShape(layer, vision.size("num_hidden_layers", 12))
    tower = SiglipShape(encoder, size, patch, tokens, text.norm.size, ids, PixelProcessor.read(processor, BILINEAR))
    return replace(with_attention(text, lambda x: replace(x, is_two_way=True)), towers=(("vision", tower),))


HF_WEIGHTS = Table(
    Under(
        "towers.vision",
        "model.vision_tower.vision_model",
        hf_linear("patches", "embeddings.patch_embedding", "embed channel row column -> row column channel embed"),
        Row("positions.table", "embeddings.position_embedding.weight"),
        Under(
            "layers.{n}",
            "encoder.layers.{n}",
            HF_QKV,
            hf_linear("attention.out", "self_attn.out_proj", FROM_HEADS),
            hf_linear("mlp.{up,down}", "mlp.fc{1,2}"),
            hf_norm("{attention,mlp}_norm", "layer_norm{1,2}"),
        ),
        hf_norm("final_norm", "post_layernorm"),
        Ignore("head.*", "SigLIP's own pooling, which Gemma does not use"),
    ),
    Row("towers.vision.projector.norm.scale", "model.multi_modal_projector.mm_soft_emb_norm.weight"),
    Row("towers.vision.projector.out.kernel", "model.multi_modal_projector.mm_input_projection_weight"),
)
SPELLINGS = (
    (r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower.vision_model."),
    (r"^multi_modal_projector\.", r"model.\g<0>"),
)
MODULE_NAMES = ((r"\.vision_model\.", "."),)
FAMILY = MediaFamily("gemma3", gemma3.FAMILY, read, HF_WEIGHTS, SPELLINGS, module_names=MODULE_NAMES)
