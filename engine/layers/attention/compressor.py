"""Compresses every few tokens of a document into one entry, which attention or its indexer uses as a key."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache, KeyValueSpec
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.layers.token_history import with_history
from maxdeck.engine.plan.manifest import Cost
from maxdeck.kernels.attention import MASKED
from maxdeck.kernels.sparse_attention import TokenPositions


@dataclass(frozen=True)
class CompressorShape:
    """Describes how tokens are pooled into compressed entries."""

    width: int
    norm: NormShape  # Its size is that of an entry.
    rotary: Rotary | None = None  # It uses the position of an entry's first token.
    size: int = 1  # The compression ratio: tokens per entry.
    gated: bool = False  # Pools with a learned softmax over the tokens, per channel, instead of their mean.
    overlaps: bool = False  # An entry also pools the previous entry's tokens, through a separate projection.
    norms_tokens: bool = False  # The norm comes before the pooling instead of after it.


class Entries(NamedTuple):
    """Holds compressed entries, and the position and segment of each entry's last token."""

    values: Array  # [batch, entries, dim]
    places: TokenPositions


class CompressorCache(NamedTuple):
    """Holds the finished entries, and the projections of the last tokens, which the next entry will pool."""

    history: Array
    entries: KeyValueCache  # Its positions count entries, not tokens.


class Compressor(nnx.Module):
    """Projects x [batch, length, embed], and pools each complete group of `size` tokens into an entry."""

    def __init__(self, shape: CompressorShape, build: Build) -> None:
        self.shape = shape
        self.dtype = build.dtype
        self.span = shape.size * (1 + shape.overlaps)
        embed = {"embed": shape.width}
        self.dim = shape.norm.size * (1 + shape.overlaps)
        self.value = Linear(embed, {"dim": self.dim}, build)
        self.norm = Norm(shape.norm, build)
        self.gate = Linear(embed, {"dim": self.dim}, build) if shape.gated else None
        self.gate_bias = build.weight("bias", 0.0, tokens=shape.size, dim=self.dim) if shape.gated else None

    def __call__(self, x: Array, ctx: Context, cache: CompressorCache | None) -> tuple[Entries, CompressorCache | None]:
        shape = self.shape
        size = self.shape.size
        tokens = self.norm(self.value(x)) if shape.norms_tokens else self.value(x)
        tokens = tokens if self.gate is None else jnp.concatenate([tokens, self.gate(x)], -1)
        whole, history = with_history(tokens, self.span - 1, ctx, None if cache is None else cache.history)
        is_last = (ctx.segments > 0) & (ctx.positions % size == size - 1)
        last_indices = jax.vmap(lambda row: jnp.flatnonzero(row, size=-(-len(row) // size), fill_value=-1))(is_last)
        positions, segments = (jnp.take_along_axis(y, last_indices, 1) for y in (ctx.positions, ctx.segments))
        spans = jax.vmap(lambda row, last_indices: row[last_indices[:, None] + jnp.arange(self.span)])(
            whole, last_indices
        )
        values = self._pooled(spans.astype(jnp.float32), positions).astype(x.dtype)
        values = values if shape.norms_tokens else self.norm(values)
        if shape.rotary:
            values = shape.rotary(values[:, :, None], positions - size + 1)[:, :, 0]
        positions = jnp.where(last_indices >= 0, positions, -1)
        if cache is None or history is None:
            return Entries(values, TokenPositions(positions, segments)), None
        kept = cache.entries.appended(values[:, :, None], None, positions // size)
        seen = kept.rows()
        places = TokenPositions(seen.positions * size + size - 1, jnp.ones_like(seen.positions))
        return Entries(seen.keys[:, 0], places), CompressorCache(history, kept)

    def _pooled(self, spans: Array, positions: Array) -> Array:
        """Pools `spans` [batch, entries, span, values and gates] into [batch, entries, dim]."""
        if self.gate_bias is None:
            return spans.mean(2)
        size = self.shape.size
        values, gates = jnp.split(spans, 2, -1)
        gates += jnp.tile(self.gate_bias[...], (self.span // size, 1))
        if self.shape.overlaps:
            half = self.shape.norm.size
            values, gates = (
                jnp.concatenate([y[:, :, :size, :half], y[:, :, size:, half:]], 2) for y in (values, gates)
            )
            gates = jnp.where((positions[..., None] >= jnp.arange(self.span)[::-1])[..., None], gates, MASKED)
        return (values * jax.nn.softmax(gates, 2)).sum(2)

    def cache_spec(self) -> CompressorCache:
        """Describes the cache for decoding."""
        history = jax.ShapeDtypeStruct((self.span - 1, self.dim * (1 + self.shape.gated)), self.dtype)
        entries = KeyValueSpec(1, self.shape.norm.size, self.dtype, has_values=False, stride=self.shape.size)
        return CompressorCache._make([history, entries])

    def cost(self) -> Cost:
        """Returns the activations that are saved and the elements that are cached per token."""
        return Cost(saved_activations=2 * self.dim, cached=self.shape.norm.size // self.shape.size)
