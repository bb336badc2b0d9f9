"""Computes flash attention in plain XLA, for keys that may arrive in the steps of ring attention.

Tokens carry their indices in the row, so a shard may hold any of them in any order. A pair of blocks that is fully
masked is skipped. The backward pass goes round the ring again, and so saves only this shard's keys.
`attention.reference_attention` is the reference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from maxdeck.kernels.attention import MASKED, blockwise_attention, causal_mask, softcap
from maxdeck.kernels.blocks import join_blocks, padded, split_into_blocks

BLOCK = 512
LOOP_ABOVE_LENGTH = 4096


class MaskInputs(NamedTuple):
    """Holds what the mask needs to know about each query or key. Each array is [batch, count]."""

    indices: Array  # Each token's index in the whole row.
    segments: Array
    ahead: Array | None = None  # How many later tokens a query attends to.


@dataclass(frozen=True)
class _Settings:
    scale: float
    mask_function: Callable[..., Array]
    cap: float | None
    block: int
    ring_steps: int
    rotate: Callable[[Any], Any]

    def blocked(self, tree: Any) -> Any:
        """Splits arrays into the largest equal blocks that do not span the two halves of a load-balanced shard."""
        count = jax.tree.leaves(tree)[0].shape[1]
        size = max(n for n in range(1, self.block + 1) if (count if count % 2 else count // 2) % n == 0)
        return jax.tree.map(partial(split_into_blocks, size=size), tree)

    def mask(self, queries: MaskInputs, keys: MaskInputs) -> Array:
        same_segment = queries.segments[:, :, None] == keys.segments[:, None]
        mask_function = (
            self.mask_function if queries.ahead is None else partial(self.mask_function, ahead=queries.ahead)
        )
        return (mask_function(queries.indices, keys.indices) & same_segment)[:, :, None, None]

    def scores(self, q: Array, k: Array, mask: Array) -> Array:
        scores = self.scale * jnp.einsum("bqhgd,bkhd->bqhgk", q, k, preferred_element_type=jnp.float32)
        return jnp.where(mask, softcap(scores, self.cap), MASKED)


def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    queries: MaskInputs,
    keys: MaskInputs,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    block: int | None = None,
    ring_steps: int = 1,
    rotate: Callable[[Any], Any] = lambda held: held,
    mask_function: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """Attends the queries to the keys that arrive in `ring_steps` steps, with an online softmax.

    `rotate` exchanges a pytree of arrays for that of the next step. After `ring_steps` exchanges, each is back where it
    began. `mask_function` replaces the causal mask, and takes the queries' and the keys' indices.
    """
    settings = _Settings(
        scale, mask_function or partial(causal_mask, window=window), cap, block or BLOCK, ring_steps, rotate
    )
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    output, logsumexp = _attend(settings, grouped, k, v, queries, keys)
    if sinks is not None:
        output *= jax.nn.sigmoid(logsumexp - sinks.reshape(logsumexp.shape[2:])).astype(output.dtype)
    return output.reshape(*q.shape[:3], -1)


def flash_attention_over_rows(
    q: Array, k: Array, v: Array, tokens: MaskInputs, *sinks: Array, block: int | None = None, **options: Any
) -> Array:
    """Runs `flash_attention` on unsharded rows, padded to whole blocks with tokens of a segment of their own."""
    length = q.shape[1]
    pair = 2 * (block or BLOCK)
    q, k, v, tokens = jax.tree.map(lambda x: padded(x, {1: pair if length > pair else 2}), (q, k, v, tokens))
    tokens = tokens._replace(segments=tokens.segments.at[:, length:].set(-length))
    return flash_attention(q, k, v, tokens, tokens, *sinks, block=block, **options)[:, :length]


def xla_attention(q: Array, k: Array, v: Array, segments: Array | None, *sinks: Array, **options: Any) -> Array:
    """Computes causal attention in plain XLA, with the arguments of `attention.reference_attention`.

    Short rows use `blockwise_attention`. Long rows use the loop here, whose program and temporaries have a fixed size.
    """
    if q.shape[1] <= LOOP_ABOVE_LENGTH:
        return blockwise_attention(q, k, v, segments, *sinks, **options)
    indices = jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2])
    tokens = MaskInputs(indices, jnp.ones_like(indices) if segments is None else segments)
    return flash_attention_over_rows(q, k, v, tokens, *sinks, **options)


def bidirectional_attention(
    q: Array, k: Array, v: Array, segments: Array, ahead: Array, *sinks: Array, **options: Any
) -> Array:
    """Computes attention in which each query also attends to `ahead` [batch, length] later keys of its segment.

    A padding token attends only to itself, and so costs little.
    """
    indices = jnp.broadcast_to(jnp.arange(q.shape[1]), q.shape[:2])
    tokens = MaskInputs(indices, jnp.where(segments > 0, segments, -indices), ahead)
    return flash_attention_over_rows(q, k, v, tokens, *sinks, **options)


def _weighted(scores: Array, shift: Array, v: Array) -> tuple[Array, Array]:
    """Returns the softmax's numerator and denominator over one block of keys."""
    weights = jnp.exp(scores - shift)
    output = jnp.einsum("bqhgk,bkhd->bqhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return output, weights.sum(-1, keepdims=True)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    settings: _Settings, q: Array, k: Array, v: Array, queries: MaskInputs, keys: MaskInputs
) -> tuple[Array, Array]:
    def add_keys(q: Array, queries: MaskInputs, sums: Any, block: Any) -> tuple[Any, None]:
        output, total, row_max = sums
        k, v, keys = block

        def added() -> Any:
            scores = settings.scores(q, k, mask)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            more, more_total = _weighted(scores, new_max, v)
            rescale = jnp.exp(row_max - new_max)
            return rescale * output + more, rescale * total + more_total, new_max

        mask = settings.mask(queries, keys)
        return lax.cond(mask.any(), added, lambda: sums), None

    def ring_step(carry: Any, _: None) -> tuple[Any, None]:
        sums, held = carry
        sums = lax.map(lambda x: lax.scan(partial(add_keys, *x[0]), x[1], held)[0], (query_blocks, sums))
        return (sums, settings.rotate(held)), None

    query_blocks = settings.blocked((q, queries))
    totals = jnp.zeros((*q.shape[:-1], 1))
    initial = settings.blocked((jnp.zeros((*q.shape[:-1], v.shape[-1])), totals, totals + MASKED))
    (output, total, row_max), _ = lax.scan(
        ring_step, (initial, settings.blocked((k, v, keys))), length=settings.ring_steps
    )[0]
    return join_blocks(output / total).astype(v.dtype), join_blocks(row_max + jnp.log(total))


def _forward(settings: _Settings, *inputs: Any) -> tuple[Any, Any]:
    outputs = tuple(checkpoint_name(x, "context") for x in _attend(settings, *inputs))
    return outputs, (inputs, outputs)


def _backward(settings: _Settings, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Array | None, ...]:
    """Sums the VJPs of all pairs of blocks. Once scores are shifted by the saved logsumexp, these are independent."""
    (q, k, v, queries, keys), (output, logsumexp) = saved
    d_output = cotangents[0].astype(jnp.float32)
    d_total = cotangents[1] - (d_output * output).sum(-1, keepdims=True)

    def add_keys(query_block: Any, dq: Array, block: Any) -> tuple[Array, Any]:
        q, queries, shift, cotangents = query_block
        (k, v, keys), (dk, dv) = block

        def added() -> Any:
            more = jax.vjp(lambda q, k, v: _weighted(settings.scores(q, k, mask), shift, v), q, k, v)[1](cotangents)
            return dq + more[0], (dk + more[1], dv + more[2])

        mask = settings.mask(queries, keys)
        return lax.cond(mask.any(), added, lambda: (dq, (dk, dv)))

    def ring_step(carry: Any, _: None) -> tuple[Any, None]:
        dq, (held, d_held) = carry
        d_held, dq = lax.scan(
            lambda d, x: lax.scan(partial(add_keys, x[0]), x[1], (held, d))[::-1], d_held, (query_blocks, dq)
        )
        return (dq, settings.rotate((held, d_held))), None

    query_blocks = settings.blocked((q, queries, logsumexp, (d_output, d_total)))
    held = settings.blocked(((k, v, keys), (jnp.zeros(k.shape), jnp.zeros(v.shape))))
    dq, (_, (dk, dv)) = lax.scan(ring_step, (settings.blocked(jnp.zeros(q.shape)), held), length=settings.ring_steps)[0]
    return *(join_blocks(x).astype(q.dtype) for x in (dq, dk, dv)), None, None


_attend.defvjp(_forward, _backward)
