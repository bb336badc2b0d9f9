"""Attention for some of a row's queries, over keys that may arrive in turns. `reference_attention` is its reference.

Tokens carry their places in the row, so they can lie in any order. A pair of blocks in which nothing is visible is
skipped. The backward pass takes the same turns again, and so keeps no keys but its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from maxdeck.kernels.attention import MASKED, blockwise_attention, capped, visible
from maxdeck.kernels.blocks import in_blocks, joined, padded

BLOCK = 512
_LOOP_ABOVE_LENGTH = 4096


class Tokens(NamedTuple):
    """Each is [batch, count]."""

    places: Array
    segments: Array
    ahead: Array | None = None  # How many later places a query sees.


@dataclass(frozen=True)
class _Settings:
    scale: float
    sees: Callable[..., Array]
    cap: float | None
    block: int
    turns: int
    pass_on: Callable[[Any], Any]

    def blocked(self, tree: Any) -> Any:
        """In the largest blocks that are all full, and of which none spans the two halves of a balanced shard."""
        count = jax.tree.leaves(tree)[0].shape[1]
        size = max(n for n in range(1, self.block + 1) if (count if count % 2 else count // 2) % n == 0)
        return jax.tree.map(partial(in_blocks, size=size), tree)

    def mask(self, queries: Tokens, keys: Tokens) -> Array:
        together = queries.segments[:, :, None] == keys.segments[:, None]
        sees = self.sees if queries.ahead is None else partial(self.sees, ahead=queries.ahead)
        return (sees(queries.places, keys.places) & together)[:, :, None, None]

    def scores(self, q: Array, k: Array, mask: Array) -> Array:
        scores = self.scale * jnp.einsum("bqhgd,bkhd->bqhgk", q, k, preferred_element_type=jnp.float32)
        return jnp.where(mask, capped(scores, self.cap), MASKED)


def split_attention(
    q: Array,
    k: Array,
    v: Array,
    queries: Tokens,
    keys: Tokens,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    block: int | None = None,
    turns: int = 1,
    pass_on: Callable[[Any], Any] = lambda held: held,
    sees: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """`pass_on` swaps a tree of arrays for the next turn's. After `turns` swaps, each is back where it began.

    `sees` makes a mask from the queries' and the keys' places, where that is not the causal one.
    """
    settings = _Settings(scale, sees or partial(visible, window=window), cap, block or BLOCK, turns, pass_on)
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    mixed, log_total = _attend(settings, grouped, k, v, queries, keys)
    if sinks is not None:
        mixed *= jax.nn.sigmoid(log_total - sinks.reshape(log_total.shape[2:])).astype(mixed.dtype)
    return mixed.reshape(*q.shape[:3], -1)


def over_whole_rows(
    q: Array, k: Array, v: Array, tokens: Tokens, *sinks: Array, block: int | None = None, **options: Any
) -> Array:
    """Rows are filled up to whole blocks, with tokens of a segment that no other is in."""
    length = q.shape[1]
    pair = 2 * (block or BLOCK)
    q, k, v, tokens = jax.tree.map(lambda x: padded(x, {1: pair if length > pair else 2}), (q, k, v, tokens))
    tokens = tokens._replace(segments=tokens.segments.at[:, length:].set(-length))
    return split_attention(q, k, v, tokens, tokens, *sinks, block=block, **options)[:, :length]


def xla_attention(q: Array, k: Array, v: Array, segments: Array | None, *sinks: Array, **options: Any) -> Array:
    """Long rows take the loop here, whose program and temporaries do not grow with the blocks."""
    if q.shape[1] <= _LOOP_ABOVE_LENGTH:
        return blockwise_attention(q, k, v, segments, *sinks, **options)
    places = jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2])
    tokens = Tokens(places, jnp.ones_like(places) if segments is None else segments)
    return over_whole_rows(q, k, v, tokens, *sinks, **options)


def two_way_attention(
    q: Array, k: Array, v: Array, segments: Array, ahead: Array, *sinks: Array, **options: Any
) -> Array:
    """Each query also sees `ahead` later keys of its segment. Padding sees only itself, and so costs little."""
    places = jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2])
    tokens = Tokens(places, jnp.where(segments > 0, segments, -places), ahead)
    return over_whole_rows(q, k, v, tokens, *sinks, **options)


def _weighted(scores: Array, shift: Array, v: Array) -> tuple[Array, Array]:
    """The softmax's numerator and denominator, over one block of keys."""
    weights = jnp.exp(scores - shift)
    mixed = jnp.einsum("bqhgk,bkhd->bqhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return mixed, weights.sum(-1, keepdims=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, q: Array, k: Array, v: Array, queries: Tokens, keys: Tokens) -> tuple[Array, Array]:
    def add_keys(q: Array, queries: Tokens, sums: Any, block: Any) -> tuple[Any, None]:
        (mixed, total, peak) = sums
        (k, v, keys) = block

        def added() -> Any:
            scores = settings.scores(q, k, mask)
            higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
            (more, more_total) = _weighted(scores, higher, v)
            fading = jnp.exp(peak - higher)
            return fading * mixed + more, fading * total + more_total, higher

        mask = settings.mask(queries, keys)
        return lax.cond(mask.any(), added, lambda: sums), None

    def take_turn(carry: Any, _: None) -> tuple[Any, None]:
        sums, held = carry
        sums = lax.map(lambda x: lax.scan(partial(add_keys, *x[0]), x[1], held)[0], (asking, sums))
        return (sums, settings.pass_on(held)), None

    asking = settings.blocked((q, queries))
    totals = jnp.zeros((*q.shape[:-1], 1))
    nothing = settings.blocked((jnp.zeros((*q.shape[:-1], v.shape[-1])), totals, totals + MASKED))
    (mixed, total, peak), _ = lax.scan(take_turn, (nothing, settings.blocked((k, v, keys))), length=settings.turns)[0]
    return joined(mixed / total).astype(v.dtype), joined(peak + jnp.log(total))


def _forward(settings: _Settings, *inputs: Any) -> tuple[Any, Any]:
    outputs = tuple(checkpoint_name(x, "context") for x in _attend(settings, *inputs))
    return outputs, (inputs, outputs)


def _backward(settings: _Settings, saved: Any, slopes: tuple[Array, Array]) -> tuple[Array | None, ...]:
    """Shifted by the known log of the total, each block's numerator and denominator are its terms of two plain sums."""
    (q, k, v, queries, keys), (mixed, log_total) = saved
    for_mixed = slopes[0].astype(jnp.float32)
    for_total = slopes[1] - (for_mixed * mixed).sum(-1, keepdims=True)

    def add_keys(asked: Any, dq: Array, block: Any) -> tuple[Array, Any]:
        (q, queries, shift, cotangents) = asked
        ((k, v, keys), (dk, dv)) = block

        def added() -> Any:
            more = jax.vjp(lambda q, k, v: _weighted(settings.scores(q, k, mask), shift, v), q, k, v)[1](cotangents)
            return dq + more[0], (dk + more[1], dv + more[2])

        mask = settings.mask(queries, keys)
        return lax.cond(mask.any(), added, lambda: (dq, (dk, dv)))

    def take_turn(carry: Any, _: None) -> tuple[Any, None]:
        dq, (held, for_held) = carry
        for_held, dq = lax.scan(
            lambda d, x: lax.scan(partial(add_keys, x[0]), x[1], (held, d))[::-1], for_held, (asking, dq)
        )
        return (dq, settings.pass_on((held, for_held))), None

    asking = settings.blocked((q, queries, log_total, (for_mixed, for_total)))
    held = settings.blocked(((k, v, keys), (jnp.zeros(k.shape), jnp.zeros(v.shape))))
    dq, (_, (dk, dv)) = lax.scan(take_turn, (settings.blocked(jnp.zeros(q.shape)), held), length=settings.turns)[0]
    return *(joined(x).astype(q.dtype) for x in (dq, dk, dv)), None, None


_attend.defvjp(_forward, _backward)
