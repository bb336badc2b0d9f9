"""Defines the encoder of UMT5 (arXiv:2304.09151), which is T5's with a relative position bias in every layer."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.head import Embedding
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import MlpShape, hf_mlp
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.stack import Stack
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Table, Under
from maxdeck.kernels.attention import MASKED


@dataclass(frozen=True)
class Umt5Shape:
    """Describes the UMT5 encoder."""

    vocabulary: int
    layers: int
    heads: int
    head_dim: int
    mlp: MlpShape
    norm: NormShape
    buckets: int
    farthest: int  # This distance and all greater ones share a bucket.

    @staticmethod
    def read(hf: HfConfig) -> "Umt5Shape":
        """Reads the text encoder's config."""
        hf.require("model_type", "umt5")
        hf.require("feed_forward_proj", "gated-gelu")
        return Umt5Shape(
            hf.get("vocab_size"),
            hf.get("num_layers"),
            hf.get("num_heads"),
            hf.get("d_kv"),
            MlpShape(hf.get("d_model"), hf.get("d_ff"), "gelu_new"),
            NormShape(hf.get("d_model"), hf.get("layer_norm_epsilon", 1e-6)),
            hf.get("relative_attention_num_buckets", 32),
            hf.get("relative_attention_max_distance", 128),
        )

    def bucket_of_pairs(self, length: int) -> np.ndarray:
        """Returns the relative-position bucket of each pair, [queries, keys].

        Each direction has half of the buckets: first one per distance, and then logarithmically wider ones.
        """
        ahead = np.arange(length) - np.arange(length)[:, None]
        half = self.buckets // 2
        near = self.buckets // 4
        distance = np.abs(ahead)
        share = np.log2(np.maximum(distance, near) / near) / np.log2(self.farthest / near)
        far = np.minimum(near + (share * (half - near)).astype(int), half - 1)
        return (half * (ahead > 0) + np.where(distance < near, distance, far)).astype(np.int32)


class Umt5Block(nnx.Module):
    """Computes one pre-norm encoder layer, with bidirectional attention and a relative position bias."""

    def __init__(self, shape: Umt5Shape, build: Build) -> None:
        self.shape = shape
        embed = {"embed": shape.norm.size}
        heads = {"heads": shape.heads, "head_dim": shape.head_dim}
        self.q, self.k, self.v = (Linear(embed, heads, build) for _ in range(3))
        self.out = Linear(heads, embed, build)
        self.position_bias = build.weight("bias", None, buckets=shape.buckets, heads=shape.heads)
        self.attention_norm = Norm(shape.norm, build)
        self.mlp_norm = Norm(shape.norm, build)
        self.mlp = shape.mlp.make(build)

    def __call__(self, x: Array, ctx: Context, cache: None) -> tuple[Array, None]:
        y = self.attention_norm(x)
        scores = jnp.einsum("bqhd,bkhd->bhqk", self.q(y), self.k(y), preferred_element_type=jnp.float32)  # Unscaled.
        scores += self.position_bias[...].T[:, self.shape.bucket_of_pairs(x.shape[1])]
        weights = jax.nn.softmax(jnp.where(ctx.segments[:, None, None] > 0, scores, MASKED)).astype(x.dtype)
        x += self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, self.v(y)))
        return x + self.mlp(self.mlp_norm(x)), cache


class Umt5(nnx.Module):
    """Encodes the tokens of captions."""

    def __init__(self, shape: Umt5Shape, build: Build) -> None:
        self.shape = shape
        self.embed = Embedding("vocab", shape.vocabulary, shape.norm.size, build)
        self.layers = Stack([shape] * shape.layers, Umt5Block, build)
        self.final_norm = Norm(shape.norm, build)

    def __call__(self, tokens: Array, lengths: Array) -> Array:
        """Returns embeddings [batch, tokens, width], which are zero beyond each row's length."""
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        is_real = positions < lengths[:, None]
        x, _ = self.layers(self.embed(tokens), Context(tokens, positions, is_real.astype(jnp.int32)))
        return jnp.where(is_real[..., None], self.final_norm(x), 0)


WEIGHTS = Table(
    Row("embed.table", "shared.weight", also=("encoder.embed_tokens.weight",)),
    Row("final_norm.scale", "encoder.final_layer_norm.weight"),
    Under(
        "layers.{n}",
        "encoder.block.{n}.layer",
        Row("{q,k,v}.kernel", "0.SelfAttention.{q,k,v}.weight", TO_HEADS),
        Row("out.kernel", "0.SelfAttention.o.weight", FROM_HEADS),
        Row("position_bias", "0.SelfAttention.relative_attention_bias.weight"),
        Row("{attention,mlp}_norm.scale", "{0,1}.layer_norm.weight"),
        hf_mlp("mlp", "1.DenseReluDense", "{wi_0,wi_1,wo}"),
    ),
)
