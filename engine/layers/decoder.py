"""A decoder-only language model: embeddings, a stack of some family's block, and a last norm."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context, Reports
from maxdeck.engine.layers.head import Embedding, Head
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.stack import Caches, Stack
from maxdeck.engine.layers.table import Ignore, Row, Under
from maxdeck.engine.plan.manifest import Cost


@dataclass(frozen=True)
class DecoderShape:
    vocabulary: int
    layers: tuple[Hashable, ...]
    norm: NormShape
    tied: bool = False
    learned_positions: int | None = None
    init_std: float = 0.02

    @staticmethod
    def read(
        hf: HfConfig, layers: tuple[Hashable, ...], norm: NormShape, tied: bool = False, **rest: Any
    ) -> "DecoderShape":
        """`tied` is the family's default."""
        tied, init_std = hf.get("tie_word_embeddings", tied), hf.get("initializer_range", 0.02)
        return DecoderShape(hf.get("vocab_size"), layers, norm, tied, init_std=init_std, **rest)


class Output(NamedTuple):
    hidden: Array  # [batch, length, embed]. Logits exist only inside the loss and the sampler: see `Head`.
    caches: Caches
    reports: dict[str, Reports]


class Decoder(nnx.Module):
    def __init__(self, shape: DecoderShape, block: Callable[[Any, Build], nnx.Module], build: Build) -> None:
        build = replace(build, init_std=shape.init_std)
        self.shape, self.build = shape, build
        width, positions = shape.norm.size, shape.learned_positions
        self.embed = Embedding("vocab", shape.vocabulary, width, build)
        self.positions = Embedding("positions", positions, width, build) if positions else None
        self.layers = Stack(shape.layers, block, build)
        self.final_norm = Norm(shape.norm, build)
        self.unembed = None if shape.tied else Embedding("vocab", shape.vocabulary, width, build)

    def __call__(self, ctx: Context, caches: Caches | None = None) -> Output:
        """With `caches`, appends each slot's tokens to what it has already seen."""
        x = self.embed(ctx.tokens)
        if self.positions is not None:
            x += self.positions(ctx.positions)
        embed_key, layers_key = (None, None) if ctx.key is None else jax.random.split(ctx.key)
        x = replace(ctx, key=embed_key).dropout(x, self.build.dropout_rate)
        x, caches, reports = self.layers(x, replace(ctx, key=layers_key), caches)
        return Output(self.final_norm(x), caches, reports)

    @property
    def head(self) -> Head:
        return Head((self.embed if self.unembed is None else self.unembed).table[...], self.build)

    def cost(self) -> Cost:
        return Cost(flops=2 * self.shape.vocabulary * self.shape.norm.size)


HF_ENDS = Under(
    "",
    "",
    Row("embed.table", "model.embed_tokens.weight", also=("lm_head.weight",)),
    Row("final_norm.scale", "model.norm.weight"),
    Row("unembed.table", "lm_head.weight"),
    Ignore("*.rotary_emb.inv_freq", "older checkpoints store the rotary frequencies, which the config gives"),
)
