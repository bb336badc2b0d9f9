"""Manages a model's KV cache on the devices as slots, one per sequence.

One operation, "append up to n tokens to some slots", serves prefill, decoding and the verification of drafts.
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

from maxdeck.engine.data.media.placeholders import PlacedMedia
from maxdeck.engine.infer.media import MediaFeeder, SlotMedia
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.cache import ROLLBACK_TOKENS, KeyValueCache, copy_rows, map_parts, put_rows, take_rows
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.stack import Caches, Stack
from maxdeck.engine.layers.state import Arrays, bind

Pieces = Mapping[int, Sequence[int]]  # Tokens by slot.


class SlotRows(NamedTuple):
    """Maps the slots that take part in a call to the rows of its batch."""

    of_slot: dict[int, int]
    slots: np.ndarray  # [shards, rows per shard], as `cache.take_rows` takes them.

    def filled(self, values: Mapping[int, Any], blank: Any, dtype: Any = np.int32) -> np.ndarray:
        """Returns an array with each slot's value in its row, and `blank` elsewhere. A list may be shorter than
        `blank`.
        """
        array = np.full((self.slots.size, *np.shape(blank)), blank, dtype)
        for slot, value in values.items():
            row = self.of_slot[slot]
            array[(row, slice(len(value))) if array.ndim > 1 else row] = value
        return array


class Snapshot(NamedTuple):
    """Holds some slots' lengths and recurrent states, to roll back to."""

    rows: SlotRows
    lengths: dict[int, int]
    states: Caches | None


class Slots:
    """Holds `count` KV-cache slots of `length` tokens each, and runs the model on them.

    With `of_predictor`, the cache and the calls are those of the model's first MTP layer. That layer needs the main
    model's hidden states, which slots with `keeps_hidden` store. With `keeps_routes`, slots store each token's experts
    instead.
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

        def allocate_kv_cache() -> tuple[Caches, KeyValueCache | None]:
            hidden = KeyValueCache.empty(self.count, 1, length, *kept, 0)
            hidden = jax.tree.map(lambda x: layout.constrain(x, "batch", *[None] * (x.ndim - 1)), hidden)
            return stack.empty_cache(self.count, length, in_int8=in_int8), hidden if has_track else None

        self._cache = jax.jit(allocate_kv_cache, out_shardings=layout.replicated if layout.mesh.size == 1 else None)()
        self._smallest_ring = min(jax.tree.leaves(map_parts(lambda x: x.capacity, lambda _: length, self._cache)))
        self.has_state = any(jax.tree.leaves(map_parts(lambda _: 0, jnp.size, self._cache)))
        # Fix the output shardings, or a call would be compiled again for the shardings of the previous result.
        same = jax.tree.map(lambda x: x.sharding, self._cache)
        # runs/event_text.py describes compiled functions to users by these names.
        self._append = jax.jit(
            partial(prefill_or_decode, model, stack, keeps_routes), donate_argnums=0, out_shardings=(same, None)
        )
        self._copy = jax.jit(partial(copy_cached_prefix, stack), donate_argnums=0, out_shardings=same)
        self._restore = jax.jit(partial(restore_recurrent_state, stack), donate_argnums=0, out_shardings=same)
        self._states = jax.jit(partial(snapshot_recurrent_state, stack))

    def use_weights(self, arrays: Arrays) -> None:
        """Switches to these weights, and empties all slots."""
        self.arrays = arrays
        self.head = bind(self.model, arrays).head
        self.tokens: list[list[int]] = [[] for _ in range(self.count)]
        self.media = [SlotMedia.of((), self.length)] * self.count
        # The greatest length that each slot has had. Reaching it overwrote the oldest entries of ring buffers.
        self._reached = [0] * self.count

    def shard_of(self, slot: int) -> int:
        """Returns the batch shard that holds a slot."""
        return slot // self.per_shard

    def rows_for(self, slots: Collection[int]) -> SlotRows:
        """Assigns slots to rows. The rows per shard are rounded up to a power of `row_base`, to limit compiles."""
        groups = [[slot for slot in sorted(slots) if self.shard_of(slot) == shard] for shard in range(self.shards)]
        powers = (self.row_base**n for n in itertools.count())
        needed = max(map(len, groups))
        size = min(self.per_shard, next(power for power in powers if power >= needed))
        local = [[slot % self.per_shard for slot in group] + [self.per_shard] * (size - len(group)) for group in groups]
        of_slot = {slot: shard * size + n for shard, group in enumerate(groups) for n, slot in enumerate(group)}
        return SlotRows(of_slot, np.array(local, np.int32))

    def append(self, pieces: Pieces, width: int, inputs: Array | None = None) -> Array:
        """Appends up to `width` tokens to each slot in `pieces`, and returns hidden states [rows, width, embed].

        The rows are those of `rows_for(pieces)`. An MTP layer takes the previous hidden states as `inputs`.
        """
        rows = self.rows_for(pieces)
        starts = rows.filled({slot: len(self.tokens[slot]) for slot in pieces}, 0)
        tokens = rows.filled(pieces, [-1] * width)
        media = self._media_for(pieces, rows, width)
        self._cache, hidden = self._append(self._cache, self.arrays, rows.slots, tokens, starts, inputs, media)
        for slot, piece in pieces.items():
            reached = self._reached[slot] if self.tokens[slot] else 0
            self._reached[slot] = max(reached, len(self.tokens[slot]) + len(piece))
            self.tokens[slot] += piece
        # Calls that pile up unfinished can deadlock the collectives of several CPU devices.
        return hidden.block_until_ready() if self.model.build.layout.mesh.size > 1 else hidden

    def _media_for(self, pieces: Pieces, rows: SlotRows, width: int) -> dict[str, Any]:
        if self._feeder is None:
            return {}
        lengths = {slot: len(self.tokens[slot]) for slot in pieces}
        spans = {slot: slice(lengths[slot], lengths[slot] + len(piece)) for slot, piece in pieces.items()}
        by_row = {rows.of_slot[slot]: (self.media[slot], span) for slot, span in spans.items()}
        return self._feeder(self.arrays, by_row, (rows.slots.size, width))

    def last_of(self, hidden: Array, pieces: Pieces) -> Array:
        """Selects the hidden state of each piece's last token from the result of `append`, as [rows, 1, embed]."""
        return select_last_token(
            hidden, self.rows_for(pieces).filled({slot: max(len(x) - 1, 0) for slot, x in pieces.items()}, 0)
        )

    def hidden_from(self, starts: Mapping[int, int], width: int) -> Array:
        """Returns `width` stored hidden states of each slot, from its position in `starts`, as [rows, width, embed]."""
        rows = self.rows_for(starts)
        return read_hidden_states(self._cache[1], rows.slots, rows.filled(starts, 0)[:, None] + np.arange(width))

    def routes_of(self, slots: Collection[int]) -> dict[int, np.ndarray]:
        """Returns each slot's stored expert choices, [tokens, layers, chosen]."""
        found = np.asarray(self.hidden_from(dict.fromkeys(slots, 0), self.length))
        rows = self.rows_for(slots).of_slot
        return {slot: found[rows[slot], : len(self.tokens[slot])].reshape(-1, *self._routes_shape) for slot in slots}

    def usable(self, slot: int, length: int) -> int:
        """Returns `length` if the slot can continue from its first `length` tokens, or else 0."""
        reached = self._reached[slot]
        can_rewind = not self.has_state and (reached <= self._smallest_ring or reached - length <= ROLLBACK_TOKENS)
        return length if can_rewind or length == len(self.tokens[slot]) else 0

    def start(self, slot: int, source: int, length: int, media: Sequence[PlacedMedia] = ()) -> None:
        """Starts a new sequence in `slot` from the first `length` tokens of `source`, which must be `usable`.

        `source` must be on the same shard, and may be `slot` itself.
        """
        if media or self.media[slot].media:
            self.media[slot] = SlotMedia.of(media, self.length)
        if length and source != slot:
            self._cache = self._copy(self._cache, self.rows_for([source]).slots, self.rows_for([slot]).slots)
        self.tokens[slot] = self.tokens[source][:length]
        self._reached[slot] = self._reached[source]

    def snapshot(self, slots: Collection[int]) -> Snapshot:
        """Records the slots' lengths and recurrent states, for `roll_back`."""
        rows = self.rows_for(slots)
        lengths = {slot: len(self.tokens[slot]) for slot in slots}
        return Snapshot(rows, lengths, self._states(self._cache, rows.slots) if self.has_state else None)

    def roll_back(self, lengths: Mapping[int, int], since: Snapshot) -> None:
        """Shortens slots to `lengths`, by at most SLACK. With a recurrent state they go all the way back to `since`."""
        lengths = {slot: length for slot, length in lengths.items() if length < len(self.tokens[slot])}
        if self.has_state and lengths:
            lengths = {slot: since.lengths[slot] for slot in lengths}
            slots = since.rows.filled({slot: slot % self.per_shard for slot in lengths}, self.per_shard)
            self._cache = self._restore(self._cache, since.states, slots.reshape(self.shards, -1))
        for slot, length in lengths.items():
            del self.tokens[slot][length:]


def prefill_or_decode(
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
    """Runs the model on `tokens` [rows, width], in which -1 is padding. Returns the new cache and the hidden states.

    A reused slot's old keys need no clearing, because each is overwritten before the causal mask reaches it.
    """

    def taken(cache: Any, empty: Any) -> Any:
        def state(kept: Array, empty: Array) -> Array:
            return jnp.where(jnp.expand_dims(starts > 0, range(1, kept.ndim)), kept, empty)

        return map_parts(lambda kept, _: kept, state, take_rows(cache, slots), empty)

    caches, hidden = cache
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
def select_last_token(hidden: Array, indices: Array) -> Array:
    """Returns `hidden[row, indices[row]]` for each row, as [rows, 1, embed]."""
    return jnp.take_along_axis(hidden, indices[:, None, None], 1)


@jax.jit
def read_hidden_states(hidden: KeyValueCache, slots: Array, positions: Array) -> Array:
    """Returns the stored hidden states at `positions` [rows, count]."""
    return take_rows(hidden, slots).keys_at(positions)[:, :, 0]


def copy_cached_prefix(stack: Stack, cache: Any, sources: Array, targets: Array) -> Any:
    """Copies the slots `sources` to the slots `targets`."""
    copy = partial(copy_rows, sources=sources, targets=targets)
    return stack.map_caches(copy, cache[0]), copy(cache[1])


def snapshot_recurrent_state(stack: Stack, cache: Any, slots: Array) -> Caches:
    """Returns the slots' recurrent states, without their keys and values."""
    return stack.map_caches(lambda each: map_parts(lambda _: None, lambda x: x, take_rows(each, slots)), cache[0])


def restore_recurrent_state(stack: Stack, cache: Any, states: Caches, slots: Array) -> Any:
    """Writes a snapshot's recurrent states back into the slots."""
    return stack.map_caches(partial(put_rows, slots=slots), cache[0], states), cache[1]
