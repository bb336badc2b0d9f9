"""A model's cache on the devices, as slots. One call, "append up to n tokens to some slots", serves prompts, new
tokens and drafts.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.data.media.placeholders import Placed
from maxdeck.engine.infer.media import MediaFeeder, SlotMedia
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.cache import SLACK, KeyValueCache, copy_rows, map_parts, put_rows, take_rows
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.stack import Caches, Stack
from maxdeck.engine.layers.state import Arrays, bind

Pieces = Mapping[int, Sequence[int]]  # Tokens by slot.


class Rows(NamedTuple):
    """Where some slots stand in a call."""

    of_slot: dict[int, int]
    slots: np.ndarray  # [shards, rows of a shard], as `cache.take_rows` takes them.

    def filled(self, values: Mapping[int, Any], blank: Any, dtype: Any = np.int32) -> np.ndarray:
        """An array with each slot's value in its row. A list may be shorter than `blank`."""
        array = np.full((self.slots.size, *np.shape(blank)), blank, dtype)
        for slot, value in values.items():
            row = self.of_slot[slot]
            array[(row, slice(len(value))) if array.ndim > 1 else row] = value
        return array


class Snapshot(NamedTuple):
    rows: Rows
    lengths: dict[int, int]
    states: Caches | None


class Slots:
    """With `of_predictor`, the cache is that of the model's first further-token layer, and so are the calls. Those
    need the model's own hidden states, which slots with `keeps_hidden` have. With `keeps_routes`, they have each
    token's experts in that place.
    """

    def __init__(
        self,
        model: Decoder,
        arrays: Arrays,
        count: int,
        length: int,
        *,
        in_int8: bool = False,
        keeps_hidden: bool = False,
        keeps_routes: bool = False,
        of_predictor: bool = False,
        row_base: int = 4,
    ) -> None:
        layout = model.build.layout
        stack = model.predictors[0].layers if of_predictor else model.layers
        self.model = model
        self.length = length
        self.shards = layout.ways("batch")
        self.per_shard = -(-count // self.shards)
        self.count = self.per_shard * self.shards
        self.row_base = row_base
        self.keeps_routes = keeps_routes
        self._routes_shape = stack.routes_shape()
        self.use_weights(arrays)
        self._feeder = MediaFeeder(model) if model.shape.towers else None
        has_track = keeps_hidden or keeps_routes
        kept = (math.prod(self._routes_shape), "int16") if keeps_routes else (model.shape.norm.size, model.build.dtype)

        def empty() -> tuple[Caches, KeyValueCache | None]:
            hidden = KeyValueCache.empty(self.count, 1, length, *kept, 0)
            hidden = jax.tree.map(lambda x: layout.constrain(x, "batch", *[None] * (x.ndim - 1)), hidden)
            return stack.empty_cache(self.count, length, in_int8=in_int8), hidden if has_track else None

        self._cache = jax.jit(empty, out_shardings=layout.replicated if layout.mesh.size == 1 else None)()
        self._smallest_ring = min(jax.tree.leaves(map_parts(lambda x: x.capacity, lambda _: length, self._cache)))
        self.has_state = any(jax.tree.leaves(map_parts(lambda _: 0, jnp.size, self._cache)))
        same = jax.tree.map(lambda x: x.sharding, self._cache)  # Or each call's result would be compiled for anew.
        self._append = jax.jit(
            partial(_append, model, stack, keeps_routes), donate_argnums=0, out_shardings=(same, None)
        )
        self._copy = jax.jit(partial(_copy, stack), donate_argnums=0, out_shardings=same)
        self._restore = jax.jit(partial(_restore, stack), donate_argnums=0, out_shardings=same)
        self._states = jax.jit(partial(_states, stack))

    def use_weights(self, arrays: Arrays) -> None:
        """What the slots held is forgotten."""
        self.arrays, self.head = arrays, bind(self.model, arrays).head
        self.tokens: list[list[int]] = [[] for _ in range(self.count)]
        self.media = [SlotMedia.of((), self.length)] * self.count
        self._reached = [0] * self.count  # The furthest that each has been written to, which overwrote a ring's oldest.

    def shard_of(self, slot: int) -> int:
        return slot // self.per_shard

    def rows_for(self, slots: Collection[int]) -> Rows:
        """Their number is rounded up to a power of `row_base`, so that few shapes are compiled."""
        groups = [[slot for slot in sorted(slots) if self.shard_of(slot) == shard] for shard in range(self.shards)]
        size = min(
            self.per_shard, next(x for n in itertools.count() if (x := self.row_base**n) >= max(map(len, groups)))
        )
        local = [[slot % self.per_shard for slot in group] + [self.per_shard] * (size - len(group)) for group in groups]
        of_slot = {slot: shard * size + n for shard, group in enumerate(groups) for n, slot in enumerate(group)}
        return Rows(of_slot, np.array(local, np.int32))

    def append(self, pieces: Pieces, width: int, inputs: Array | None = None) -> Array:
        """Gives hidden states [rows, width, embed], in the order of `rows_for(pieces)`. A predictor takes `inputs`."""
        rows = self.rows_for(pieces)
        starts = rows.filled({slot: len(self.tokens[slot]) for slot in pieces}, 0)
        tokens = rows.filled(pieces, [-1] * width)
        media = self._media_for(pieces, rows, width)
        self._cache, hidden = self._append(self._cache, self.arrays, rows.slots, tokens, starts, inputs, media)
        for slot, piece in pieces.items():
            self._reached[slot] = max(
                self._reached[slot] * bool(self.tokens[slot]), len(self.tokens[slot]) + len(piece)
            )
            self.tokens[slot] += piece
        # Calls that pile up unfinished can deadlock the collectives of several CPU devices.
        return hidden.block_until_ready() if self.model.build.layout.mesh.size > 1 else hidden

    def _media_for(self, pieces: Pieces, rows: Rows, width: int) -> dict[str, Any]:
        if self._feeder is None:
            return {}
        spans = {slot: slice(seen := len(self.tokens[slot]), seen + len(piece)) for slot, piece in pieces.items()}
        by_row = {rows.of_slot[slot]: (self.media[slot], span) for slot, span in spans.items()}
        return self._feeder(self.arrays, by_row, (rows.slots.size, width))

    def last_of(self, hidden: Array, pieces: Pieces) -> Array:
        """Of what `append` gave for them: [rows, 1, embed], for each piece's last token."""
        return _at(hidden, self.rows_for(pieces).filled({slot: max(len(x) - 1, 0) for slot, x in pieces.items()}, 0))

    def hidden_from(self, starts: Mapping[int, int], width: int) -> Array:
        rows = self.rows_for(starts)
        return _hidden_at(self._cache[1], rows.slots, rows.filled(starts, 0)[:, None] + np.arange(width))

    def routes_of(self, slots: Collection[int]) -> dict[int, np.ndarray]:
        """[tokens, layers, chosen] for each."""
        found = np.asarray(self.hidden_from(dict.fromkeys(slots, 0), self.length))
        rows = self.rows_for(slots).of_slot
        return {slot: found[rows[slot], : len(self.tokens[slot])].reshape(-1, *self._routes_shape) for slot in slots}

    def usable(self, slot: int, length: int) -> int:
        """`length`, if the slot can go on from that many of its tokens, and else 0."""
        reached = self._reached[slot]
        can_rewind = not self.has_state and (reached <= self._smallest_ring or reached - length <= SLACK)
        return length if can_rewind or length == len(self.tokens[slot]) else 0

    def start(self, slot: int, source: int, length: int, media: Sequence[Placed] = ()) -> None:
        """From a `usable` beginning of a slot of the same shard, which may be itself."""
        if media or self.media[slot].media:
            self.media[slot] = SlotMedia.of(media, self.length)
        if length and source != slot:
            self._cache = self._copy(self._cache, self.rows_for([source]).slots, self.rows_for([slot]).slots)
        self.tokens[slot], self._reached[slot] = self.tokens[source][:length], self._reached[source]

    def snapshot(self, slots: Collection[int]) -> Snapshot:
        rows = self.rows_for(slots)
        lengths = {slot: len(self.tokens[slot]) for slot in slots}
        return Snapshot(rows, lengths, self._states(self._cache, rows.slots) if self.has_state else None)

    def take_back(self, lengths: Mapping[int, int], since: Snapshot) -> None:
        """Shortens slots, by at most SLACK. A recurrent state can only go back all the way to the snapshot."""
        lengths = {slot: length for slot, length in lengths.items() if length < len(self.tokens[slot])}
        if self.has_state and lengths:
            lengths = {slot: since.lengths[slot] for slot in lengths}
            slots = since.rows.filled({slot: slot % self.per_shard for slot in lengths}, self.per_shard)
            self._cache = self._restore(self._cache, since.states, slots.reshape(self.shards, -1))
        for slot, length in lengths.items():
            del self.tokens[slot][length:]


def _append(
    model: Decoder,
    stack: Stack,
    keeps_routes: bool,
    cache: Any,
    arrays: Arrays,
    slots: Array,
    tokens: Array,
    starts: Array,
    inputs: Any,
    media: dict[str, Any],
) -> tuple[Any, Array]:
    """A token of -1 is padding. Old keys need no clearing: each is overwritten before the causal mask reaches it."""

    def taken(cache: Any, empty: Any) -> Any:
        def state(kept: Array, empty: Array) -> Array:
            return jnp.where(jnp.expand_dims(starts > 0, range(1, kept.ndim)), kept, empty)

        return map_parts(lambda kept, _: kept, state, take_rows(cache, slots), empty)

    (caches, hidden) = cache
    bound = bind(model, arrays)
    positions = starts[:, None] + jnp.arange(tokens.shape[1])
    ctx = Context(jnp.maximum(tokens, 0), positions, jnp.int32(tokens >= 0), reports_routes=keeps_routes, **media)
    rows = stack.map_caches(taken, caches, stack.empty_cache(len(tokens), 1))
    output = bound(ctx, rows) if inputs is None else bound.predict_further(0, inputs, ctx, rows)
    if hidden is not None:
        new = stack.routes_in(output.reports, tokens.shape) if keeps_routes else output.hidden
        new = new.reshape(*tokens.shape, 1, -1)
        hidden = put_rows(hidden, take_rows(hidden, slots).appended(new, new[..., :0], ctx.real_positions), slots)
    return (stack.map_caches(partial(put_rows, slots=slots), caches, output.caches), hidden), output.hidden


@jax.jit
def _at(hidden: Array, places: Array) -> Array:
    return jnp.take_along_axis(hidden, places[:, None, None], 1)


@jax.jit
def _hidden_at(hidden: KeyValueCache, slots: Array, positions: Array) -> Array:
    return take_rows(hidden, slots).keys_at(positions)[:, :, 0]


def _copy(stack: Stack, cache: Any, sources: Array, targets: Array) -> Any:
    copy = partial(copy_rows, sources=sources, targets=targets)
    return stack.map_caches(copy, cache[0]), copy(cache[1])


def _states(stack: Stack, cache: Any, slots: Array) -> Caches:
    return stack.map_caches(lambda each: map_parts(lambda _: None, lambda x: x, take_rows(each, slots)), cache[0])


def _restore(stack: Stack, cache: Any, states: Caches, slots: Array) -> Any:
    return stack.map_caches(partial(put_rows, slots=slots), cache[0], states), cache[1]
