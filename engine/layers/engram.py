"""Defines Engram (arXiv:2601.07372): hashed n-gram embeddings, gated into each residual stream."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.head import Embedding
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.token_history import CausalConvolution, looking_back, with_history

_DIGITS = range(0, 64, 4)  # The hash needs 64 bits and JAX has 32, so it is computed in hexadecimal digits.


def primes_from(start: int) -> Iterator[int]:
    """Yields the primes from `start` upwards."""
    return (n for n in itertools.count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


@dataclass(frozen=True)
class EngramShape:
    """Describes an Engram layer and its hash functions."""

    width: int
    streams: int
    multipliers: tuple[int, ...]  # The hash multipliers for the current token, the previous one, and so on.
    table_sizes: tuple[int, ...]  # One prime per hash head: the 2-gram heads first, then the 3-gram heads.
    rows: int  # The size of the one table that holds all the heads.
    head_dim: int
    filler: int  # The end-of-text token. It replaces tokens before a document's start or before an earlier filler.
    taps: int  # The convolution's kernel size.
    norm: NormShape  # A group norm with one group per residual stream.

    def __post_init__(self) -> None:
        if max(self.table_sizes) >= 2**28 or self.rows >= 2**31:
            raise InputError(
                "An n-gram table may have up to 2^28 rows for each head, and 2^31 in all. Make it smaller."
            )

    @property
    def offsets(self) -> tuple[int, ...]:
        """Returns the first row of each hash head in the shared table."""
        return (0, *itertools.accumulate(self.table_sizes[:-1]))


def hashed_rows(shape: EngramShape, tokens: list[Array]) -> Array:
    """Returns the table rows [..., heads] of each token's n-grams. `tokens[i]` holds the tokens i positions back.

    row = xor_i(tokens[i] * multipliers[i]) mod table_size + offset
    """

    def times(token: Array, multiplier: int) -> Array:
        digits = list[Array]()
        carry = jnp.uint32(0)
        for shift in _DIGITS:
            carry += token.astype(jnp.uint32) * (multiplier >> shift & 15)
            digits = [*digits, carry & 15]
            carry = carry >> 4
        return jnp.stack(digits)

    hashes = list(itertools.accumulate(map(times, tokens, shape.multipliers), jnp.bitwise_xor))[1:]
    digits = jnp.repeat(jnp.stack(hashes, -1), len(shape.table_sizes) // len(hashes), -1)
    rows = jnp.uint32(0)
    for digit in digits[::-1]:
        rows = (rows * 16 + digit) % np.array(shape.table_sizes, np.uint32)
    return rows.astype(jnp.int32) + np.array(shape.offsets, np.int32)


class EngramCache(NamedTuple):
    """Holds the last few tokens, and the convolution's last few inputs."""

    tokens: Array | None
    values: Array | None


class Engram(nnx.Module):
    """Looks up n-gram embeddings, gates them by their match with the hidden state, and applies a short convolution."""

    def __init__(self, shape: EngramShape, build: Build) -> None:
        self.shape = shape
        looked_up = {"ngrams": len(shape.table_sizes) * shape.head_dim}
        self.embed = Embedding("vocab", shape.rows, shape.head_dim, build)
        channels = {"channels": shape.streams * shape.width}
        self.key = Linear(looked_up, channels, build)
        self.value = Linear(looked_up, {"embed": shape.width}, build)
        self.key_norm, self.query_norm, self.conv_norm = (Norm(shape.norm, build) for _ in range(3))
        self.conv = CausalConvolution(channels, shape.taps, build, dilation=len(shape.multipliers))

    def __call__(self, x: Array, ctx: Context, cache: EngramCache | None) -> tuple[Array, EngramCache | None]:
        """Returns the update to add to x [batch, length, streams, embed], and the new cache."""
        shape = self.shape
        flat = (*x.shape[:2], -1)
        token_history, history = cache or (None, None)
        whole, token_history = with_history(ctx.tokens, len(shape.multipliers) - 1, ctx, token_history)
        tokens = [ctx.tokens]
        for distance in range(1, len(shape.multipliers)):
            is_cut_off = (tokens[-1] == shape.filler) & (distance > 1)
            tokens.append(jnp.where(is_cut_off, shape.filler, looking_back(whole, distance, ctx, shape.filler)))
        embeddings = self.embed(hashed_rows(shape, tokens).reshape(len(x), -1)).reshape(flat)
        match = self.key_norm(self.key(embeddings)).astype(jnp.float32) * self.query_norm(x.reshape(flat))
        match = match.reshape(x.shape).sum(-1, keepdims=True) * shape.width**-0.5
        gate = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        gated = (gate * self.value(embeddings)[:, :, None]).astype(x.dtype)
        smoothed, history = self.conv(self.conv_norm(gated.reshape(flat)), ctx, history)
        return gated + jax.nn.silu(smoothed).reshape(x.shape), cache and EngramCache(token_history, history)

    def cache_spec(self) -> EngramCache:
        """Describes the cache for decoding."""
        tokens = jax.ShapeDtypeStruct((len(self.shape.multipliers) - 1,), jnp.int32)
        return EngramCache._make([tokens, self.conv.cache_spec()])
