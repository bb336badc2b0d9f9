"""Implements context parallelism, in which each shard holds part of every row.

These functions run on one shard, and fetch what it needs from the others. Each attention takes its kernel's arguments:
this shard's q, k and v, the segment ids of the whole rows, and sinks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxdeck.engine.plan.sharding import MeshAxes
from maxdeck.kernels.flash_attention import MaskInputs, flash_attention

Attend = Callable[..., Array]


def ulysses_attention(attend: Attend, axes: MeshAxes) -> Attend:
    """Wraps `attend` as Ulysses attention: an all-to-all trades a shard of tokens for a shard of heads, and back."""

    def ulysses(q: Array, k: Array, v: Array, *rest: Any) -> Array:
        output = attend(*(lax.all_to_all(x, axes, 2, 1, tiled=True) for x in (q, k, v)), *rest)
        return lax.all_to_all(output, axes, 1, 2, tiled=True)

    return ulysses if axes else attend


def with_halo(attend: Attend, axes: MeshAxes, reach: int) -> Attend:
    """Wraps sliding-window attention so that each shard first receives the previous shard's last `reach` keys.

    The window must reach no further than that shard. The halo counts as one more document.
    """

    def extended(q: Array, k: Array, v: Array, segments: Array, *rest: Any) -> Array:
        length = q.shape[1]
        onward = [(n, n + 1) for n in range(lax.axis_size(axes) - 1)]
        k, v = (jnp.concatenate([lax.ppermute(x[:, length - reach :], axes, onward), x], 1) for x in (k, v))
        before = jnp.pad(segments, ((0, 0), (reach, 0)), constant_values=-1)
        seen = lax.dynamic_slice_in_dim(before, lax.axis_index(axes) * length, reach + length, 1)
        renumbered = 1 + jnp.cumsum(jnp.diff(seen, prepend=seen[:, :1]) != 0, 1)
        return attend(jnp.pad(q, ((0, 0), (reach, 0), (0, 0), (0, 0))), k, v, renumbered, *rest)[:, reach:]

    return extended


def load_balanced_positions(length: int, shards: int, is_balanced: bool) -> np.ndarray:
    """Returns the positions of each shard's queries, [shards, count].

    With `is_balanced`, each shard gets one early and one late chunk, so that all shards attend to equally many keys.
    """
    if not is_balanced:
        return np.arange(length).reshape(shards, -1)
    order = [sorted((n, 2 * shards - 1 - n), key=lambda chunk: chunk % 2) for n in range(shards)]
    return np.arange(length).reshape(2 * shards, -1)[np.array(order)].reshape(shards, -1)


def _load_balanced(x: Array, axes: MeshAxes, is_balanced: bool, *, back: bool = False) -> Array:
    """Permutes x between shards into the load-balanced order, or `back` from it.

    Every shard has one even chunk and one odd chunk, both before and after.
    """
    if not is_balanced:
        return x
    shards = lax.axis_size(axes)
    halves = []
    for parity, half in enumerate(jnp.split(x, 2, 1)):
        moves = [(chunk // 2, min(chunk, 2 * shards - 1 - chunk)) for chunk in range(parity, 2 * shards, 2)]
        halves.append(lax.ppermute(half, axes, [move[::-1] for move in moves] if back else moves))
    return jnp.concatenate(halves, 1)


def _tokens(places: Array, segments: Array) -> MaskInputs:
    return MaskInputs(jnp.broadcast_to(places, (len(segments), len(places))), segments[:, places])


def all_gather_attention(axes: MeshAxes, is_balanced: bool, fused: Attend | None, **options: Any) -> Attend:
    """Returns an attention that all-gathers the keys and values.

    `fused` is a kernel that takes the `indices` of the queries, if the platform has one.
    """

    def attend(q: Array, k: Array, v: Array, segments: Array, *sinks: Array) -> Array:
        places = load_balanced_positions(segments.shape[1], lax.axis_size(axes), is_balanced)
        indices = jnp.asarray(places)[lax.axis_index(axes)]
        q = _load_balanced(q, axes, is_balanced)
        k, v = lax.all_gather((k, v), axes, axis=1, tiled=True)
        if fused:
            output = fused(q, k, v, segments, *sinks, indices=indices, **options)
        else:
            tokens = _tokens(indices, segments), _tokens(jnp.arange(places.size), segments)
            output = flash_attention(q, k, v, *tokens, *sinks, **options)
        return _load_balanced(output, axes, is_balanced, back=True)

    return attend


def ring_attention(axes: MeshAxes, is_balanced: bool, fused: Attend | None, **options: Any) -> Attend:
    """Returns ring attention, in which keys and values rotate from shard to shard and no shard holds them all.

    `fused` is a kernel with the arguments of `splash_ring_attention`, if the platform has one.
    """

    def attend(q: Array, k: Array, v: Array, segments: Array, *sinks: Array) -> Array:
        shards = lax.axis_size(axes)
        places = jnp.asarray(load_balanced_positions(segments.shape[1], shards, is_balanced))[lax.axis_index(axes)]
        rotate = partial(lax.ppermute, axis_name=axes, perm=[(n, (n + 1) % shards) for n in range(shards)])
        q, k, v = (_load_balanced(x, axes, is_balanced) for x in (q, k, v))
        tokens = _tokens(places, segments)
        if fused:
            output = fused(q, k, v, places, tokens.segments, *sinks, ring_steps=shards, rotate=rotate, **options)
        else:
            output = flash_attention(q, k, v, tokens, tokens, *sinks, ring_steps=shards, rotate=rotate, **options)
        return _load_balanced(output, axes, is_balanced, back=True)

    return attend


def context_parallel_recurrence(
    rule: Callable[..., tuple[Array, Array]], axes: MeshAxes
) -> Callable[..., tuple[Array, Array]]:
    """Wraps a recurrence of `kernels.delta_rule` so that all the shards of a row run at the same time.

    The recurrence is affine in its initial state. Each shard starts from [0, identity], which yields that affine map. A
    scan over the shards' maps then gives each shard its true initial state.
    """

    def parallel_rule(q: Array, k: Array, v: Array, *rest: Array) -> tuple[Array, Array]:
        *rest_of_inputs, first = rest
        size = v.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(k.shape[-1]), (*first.shape[:-1], k.shape[-1]))
        wide = jnp.concatenate([v, jnp.zeros_like(k)], -1)
        output, state = rule(q, k, wide, *rest_of_inputs, jnp.concatenate([jnp.zeros_like(first), identity], -1))
        maps = lax.all_gather(state[None], axes, tiled=True)  # JAX's vmap misplaces an axis of the untiled gradient.
        last, starts = lax.scan(lambda s, x: (x[..., :size] + x[..., size:] @ s, s), first, maps)
        return output[..., :size] + jnp.einsum(
            "blhk,bhkv->blhv", output[..., size:], starts[lax.axis_index(axes)]
        ), last

    return parallel_rule if axes else rule
