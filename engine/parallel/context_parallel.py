"""Context parallelism: each shard has a part of every row. These run on one shard, and get what it needs of the rest.

Attention takes its kernel's arguments: this shard's q, k and v, the segments of the whole rows, and sinks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxdeck.engine.plan.sharding import MeshAxes
from maxdeck.kernels.split_attention import Tokens, split_attention

Attend = Callable[..., Array]


def with_heads_swapped(attend: Attend, axes: MeshAxes) -> Attend:
    """Ulysses: a shard trades its part of the tokens for a part of the heads, and back."""

    def swapped(q: Array, k: Array, v: Array, *rest: Any) -> Array:
        mixed = attend(*(lax.all_to_all(x, axes, 2, 1, tiled=True) for x in (q, k, v)), *rest)
        return lax.all_to_all(mixed, axes, 1, 2, tiled=True)

    return swapped if axes else attend


def with_halo(attend: Attend, axes: MeshAxes, reach: int) -> Attend:
    """For a window that reaches no further than the shard before. The halo counts as one more document."""

    def extended(q: Array, k: Array, v: Array, segments: Array, *rest: Any) -> Array:
        length = q.shape[1]
        onward = [(n, n + 1) for n in range(lax.axis_size(axes) - 1)]
        k, v = (jnp.concatenate([lax.ppermute(x[:, length - reach :], axes, onward), x], 1) for x in (k, v))
        before = jnp.pad(segments, ((0, 0), (reach, 0)), constant_values=-1)
        seen = lax.dynamic_slice_in_dim(before, lax.axis_index(axes) * length, reach + length, 1)
        renumbered = 1 + jnp.cumsum(jnp.diff(seen, prepend=seen[:, :1]) != 0, 1)
        return attend(jnp.pad(q, ((0, 0), (reach, 0), (0, 0), (0, 0))), k, v, renumbered, *rest)[:, reach:]

    return extended


def dealt_places(length: int, shards: int, is_balanced: bool) -> np.ndarray:
    """[shards, count]: whose queries each shard takes. An early and a late chunk together always see as many keys."""
    if not is_balanced:
        return np.arange(length).reshape(shards, -1)
    order = [sorted((n, 2 * shards - 1 - n), key=lambda chunk: chunk % 2) for n in range(shards)]
    return np.arange(length).reshape(2 * shards, -1)[np.array(order)].reshape(shards, -1)


def _dealt(x: Array, axes: MeshAxes, is_balanced: bool, *, back: bool = False) -> Array:
    """To the order of `dealt_places`. Every shard has one even chunk and one odd, before and after."""
    if not is_balanced:
        return x
    shards = lax.axis_size(axes)
    halves = []
    for parity, half in enumerate(jnp.split(x, 2, 1)):
        moves = [(chunk // 2, min(chunk, 2 * shards - 1 - chunk)) for chunk in range(parity, 2 * shards, 2)]
        halves.append(lax.ppermute(half, axes, [move[::-1] for move in moves] if back else moves))
    return jnp.concatenate(halves, 1)


def _tokens(places: Array, segments: Array) -> Tokens:
    return Tokens(jnp.broadcast_to(places, (len(segments), len(places))), segments[:, places])


def over_gathered_keys(axes: MeshAxes, is_balanced: bool, fused: Attend | None, **options: Any) -> Attend:
    """`fused` is a kernel that takes `places` and `shard`, if the platform has one."""

    def attend(q: Array, k: Array, v: Array, segments: Array, *sinks: Array) -> Array:
        places = dealt_places(segments.shape[1], lax.axis_size(axes), is_balanced)
        shard = lax.axis_index(axes)
        q = _dealt(q, axes, is_balanced)
        (k, v) = lax.all_gather((k, v), axes, axis=1, tiled=True)
        if fused:
            mixed = fused(q, k, v, segments, *sinks, places=places, shard=shard, **options)
        else:
            tokens = _tokens(jnp.asarray(places)[shard], segments), _tokens(jnp.arange(places.size), segments)
            mixed = split_attention(q, k, v, *tokens, *sinks, **options)
        return _dealt(mixed, axes, is_balanced, back=True)

    return attend


def around_a_ring(axes: MeshAxes, is_balanced: bool, **options: Any) -> Attend:
    """Keys and values travel from shard to shard, and none holds them all."""

    def attend(q: Array, k: Array, v: Array, segments: Array, *sinks: Array) -> Array:
        shards = lax.axis_size(axes)
        places = jnp.asarray(dealt_places(segments.shape[1], shards, is_balanced))[lax.axis_index(axes)]
        pass_on = partial(lax.ppermute, axis_name=axes, perm=[(n, (n + 1) % shards) for n in range(shards)])
        (q, k, v) = (_dealt(x, axes, is_balanced) for x in (q, k, v))
        tokens = _tokens(places, segments)
        mixed = split_attention(q, k, v, tokens, tokens, *sinks, ring_steps=shards, rotate=pass_on, **options)
        return _dealt(mixed, axes, is_balanced, back=True)

    return attend


def with_state_passed(rule: Callable[..., tuple[Array, Array]], axes: MeshAxes) -> Callable[..., tuple[Array, Array]]:
    """For a recurrence of `kernels.delta_rule`, which is linear in its first state. So no shard waits for another:
    each starts from an empty state beside the identity, and learns what it would have made of any state.
    """

    def passed(q: Array, k: Array, v: Array, *rest: Array) -> tuple[Array, Array]:
        *rest_of_inputs, first = rest
        size = v.shape[-1]
        identity = jnp.broadcast_to(jnp.eye(k.shape[-1]), (*first.shape[:-1], k.shape[-1]))
        wide = jnp.concatenate([v, jnp.zeros_like(k)], -1)
        mixed, state = rule(q, k, wide, *rest_of_inputs, jnp.concatenate([jnp.zeros_like(first), identity], -1))
        last, starts = lax.scan(lambda s, x: (x[..., :size] + x[..., size:] @ s, s), first, lax.all_gather(state, axes))
        return mixed[..., :size] + jnp.einsum("blhk,bhkv->blhv", mixed[..., size:], starts[lax.axis_index(axes)]), last

    return passed if axes else rule
