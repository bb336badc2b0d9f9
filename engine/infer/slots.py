"""Manages a model's paged KV cache. Each sequence has a slot, which holds its page table and any recurrent state.

One operation, "append some tokens to some slots", serves prefill, decoding and the verification of drafts.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.data.media.placeholders import PlacedMedia
from maxdeck.engine.infer.batch_layout import Pieces, arrange, next_power
from maxdeck.engine.infer.forward import CachedForward, CallInputs, decoding_stack
from maxdeck.engine.infer.media import MediaFeeder, SlotMedia
from maxdeck.engine.infer.pages import PageTables
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.cache import (
    ROLLBACK_TOKENS,
    CacheIndex,
    CacheSize,
    KeyValueCache,
    KeyValueSpec,
    copy_units,
    map_parts,
)
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.kernel_checks import with_working_kernels
from maxdeck.engine.layers.kernel_registry import name_in_use
from maxdeck.engine.layers.stack import Stack, label
from maxdeck.engine.layers.state import Arrays

PAGE_SIZE = 64
CHUNK_TOKENS = 256
_KERNEL_KEY = "paged_attention_kernel"
HiddenAt = Callable[[Sequence[tuple[int, int]]], Array]  # It maps pairs of a slot and a position to [places, embed].


class Appended(NamedTuple):
    """Holds the hidden states of a call."""

    hidden: Array  # [rows, width, embed]
    firsts: dict[int, int]  # Where each slot's first new token is, counting along the rows.


def longest_span(stack: Stack, chunk_tokens: int) -> int:
    """Returns how many of a call's tokens may belong to one sequence. A ring buffer has to be that much longer."""
    specs = jax.tree.leaves([block.cache_spec() for _, block in stack.blocks()])
    windows = [spec.window or chunk_tokens if isinstance(spec, KeyValueSpec) else 0 for spec in specs]
    return min(chunk_tokens, max(CHUNK_TOKENS, min(windows)))


def cache_size(
    model: Decoder, slots: int, length: int, pages: int, chunk_tokens: int, in_int8: bool, page_size: int = PAGE_SIZE
) -> CacheSize:
    """Returns the size of one shard's cache. The tokens of an image come in one call, however many they are."""
    span = length if model.shape.towers else max(longest_span(model.layers, chunk_tokens), ROLLBACK_TOKENS)
    return CacheSize(slots, length, pages, longest_span=span, page_size=page_size, in_int8=in_int8)


class Slots:
    """Holds `count` sequences of up to `length` tokens, in a cache of `tokens` in all, and runs the model on them.

    With `of_predictor`, the cache and the calls are those of the model's first MTP layer. That layer needs the main
    model's hidden states, which slots with `keeps_hidden` store. With `keeps_routes`, slots store each token's experts
    instead. With `takes_drafts`, a recurrent state can be rolled back. `bank_size` is the number of adapters in the
    model's bank.
    """

    def __init__(
        self,
        model: Decoder,
        arrays: Arrays,
        count: int,
        length: int,
        *,
        tokens: int | None = None,
        chunk_tokens: int = CHUNK_TOKENS,
        page_size: int = PAGE_SIZE,
        in_int8: bool = False,
        takes_drafts: bool = False,
        keeps_hidden: bool = False,
        keeps_routes: bool = False,
        of_predictor: bool = False,
        bank_size: int = 0,
    ) -> None:
        layout = model.build.layout
        stack = decoding_stack(model, of_predictor)
        specs = jax.tree.leaves([block.cache_spec() for _, block in stack.blocks()])
        states = [spec for spec in specs if not isinstance(spec, KeyValueSpec)]
        self.model = model
        self.length = length
        self.shards = layout.ways("batch")
        self.per_shard = -(-count // self.shards)
        self.count = self.per_shard * self.shards
        self.chunk_tokens = chunk_tokens
        self.longest_span = longest_span(stack, chunk_tokens)
        self.keeps_routes = keeps_routes
        self.bank_size = bank_size
        self.has_rows = bool(states)  # Layers with a recurrent state need each sequence in a row of its own.
        self.has_state = any(state.size for state in states)
        per_slot = -(-length // page_size)
        pages = self.per_shard * per_slot if tokens is None else max(per_slot, tokens // (self.shards * page_size))
        stored_slots = self.per_shard * (2 if takes_drafts and self.has_state else 1)  # A snapshot needs a second.
        self.size = cache_size(model, stored_slots, length, pages, chunk_tokens, page_size=page_size, in_int8=in_int8)
        stored = stack.stored_caches(self.size)
        self._layers = {label(layers): len(layers) for layers, _ in stack.blocks()}
        rings = map_parts(lambda part: [part.own_pages * page_size] * part.is_ring, lambda _: [], stored)
        self._smallest_ring = min(jax.tree.leaves(rings), default=math.inf)
        self._routes_shape = stack.routes_shape() if keeps_routes else ()
        kept = (math.prod(self._routes_shape), "int16") if keeps_routes else (model.shape.norm.size, model.build.dtype)
        track = KeyValueSpec(1, *kept, has_values=False) if keeps_hidden or keeps_routes else None
        track = replace(self.size, in_int8=False).stored(track, layout)
        self.caches, self._track = jax.tree.map(_zeros, (stored, track))
        self.newest = _zeros(jax.ShapeDtypeStruct((self.count,), jnp.int32, sharding=layout.replicated))
        self._kernel = _working_kernel(model, stack, page_size)
        self._forward = CachedForward(model, stored, of_predictor=of_predictor, keeps_routes=keeps_routes)
        self._feeder = MediaFeeder(model) if model.shape.towers else None
        self._read_track = jax.jit(read_track, out_shardings=layout.replicated)
        self.use_weights(arrays)

    def use_weights(self, arrays: Arrays) -> None:
        """Switches to these weights, and empties all slots."""
        size = self.size
        self.arrays = arrays
        self.head = self._forward.use_weights(arrays)
        self.tokens: list[list[int]] = [[] for _ in range(self.count)]
        self.media = [SlotMedia.of((), self.length)] * self.count
        self.adapters = [0] * self.count  # As in `GenerationRequest.adapter`.
        self.pages = [PageTables(self.per_shard, size.length, size.pages, size.page_size) for _ in range(self.shards)]
        # The greatest length that each slot has had. Reaching it overwrote the oldest entries of ring buffers.
        self._reached = [0] * self.count
        self._slot_copies = [dict[int, int]() for _ in range(self.shards)]  # As `PageTables.take_copies`, for slots.

    def shard_of(self, slot: int) -> int:
        """Returns the batch shard that holds a slot."""
        return slot // self.per_shard

    def usable(self, slot: int, length: int) -> int:
        """Returns `length` if the slot can continue from its first `length` tokens, or else 0."""
        reached = self._reached[slot]
        can_rewind = not self.has_state and (reached <= self._smallest_ring or reached - length <= ROLLBACK_TOKENS)
        return length if can_rewind or length == len(self.tokens[slot]) else 0

    def start(self, slot: int, source: int, length: int, media: Sequence[PlacedMedia] = (), adapter: int = 0) -> None:
        """Starts a new sequence in `slot` from the first `length` tokens of `source`, which must be `usable`.

        `source` must be on the same shard, and may be `slot` itself.
        """
        if media or self.media[slot].media:
            self.media[slot] = SlotMedia.of(media, self.length)
        self.adapters[slot] = adapter
        shard, local = divmod(slot, self.per_shard)
        self.pages[shard].share(local, source % self.per_shard, length)
        if length and source != slot:
            self._copy_slot(shard, local, source % self.per_shard)
        self.tokens[slot] = self.tokens[source][:length]
        self._reached[slot] = self._reached[source] if length else 0

    def reserve(self, slot: int, length: int, idle: Iterable[int] = ()) -> bool:
        """Gives a slot the pages to grow to `length` tokens, and returns whether there were enough.

        While too few are free, it empties the `idle` slots of its shard, in order.
        """
        shard, local = divmod(slot, self.per_shard)
        victims = (other for other in idle if self.shard_of(other) == shard and other != slot)
        while not self.pages[shard].reserve(local, len(self.tokens[slot]), min(length, self.length)):
            if (victim := next(victims, None)) is None:
                return False
            self.start(victim, victim, 0)
        return True

    def append(self, pieces: Pieces, hidden_at: HiddenAt | None = None) -> Appended:
        """Appends each piece to its slot. An MTP layer gets the hidden state before each token from `hidden_at`."""
        layout = self.model.build.layout
        starts = {slot: len(self.tokens[slot]) for slot in pieces}
        for slot, piece in pieces.items():
            has_pages = self.reserve(slot, starts[slot] + len(piece))
            assert has_pages, "The caller must reserve pages first if they can run out."
        self._make_copies()
        tables = [each.tables for each in self.pages]
        tokens, firsts, arrays = arrange(pieces, starts, tables, self.has_rows, layout.platform)
        index = CacheIndex(**arrays, layout=layout, kernel=self._kernel)
        hidden = None
        extras: dict[str, Any] = {}
        if hidden_at:
            places = [(next(iter(pieces)), 0)] * tokens.size
            for slot, first in firsts.items():
                places[first : first + len(pieces[slot])] = [(slot, starts[slot] + n) for n in range(len(pieces[slot]))]
            hidden = hidden_at(places)
        if self._feeder:
            spans = {slot: slice(start, start + len(pieces[slot])) for slot, start in starts.items()}
            by_first = {firsts[slot]: (self.media[slot], span) for slot, span in spans.items()}
            extras |= self._feeder(self.arrays, by_first, tokens.shape)
        if self.bank_size:
            adapters = np.zeros(tokens.shape, np.int32)
            for slot, first in firsts.items():
                adapters.flat[first : first + len(pieces[slot])] = self.adapters[slot]
            extras["adapters"] = adapters[..., None] == 1 + np.arange(self.bank_size)
        inputs = CallInputs._make([tokens, index, self.newest, hidden, extras])
        hidden, self._track = self._forward(self.caches, self._track, inputs)
        for slot, piece in pieces.items():
            self.tokens[slot] += piece
            self._reached[slot] = max(self._reached[slot], len(self.tokens[slot]))
        return Appended(hidden, firsts)

    def snapshot(self, slots: Collection[int]) -> dict[int, int]:
        """Saves the slots' recurrent states for `roll_back`, and returns their lengths."""
        for shard, local in (divmod(slot, self.per_shard) for slot in slots if self.has_state):
            self._copy_slot(shard, self.per_shard + local, local)
        return {slot: len(self.tokens[slot]) for slot in slots}

    def roll_back(self, lengths: Mapping[int, int], snapshot: Mapping[int, int]) -> None:
        """Shortens slots to `lengths`, by at most ROLLBACK_TOKENS. A recurrent state goes back to its `snapshot`."""
        for slot, length in lengths.items():
            if self.has_state and length < len(self.tokens[slot]):
                shard, local = divmod(slot, self.per_shard)
                self._copy_slot(shard, local, self.per_shard + local)
                del self.tokens[slot][snapshot[slot] :]
            del self.tokens[slot][length:]

    def tracked(self, places: Sequence[tuple[int, int]]) -> Array:
        """Returns what the track stores for each pair of a slot and a position, as [places, width]."""
        slots, positions = np.reshape(places, (-1, 2)).T
        shards, local = divmod(slots, self.per_shard)
        entries, offsets = divmod(positions, self.size.page_size)
        tables = np.stack([each.tables for each in self.pages])
        self._make_copies()
        return self._read_track(self._track, shards * self.size.pages + tables[shards, local, entries], offsets)

    def routes_of(self, slot: int, length: int) -> np.ndarray:
        """Returns the expert choices of a slot's first `length` tokens, [length, layers, chosen]."""
        found = self.tracked([(slot, position) for position in range(self.length)])
        return np.asarray(found)[:length].reshape(-1, *self._routes_shape)

    def _copy_slot(self, shard: int, target: int, source: int) -> None:
        copies = self._slot_copies[shard]
        copies[target] = copies.get(source, source)

    def _make_copies(self) -> None:
        """Copies the pages and the slots' own arrays that have been asked for since the last call."""
        page_moves = _as_moves([tables.take_copies() for tables in self.pages])
        slot_moves = _as_moves(self._slot_copies)
        self._slot_copies = [{} for _ in range(self.shards)]
        if page_moves is None and slot_moves is None:
            return

        def copied(cache: Any, layers: int) -> Any:
            def array(x: Array, is_by_slot: bool = True) -> Array:
                moves, units = (slot_moves, self.size.slots) if is_by_slot else (page_moves, self.size.pages)
                return x if moves is None or not x.size else copy_units(x, moves, x.sharding, layers, units)

            return map_parts(lambda x: jax.tree.map(partial(array, is_by_slot=x.own_pages > 0), x), array, cache)

        self.caches = {name: copied(cache, self._layers[name]) for name, cache in self.caches.items()}
        self._track = copied(self._track, 1)


def _zeros(struct: jax.ShapeDtypeStruct) -> Array:
    return jnp.zeros(struct.shape, struct.dtype, device=struct.sharding)


def _as_moves(copies: Sequence[Mapping[int, int]]) -> np.ndarray | None:
    """Returns each shard's copies as [shards, count, (target, source)], padded with -1, or None if there are none."""
    if not any(copies):
        return None
    count = next_power(max(map(len, copies)), 4)
    return np.array([[*each.items(), *[(-1, -1)] * (count - len(each))] for each in copies], np.int32)


def _working_kernel(model: Decoder, stack: Stack, page_size: int) -> str:
    """Returns the kernel of paged attention that passes its start-up check at the model's sizes."""
    layout = model.build.layout
    cases = set()
    for shape in (getattr(layer, "attention", None) for layer in stack.shapes):
        if isinstance(shape, AttentionShape):
            ways = layout.plan.size(layout.mesh_axes("kv_heads", shape.kv_heads))
            cases.add((shape.heads // ways, shape.kv_heads // ways, shape.head_dim, shape.window, page_size))
    return name_in_use(with_working_kernels(model.build, {_KERNEL_KEY: cases}), _KERNEL_KEY)


def read_track(track: KeyValueCache, pages: Array, offsets: Array) -> Array:
    """Returns the track's entries at these offsets of these pages."""
    return track.pages.entries[pages, offsets, 0]
