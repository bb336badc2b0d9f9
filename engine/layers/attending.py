"""From queries, keys and values to their mixture: over whole rows by a kernel, over a cache, or over picked keys."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache
from maxdeck.engine.layers.indexer import IndexerShape, Keys, Selection, places_of, selected_attention
from maxdeck.engine.layers.kernel_choice import attention_kernel
from maxdeck.kernels.attention import group_heads, masked_attention, ungroup_heads, visible
from maxdeck.kernels.sparse_attention import Places

Seen = KeyValueCache | tuple[Array, Array]  # Without a cache, keys and values [batch, length, kv_heads, dim].


def require_even_split(heads: int, build: Build) -> None:
    if heads % build.layout.ways("heads"):
        fitting = ", ".join(str(ways) for ways in range(1, heads + 1) if heads % ways == 0)
        raise InputError(f"ici_tensor_parallelism must divide the {heads} query heads: one of {fitting}.")


@dataclass(frozen=True)
class Attending:
    build: Build
    scale: float
    window: int | None = None
    is_chunked: bool = False  # The window does not slide: each document is cut into chunks of that length.
    cap: float | None = None
    indexer: IndexerShape | None = None

    def __call__(
        self, q: Array, seen: Seen, ctx: Context, sinks: Array | None = None, selection: Selection | None = None
    ) -> Array:
        if selection and self.indexer:
            sees_all = selection.picks is None and (self.indexer.keeps_tail or self.indexer.keys.size == 1)
            if selection.lesson or not sees_all:
                return self._over_picks(q, seen, ctx, sinks, selection, self.indexer)
        if isinstance(seen, KeyValueCache):
            return self._over_cache(q, seen, ctx.real_positions, sinks)
        return self._over_rows(q, *seen, ctx, sinks)

    def _over_rows(self, q: Array, k: Array, v: Array, ctx: Context, sinks: Array | None) -> Array:
        build, layout, segments = self.build, self.build.layout, ctx.segments
        copies = math.lcm(k.shape[2], layout.ways("heads")) // k.shape[2]  # Each shard needs whole heads.
        if copies > 1:
            k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
        if self.is_chunked and self.window and self.window < q.shape[1]:  # Each chunk is then a document.
            segments = jnp.where(segments > 0, jnp.cumsum(ctx.positions % self.window == 0, 1), 0)
            build = replace(build, max_segments=build.max_segments and build.max_segments + q.shape[1] // self.window)
        extras = {} if self.cap is None else {"cap": self.cap}
        kernel = attention_kernel(build, is_plain=sinks is None and self.cap is None)
        heads, rows = layout.spec(q.shape, ("batch", None, "heads", None)), layout.by_example(segments.shape).spec
        specs, arrays = [heads, heads, heads, rows], [q, k, v, None if build.max_segments == 1 else segments]
        if sinks is not None:
            specs, arrays = [*specs, layout.spec(sinks.shape, ("heads",))], [*arrays, sinks]
        return layout.per_shard(partial(kernel, scale=self.scale, window=self.window, **extras), tuple(specs), heads)(
            *arrays
        )

    def _over_cache(self, q: Array, seen: KeyValueCache, positions: Array, sinks: Array | None) -> Array:
        mask = visible(positions, seen.positions, self.window)
        if self.is_chunked and self.window:
            mask &= positions[:, :, None] // self.window == seen.positions[:, None] // self.window
        grouped = group_heads(q, seen.keys.shape[1])
        return ungroup_heads(
            masked_attention(grouped, seen.keys, seen.values, mask, sinks, scale=self.scale, cap=self.cap)
        )

    def _over_picks(
        self, q: Array, seen: Seen, ctx: Context, sinks: Array | None, selection: Selection, indexer: IndexerShape
    ) -> Array:
        if isinstance(seen, KeyValueCache):
            k, v, places = seen.keys, seen.values, Places(seen.positions, jnp.ones_like(seen.positions))
        else:
            k, v, places = seen[0].swapaxes(1, 2), seen[1].swapaxes(1, 2), places_of(ctx)
        ends_entry = (places.positions >= 0) & ((places.positions + 1) % indexer.keys.size == 0)
        entries = jnp.cumsum(ends_entry, 1) - ends_entry

        def keys_for(queries: Places, start: Array) -> Keys:
            return Keys(k, v, queries.sees(places), entries)

        return selected_attention(q, keys_for, selection, ctx, sinks, scale=self.scale, keeps_tail=indexer.keeps_tail)
