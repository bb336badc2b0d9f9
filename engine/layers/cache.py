"""Defines the caches that layers keep for decoding.

A layer's `cache_spec()` is any pytree of `KeyValueSpec` and `jax.ShapeDtypeStruct`. The layer is then called with the
same pytree, of `KeyValueCache` and arrays. Such an array is recurrent state: it has a row for each row of the call,
starts as zeros, and is replaced by the one that the layer returns.

The first axis of every stored array runs over batch shards, then stacked layers, then pages or slots. Each shard reads
and writes only its own part, in place.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from maxdeck.engine.parallel.mesh import Layout, as_spec
from maxdeck.kernels.paged_attention import Pages, Queries

ROLLBACK_TOKENS = 16  # A ring buffer holds this many extra tokens, so that as many draft tokens can be rolled back.
_STATIC = {"static": True}
_NOWHERE = jnp.iinfo(jnp.int32).max  # A write to this index is dropped.


@dataclass(frozen=True)
class KeyValueSpec:
    """Describes the keys and values that a layer stores for each token."""

    kv_heads: int
    dim: int
    dtype: str
    has_values: bool = True  # If false, the keys also serve as the values.
    window: int | None = None  # The layer never looks further back than this.
    stride: int = 1  # The layer stores one entry for this many tokens, and its positions count entries.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CacheIndex:
    """Says where the tokens of one call are in the cache. `Queries` describes the fields of the same names.

    A model with recurrent state has one span in each row. Any other has one row in each shard.
    """

    positions: Array  # [rows, width], with -1 for padding.
    token_spans: Array  # [rows, width]. Spans are numbered within their shard.
    slots: Array  # [shards * spans]: each span's slot within its shard.
    tables: Array  # [shards * spans, pages]
    spans: Array
    singles: Array
    blocks: Array
    layout: Layout = field(metadata=_STATIC)
    kernel: str = field(metadata=_STATIC)  # The implementation of paged attention.

    def per_shard(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Wraps `function(index, *arrays)` to run on each shard, and returns it as a function of the arrays."""
        return partial(self.layout.per_shard(function, (self.spec(), *in_specs), out_specs), self)

    def spec(self, *inner: tuple[str, ...]) -> PartitionSpec:
        """Returns the spec of an array that is split by batch shard, and then by these mesh axes."""
        return as_spec([self.layout.plan.in_use["batch"], *inner])


class CachedRows(NamedTuple):
    """Holds a copy of each row's keys and values."""

    keys: Array  # [rows, kv_heads, capacity, dim]
    values: Array
    positions: Array  # [rows, capacity]. An entry is stale if its position is negative, or beyond the row's newest.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyValueCache:
    """Holds a layer's keys and values in pages, which the page tables hand out to sequences.

    With `own_pages`, each slot has that many pages to itself instead. If `is_ring`, new positions overwrite old ones in
    them, which is all that a sliding window needs.
    """

    pages: Pages
    own_pages: int = field(default=0, metadata=_STATIC)
    is_ring: bool = field(default=False, metadata=_STATIC)
    layers: int = field(default=1, metadata=_STATIC)  # The number of stacked layers that it serves.
    index: CacheIndex | None = None  # This and `layer` are set during a call.
    layer: Array | None = None

    def appended(self, keys: Array, values: Array | None, positions: Array) -> "KeyValueCache":
        """Stores keys and values [rows, new, kv_heads, dim]. A position of -1 is padding, and changes nothing."""

        def on_shard(index: CacheIndex, pages: Pages, layer: Array, new: Array, positions: Array) -> Pages:
            spans = index.token_spans[:, : positions.shape[1]]
            ids = self._tables(index, pages, layer).at[spans, positions // pages.size].get(mode="clip")
            where = jnp.where(positions >= 0, ids, _NOWHERE), positions % pages.size
            scales = pages.scales
            if scales is not None:
                new, new_scales = _quantized(new)
                scales = scales.at[where].set(new_scales, mode="drop")
            return replace(pages, entries=pages.entries.at[where].set(new, mode="drop"), scales=scales)

        new = keys if values is None else jax.lax.collapse(jnp.stack([keys, values], 3), 2, 4)
        by_head = self._index.spec((), self._head_axes)
        write = self._index.per_shard(on_shard, (by_head, as_spec([]), by_head, self._index.spec()), by_head)
        return replace(self, pages=write(self.pages, self.layer, new, positions))

    def rows(self) -> CachedRows:
        """Returns a copy of all that each row has stored. It is for models with recurrent state, such as an indexer."""

        def on_shard(index: CacheIndex, pages: Pages, layer: Array) -> CachedRows:
            keys, values = pages.read(self._tables(index, pages, layer)[:, : self.own_pages or None])
            capacity = keys.shape[2]
            positions = jnp.broadcast_to(jnp.arange(capacity), (len(keys), capacity))
            if self.is_ring:
                newest = index.positions.max(1, keepdims=True)
                positions = newest - (newest - positions) % capacity
            return CachedRows(keys, values, positions)

        spec = self._index.spec
        by_head = spec(self._head_axes)
        out_specs = CachedRows._make([by_head, by_head, spec()])
        read = self._index.per_shard(on_shard, (spec((), self._head_axes), as_spec([])), out_specs)
        return read(self.pages, self.layer)

    def attended(
        self, kernel: Callable[..., Array], q: Array, earliest: Array, latest: Array, sinks: Array | None
    ) -> Array:
        """Calls a paged attention kernel on each shard, for q [rows, width, heads, dim]."""

        def on_shard(index: CacheIndex, pages: Pages, layer: Array, q: Array, visible: Any, sinks: Any) -> Array:
            by_token = (x.ravel() for x in (index.token_spans, *visible))
            queries = Queries(self._tables(index, pages, layer), *by_token, index.spans, index.singles, index.blocks)  # type: ignore[call-arg]
            return kernel(q.reshape(-1, *q.shape[2:]), pages, queries, sinks).reshape(q.shape)

        spec = self._index.spec
        is_shared = self.pages.kv_heads == 1  # Every device then has the one head of keys.
        query_axes = self._index.layout.mesh_axes("heads", q.shape[2]) if is_shared else self._head_axes
        specs = spec((), self._head_axes), as_spec([]), spec((), query_axes), spec(), as_spec([query_axes])
        attend = self._index.per_shard(on_shard, specs, spec((), query_axes))
        return attend(self.pages, self.layer, q, (earliest, latest), sinks)

    @property
    def _index(self) -> CacheIndex:
        assert self.index is not None
        return self.index

    @property
    def _head_axes(self) -> tuple[str, ...]:
        return self._index.layout.mesh_axes("kv_heads", self.pages.kv_heads)

    def _tables(self, index: CacheIndex, pages: Pages, layer: Array) -> Array:
        """Returns this layer's page table for each span of a shard."""
        tables = index.tables
        if self.own_pages:
            tables = index.slots[:, None] * self.own_pages + jnp.arange(tables.shape[1]) % self.own_pages
        return tables if self.layers == 1 else tables + layer * (len(pages.entries) // self.layers)


def _quantized(x: Array) -> tuple[Array, Array]:
    """Quantizes to int8, with one scale per head and token. Returns the values and the scales."""
    scale = jnp.abs(x).max(-1, initial=1e-20) / 127
    return jnp.clip(jnp.round(x.astype(jnp.float32) / scale[..., None]), -127, 127).astype(jnp.int8), scale


@dataclass(frozen=True)
class CacheSize:
    """Says how much a cache holds on each batch shard."""

    slots: int
    length: int  # The most tokens of one sequence.
    pages: int
    page_size: int
    longest_span: int  # The most tokens that one call appends to a sequence.
    in_int8: bool = False

    def stored(self, spec: Any, layout: Layout, layers: int = 1) -> Any:
        """Returns the abstract arrays that hold a `cache_spec()` for so many stacked layers."""

        def struct(units: int, shape: tuple[int, ...], dtype: Any, *axes: tuple[str, ...]) -> Any:
            sharding = jax.NamedSharding(layout.mesh, as_spec([layout.plan.in_use["batch"], *axes]))
            return jax.ShapeDtypeStruct((layout.ways("batch") * layers * units, *shape), dtype, sharding=sharding)

        def part(each: Any) -> Any:
            if not isinstance(each, KeyValueSpec):
                return struct(self.slots, each.shape, each.dtype, *_state_axes(layout, each.shape))
            own_pages = self._own_pages(each)
            count = self.slots * own_pages if own_pages else self.pages
            shape = self.page_size, each.kv_heads * (1 + each.has_values)
            axes = (), layout.mesh_axes("kv_heads", each.kv_heads)
            entries = struct(count, (*shape, each.dim), "int8" if self.in_int8 else each.dtype, *axes)
            scales = struct(count, shape, each.dtype, *axes) if self.in_int8 else None
            is_ring = bool(own_pages and each.window)
            return KeyValueCache(Pages(entries, scales, each.has_values), own_pages, is_ring, layers)

        return jax.tree.map(part, spec)

    def _own_pages(self, spec: KeyValueSpec) -> int:
        """Returns the pages that each slot has to itself, or 0 for a layer that uses the page tables."""
        if spec.stride > 1:
            return -(-self.length // (spec.stride * self.page_size))
        # A call stores all its keys before it attends, and its first token still needs a whole window.
        ring = -(-((spec.window or self.length) + self.longest_span + ROLLBACK_TOKENS) // self.page_size)
        return ring if ring * self.page_size < self.length else 0


def _state_axes(layout: Layout, shape: tuple[int, ...]) -> list[tuple[str, ...]]:
    """Returns the mesh axes that split one slot's state. A state of three axes is split by its first, the heads."""
    return [layout.mesh_axes("kv_heads", shape[0])] if len(shape) == 3 else []


def map_parts(on_kv_cache: Callable[..., Any], on_state: Callable[..., Any], *caches: Any) -> Any:
    """Maps `on_kv_cache` over the KeyValueCaches in `caches`, and `on_state` over the other arrays."""

    def is_kv_cache(part: Any) -> bool:
        return isinstance(part, KeyValueCache)

    return jax.tree.map(lambda *x: (on_kv_cache if is_kv_cache(x[0]) else on_state)(*x), *caches, is_leaf=is_kv_cache)


def opened(stored: Any, index: CacheIndex, layer: Array, layers: int) -> Any:
    """Returns the cache that one of `layers` stacked layers is called with."""

    def take(index: CacheIndex, state: Array, layer: Array) -> Array:
        rows = state.at[index.slots + layer * (len(state) // layers)].get(mode="clip")
        return jnp.where(jnp.expand_dims(index.positions[:, 0] > 0, range(1, rows.ndim)), rows, 0)

    def on_state(state: Array) -> Array:
        spec = index.spec(*_state_axes(index.layout, state.shape[1:]))
        return index.per_shard(take, (spec, as_spec([])), spec)(state, layer)

    return map_parts(lambda part: replace(part, index=index, layer=layer), on_state, stored)


def closed(stored: Any, updated: Any, index: CacheIndex, layer: Array, layers: int) -> Any:
    """Returns the stored cache with what a layer has returned written into it."""

    def put(index: CacheIndex, state: Array, rows: Array, layer: Array) -> Array:
        where = jnp.where(index.positions[:, 0] >= 0, index.slots + layer * (len(state) // layers), _NOWHERE)
        return state.at[where].set(rows, mode="drop")

    def on_state(state: Array, rows: Array) -> Array:
        spec = index.spec(*_state_axes(index.layout, state.shape[1:]))
        return index.per_shard(put, (spec, spec, as_spec([])), spec)(state, rows, layer) if state.size else state

    return map_parts(lambda old, new: replace(old, pages=new.pages), on_state, stored, updated)


@partial(jax.jit, static_argnums=(2, 3, 4), donate_argnums=0)
def copy_units(array: Array, moves: Array, sharding: jax.NamedSharding, layers: int, units: int) -> Array:
    """Copies pages or slots within a stored array, which has that many `units` of them for each of its `layers`.

    `moves` is [shards, count, (target, source)], with -1 for padding.
    """

    def on_shard(array: Array, moves: Array) -> Array:
        size = len(array) // (layers * units)
        rows = (jnp.arange(layers)[:, None, None, None] * units + moves[0, :, :, None]) * size + jnp.arange(size)
        targets = jnp.where(moves[0, :, :1] >= 0, rows[:, :, 0], _NOWHERE)
        return array.at[targets].set(array.at[rows[:, :, 1]].get(mode="clip"), mode="drop")

    if sharding.mesh.size == 1:
        return on_shard(array, moves)
    in_specs = sharding.spec, PartitionSpec(*sharding.spec[:1])
    copy = jax.shard_map(on_shard, mesh=sharding.mesh, in_specs=in_specs, out_specs=sharding.spec, check_vma=False)
    return copy(array, moves)
