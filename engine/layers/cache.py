"""Defines the caches that layers keep for decoding.

Every array has a leading axis of KV-cache slots, one per sequence. A call of the model works on some of those slots.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# A sliding window's ring buffer holds this many extra tokens, so that as many draft tokens can be rolled back.
ROLLBACK_TOKENS = 16


def _by_shard(function: Callable[..., Array], slots: Array, *arrays: Array) -> Array:
    """Applies `function` to each shard's slots, so that no device needs another device's cache.

    `slots` is [shards, rows per shard], and counts from the first slot of each shard.
    """
    # With a reshape around it, XLA's CPU back end would do an update twice, each time in a copy of the cache.
    if len(slots) == 1:
        return function(slots[0], *arrays)
    result = jax.vmap(function)(slots, *(x.reshape(len(slots), len(x) // len(slots), *x.shape[1:]) for x in arrays))
    return result.reshape(len(slots) * result.shape[1], *result.shape[2:])


class KeyValueCache(NamedTuple):
    """Holds keys and values in a ring buffer, in which position p is at index p modulo the capacity.

    A sliding-window layer therefore needs a capacity of only about its window.
    """

    keys: Array  # [slots, kv_heads, capacity, dim]
    values: Array  # Its dim is 0 if the keys also serve as the values.
    positions: Array  # [slots, capacity]; -1 where nothing is stored. Masks come from these, not from indices.
    scales: Array | None = None  # [slots, kv_heads, capacity, 2], if the keys and values are in int8.
    # The slots of this call's rows, if the arrays hold other slots too. The arrays are too large to copy rows out of.
    slots: Array | None = None

    @staticmethod
    def empty(
        slots: int, kv_heads: int, capacity: int, dim: int, dtype: str, value_dim: int | None = None
    ) -> "KeyValueCache":
        """Returns an empty cache. `value_dim` is `dim` by default."""
        keys, values = (
            jnp.zeros((slots, kv_heads, capacity, n), dtype) for n in (dim, dim if value_dim is None else value_dim)
        )
        return KeyValueCache(keys, values, jnp.full((slots, capacity), -1, jnp.int32))

    @property
    def capacity(self) -> int:
        """Returns the number of tokens that a slot can hold."""
        return self.positions.shape[-1]

    def in_int8(self) -> "KeyValueCache":
        """Converts an empty KV cache to int8."""
        scales = jnp.zeros_like(self.keys[..., :2])
        return self._replace(keys=self.keys.astype(jnp.int8), values=self.values.astype(jnp.int8), scales=scales)

    def with_new(
        self, keys: Array, values: Array, positions: Array, window: int | None
    ) -> tuple["KeyValueCache", "KeyValueCache"]:
        """Appends new tokens. Returns the cache that they attend to, and the cache to keep for the next call."""
        updated = self.appended(keys, values, positions)
        # In a ring buffer, late tokens may overwrite keys that early tokens of the same call still need.
        # A cache that is smaller than its window holds the whole context, and never wraps around.
        overwrites = window and window <= self.capacity < window + keys.shape[1] - 1
        return self.followed_by(keys, values, positions) if overwrites else updated, updated

    def appended(self, keys: Array, values: Array, positions: Array) -> "KeyValueCache":
        """Stores keys and values [rows, new, kv_heads, dim]. A position of -1 is padding, and changes nothing."""
        is_kept = (positions >= 0) & (positions > positions.max(-1, keepdims=True) - self.capacity)
        index = jnp.where(is_kept, positions % self.capacity, self.capacity)

        def stored(old: Array, new: Array) -> Array:
            def on_shard(slots: Array, old: Array, new: Array, index: Array) -> Array:
                # Keys, values and scales have an axis of heads before the capacity. Positions do not.
                where = (slots[:, None], slice(None), index) if old.ndim > 2 else (slots[:, None], index)
                return old.at[where].set(new, mode="drop")

            return _by_shard(on_shard, self._slots, old, new, index)

        scales = None
        if self.scales is not None:
            keys, key_scales = _quantized(keys)
            values, value_scales = _quantized(values)
            scales = stored(self.scales, jnp.concatenate([key_scales, value_scales], -1))
        arrays = stored(self.keys, keys), stored(self.values, values), stored(self.positions, positions)
        return KeyValueCache(*arrays, scales, self.slots)

    def rows(self, start: Array | int = 0, size: int | None = None) -> "KeyValueCache":
        """Returns a dequantized cache of only this call's rows: all of each, or `size` entries from `start`."""

        def cut(x: Array) -> Array:
            def on_shard(slots: Array, x: Array) -> Array:
                heads = x.shape[1:-2]
                dim = x.shape[3:]
                corner = (*[0] * len(heads), start, *[0] * len(dim))
                shape = (1, *heads, size or self.capacity, *dim)
                return jax.vmap(lambda slot: jax.lax.dynamic_slice(x, (slot, *corner), shape)[0])(slots)

            return x if self.slots is None and size is None else _by_shard(on_shard, self._slots, x)

        keys = cut(self.keys)
        values = cut(self.values)
        if self.scales is not None:
            scales = cut(self.scales)
            keys = keys * scales[..., :1]
            values = values * scales[..., 1:]
        return KeyValueCache(keys, values if values.size else keys, cut(self.positions))

    def keys_at(self, positions: Array) -> Array:
        """Returns the keys at `positions` [rows, count], as [rows, count, kv_heads, dim]."""

        def on_shard(slots: Array, keys: Array, index: Array) -> Array:
            return keys.at[slots[:, None], :, index].get(mode="clip")

        return _by_shard(on_shard, self._slots, self.keys, positions % self.capacity)

    def followed_by(self, keys: Array, values: Array, positions: Array) -> "KeyValueCache":
        """Returns the old entries concatenated with the new ones, with nothing overwritten."""
        old = self.rows()
        values = values if values.size else keys
        # Entries at or after the first new position were rolled back.
        earlier_positions = jnp.where(old.positions < positions[:, :1], old.positions, -1)
        return KeyValueCache(
            jnp.concatenate([old.keys, keys.swapaxes(1, 2)], 2),
            jnp.concatenate([old.values, values.swapaxes(1, 2)], 2),
            jnp.concatenate([earlier_positions, positions], 1),
        )

    @property
    def _slots(self) -> Array:
        return jnp.zeros((len(self.positions), 1), jnp.int32) if self.slots is None else self.slots


def _quantized(x: Array) -> tuple[Array, Array]:
    """Quantizes to int8, with one scale per head and token. Returns the values and the scales."""
    scale = jnp.abs(x).max(-1, keepdims=True, initial=1e-20) / 127
    return jnp.clip(jnp.round(x.astype(jnp.float32) / scale), -127, 127).astype(jnp.int8), scale


def window_capacity(length: int, window: int | None) -> int:
    """Returns the capacity that a layer with this sliding window needs for `length` tokens."""
    return min(length, window + ROLLBACK_TOKENS) if window else length


def map_parts(on_kv_cache: Callable[..., Any], on_state: Callable[..., Any], *caches: Any) -> Any:
    """Maps `on_kv_cache` over the KeyValueCaches in `caches`, and `on_state` over the other arrays.

    A layer's cache is any pytree of those two. The other arrays are recurrent state, which new tokens replace.
    """

    def is_kv_cache(part: Any) -> bool:
        return isinstance(part, KeyValueCache)

    return jax.tree.map(lambda *x: (on_kv_cache if is_kv_cache(x[0]) else on_state)(*x), *caches, is_leaf=is_kv_cache)


def _take(array: Array, slots: Array) -> Array:
    return _by_shard(lambda slots, array: array.at[slots].get(mode="clip"), slots, array)


def _put(array: Array, rows: Array, slots: Array) -> Array:
    return _by_shard(lambda slots, array, rows: array.at[slots].set(rows, mode="drop"), slots, array, rows)


def take_rows(cache: Any, slots: Array) -> Any:
    """Returns the view of `cache` that a layer is called with, for the rows in `slots`.

    A row that is all padding names a slot beyond the last of its shard.
    """
    return map_parts(lambda part: part._replace(slots=slots), partial(_take, slots=slots), cache)


def put_rows(cache: Any, rows: Any, slots: Array) -> Any:
    """Writes the updated `rows` back into `cache`. A KeyValueCache that is None in `rows` stays as it is."""

    def on_kv_cache(old: KeyValueCache, new: KeyValueCache | None) -> KeyValueCache:
        return old if new is None else new._replace(slots=None)

    return map_parts(on_kv_cache, partial(_put, slots=slots), cache, rows)


def copy_rows(cache: Any, sources: Array, targets: Array) -> Any:
    """Copies the slots `sources` to the slots `targets`, within each shard."""
    return jax.tree.map(lambda array: _put(array, _take(array, sources), targets), cache)
