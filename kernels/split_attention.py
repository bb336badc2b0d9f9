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
from maxdeck.kernels.padding import padded

_BLOCK = 512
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
    turns: int
    pass_on: Callable[[Any], Any]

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
    turns: int = 1,
    pass_on: Callable[[Any], Any] = lambda held: held,
    sees: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """`pass_on` swaps a tree of arrays for the next turn's. After `turns` swaps, each is back where it began.

    `sees` makes a mask from the queries' and the keys' places, where that is not the causal one.
    """
    settings = _Settings(scale, sees or partial(visible, window=window), cap, turns, pass_on)
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    mixed, log_total = _attend(settings, grouped, k, v, queries, keys)
    if sinks is not None:
        mixed *= jax.nn.sigmoid(log_total - sinks.reshape(log_total.shape[2:])).astype(mixed.dtype)
    return mixed.reshape(*q.shape[:3], -1)


def xla_attention(
    q: Array, k: Array, v: Array, segments: Array | None, *sinks: Array, block: int | None = None, **options: Any
) -> Array:
    """Of whole rows. Long ones take the loop here, whose program and temporaries do not grow with the blocks."""
    if (length := q.shape[1]) <= _LOOP_ABOVE_LENGTH:
        return blockwise_attention(q, k, v, segments, *sinks, block=block, **options)
    rows = q, k, v, jnp.ones(q.shape[:2], int) if segments is None else segments
    q, k, v, ids = (padded(x, {1: 2 * _BLOCK}) for x in rows)
    tokens = Tokens(jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape), ids)
    return split_attention(q, k, v, tokens, tokens, *sinks, **options)[:, :length]


def two_way_attention(q: Array, k: Array, v: Array, segments: Array, ahead: Array, **options: Any) -> Array:
    """Of whole rows, in which each query also sees `ahead` later keys of its segment."""
    length = q.shape[1]
    q, k, v, ids, ahead = (padded(x, {1: 2 * _BLOCK if length > 2 * _BLOCK else 2}) for x in (q, k, v, segments, ahead))
    places = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    tokens = Tokens(places, jnp.where(ids > 0, ids, -places), ahead)  # Padding sees only itself, and so costs little.
    return split_attention(q, k, v, tokens, tokens, **options)[:, :length]


def _in_blocks(tree: Any) -> Any:
    """[batch, count, ...] -> [blocks, batch, size, ...]. No block spans the two halves of a balanced shard."""
    count = jax.tree.leaves(tree)[0].shape[1]
    size = max(n for n in range(1, _BLOCK + 1) if (count if count % 2 else count // 2) % n == 0)
    return jax.tree.map(lambda x: x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1), tree)


def _joined(x: Array) -> Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])


def _weighted(scores: Array, shift: Array, v: Array) -> tuple[Array, Array]:
    """The softmax's numerator and denominator, over one block of keys."""
    weights = jnp.exp(scores - shift)
    mixed = jnp.einsum("bqhgk,bkhd->bqhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return mixed, weights.sum(-1, keepdims=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, q: Array, k: Array, v: Array, queries: Tokens, keys: Tokens) -> tuple[Array, Array]:
    def add_keys(q: Array, queries: Tokens, sums: Any, block: Any) -> tuple[Any, None]:
        (mixed, total, peak), (k, v, keys) = sums, block

        def added() -> Any:
            scores = settings.scores(q, k, mask)
            higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
            (more, more_total), fading = _weighted(scores, higher, v), jnp.exp(peak - higher)
            return fading * mixed + more, fading * total + more_total, higher

        mask = settings.mask(queries, keys)
        return lax.cond(mask.any(), added, lambda: sums), None

    def take_turn(carry: Any, _: None) -> tuple[Any, None]:
        sums, held = carry
        sums = lax.map(lambda x: lax.scan(partial(add_keys, *x[0]), x[1], held)[0], (asking, sums))
        return (sums, settings.pass_on(held)), None

    asking, totals = _in_blocks((q, queries)), jnp.zeros((*q.shape[:-1], 1))
    nothing = _in_blocks((jnp.zeros((*q.shape[:-1], v.shape[-1])), totals, totals + MASKED))
    (mixed, total, peak), _ = lax.scan(take_turn, (nothing, _in_blocks((k, v, keys))), length=settings.turns)[0]
    return _joined(mixed / total).astype(v.dtype), _joined(peak + jnp.log(total))


def _forward(settings: _Settings, *inputs: Any) -> tuple[Any, Any]:
    outputs = tuple(checkpoint_name(x, "context") for x in _attend(settings, *inputs))
    return outputs, (inputs, outputs)


def _backward(settings: _Settings, saved: Any, slopes: tuple[Array, Array]) -> tuple[Array | None, ...]:
    """Shifted by the known log of the total, each block's numerator and denominator are its terms of two plain sums."""
    (q, k, v, queries, keys), (mixed, log_total) = saved
    for_mixed = slopes[0].astype(jnp.float32)
    for_total = slopes[1] - (for_mixed * mixed).sum(-1, keepdims=True)

    def add_keys(asked: Any, dq: Array, block: Any) -> tuple[Array, Any]:
        (q, queries, shift, cotangents), ((k, v, keys), (dk, dv)) = asked, block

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

    asking = _in_blocks((q, queries, log_total, (for_mixed, for_total)))
    start = _in_blocks(jnp.zeros(q.shape)), _in_blocks(((k, v, keys), (jnp.zeros(k.shape), jnp.zeros(v.shape))))
    dq, (_, (dk, dv)) = lax.scan(take_turn, start, length=settings.turns)[0]
    return *(_joined(x).astype(q.dtype) for x in (dq, dk, dv)), None, None


_attend.defvjp(_forward, _backward)
