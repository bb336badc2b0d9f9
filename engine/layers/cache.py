"""What layers keep for decoding, with a leading axis of slots, and how one call works on some of those slots."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

SLACK = 16  # A window's ring holds this many more tokens than it must, so that as many can be taken back.


def _by_shard(function: Callable[..., Array], slots: Array, *arrays: Array) -> Array:
    """`slots` [shards, rows of a shard] count from their shard's first, so that no device needs another's cache."""
    if len(slots) == 1:  # Around a reshape, XLA's CPU back end would make an update twice, each in a copy of the cache.
        return function(slots[0], *arrays)
    result = jax.vmap(function)(slots, *(x.reshape(len(slots), len(x) // len(slots), *x.shape[1:]) for x in arrays))
    return result.reshape(len(slots) * result.shape[1], *result.shape[2:])


class KeyValueCache(NamedTuple):
    """Position p lives at index p modulo the capacity, so a window needs room for only its own width."""

    keys: Array  # [slots, kv_heads, capacity, dim]
    values: Array  # Where the keys serve as values too, its dim is 0.
    positions: Array  # [slots, capacity]; -1 where nothing is stored. Masks come from these, not from indices.
    scales: Array | None = None  # [slots, kv_heads, capacity, 2], for keys and values in int8.
    slots: Array | None = None  # Those of this call's rows, if the arrays hold others too. They are too large to copy.

    @staticmethod
    def empty(
        slots: int, kv_heads: int, capacity: int, dim: int, dtype: str, value_dim: int | None = None
    ) -> "KeyValueCache":
        keys, values = (
            jnp.zeros((slots, kv_heads, capacity, n), dtype) for n in (dim, dim if value_dim is None else value_dim)
        )
        return KeyValueCache(keys, values, jnp.full((slots, capacity), -1, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.positions.shape[-1]

    def in_int8(self) -> "KeyValueCache":
        """Of an empty one."""
        scales = jnp.zeros_like(self.keys[..., :2])
        return self._replace(keys=self.keys.astype(jnp.int8), values=self.values.astype(jnp.int8), scales=scales)

    def with_new(
        self, keys: Array, values: Array, positions: Array, window: int | None
    ) -> tuple["KeyValueCache", "KeyValueCache"]:
        """What the new tokens attend to, and what is kept."""
        updated = self.appended(keys, values, positions)
        # In a window's ring, late tokens may overwrite keys that early tokens of the same call still need.
        # One with less room than its window holds the whole context, and never comes round.
        overwrites = window and window <= self.capacity < window + keys.shape[1] - 1
        return self.followed_by(keys, values, positions) if overwrites else updated, updated

    def appended(self, keys: Array, values: Array, positions: Array) -> "KeyValueCache":
        """Stores keys and values [rows, new, kv_heads, dim]. A position of -1 is padding, and changes nothing."""
        is_kept = (positions >= 0) & (positions > positions.max(-1, keepdims=True) - self.capacity)
        index = jnp.where(is_kept, positions % self.capacity, self.capacity)

        def stored(old: Array, new: Array) -> Array:
            def on_shard(slots: Array, old: Array, new: Array, index: Array) -> Array:
                return old.at[(slots[:, None], *[slice(None)] * (old.ndim > 2), index)].set(new, mode="drop")

            return _by_shard(on_shard, self._slots, old, new, index)

        scales = None
        if self.scales is not None:
            (keys, key_scales) = _rounded(keys)
            (values, value_scales) = _rounded(values)
            scales = stored(self.scales, jnp.concatenate([key_scales, value_scales], -1))
        arrays = stored(self.keys, keys), stored(self.values, values), stored(self.positions, positions)
        return KeyValueCache(*arrays, scales, self.slots)

    def rows(self, start: Array | int = 0, size: int | None = None) -> "KeyValueCache":
        """A plain cache of this call's rows alone, whole or from one index on."""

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
        """[rows, positions, kv_heads, dim]"""

        def on_shard(slots: Array, keys: Array, index: Array) -> Array:
            return keys.at[slots[:, None], :, index].get(mode="clip")

        return _by_shard(on_shard, self._slots, self.keys, positions % self.capacity)

    def followed_by(self, keys: Array, values: Array, positions: Array) -> "KeyValueCache":
        """The old entries and the new side by side, with nothing overwritten."""
        old = self.rows()
        values = values if values.size else keys
        not_taken_back = jnp.where(old.positions < positions[:, :1], old.positions, -1)
        return KeyValueCache(
            jnp.concatenate([old.keys, keys.swapaxes(1, 2)], 2),
            jnp.concatenate([old.values, values.swapaxes(1, 2)], 2),
            jnp.concatenate([not_taken_back, positions], 1),
        )

    @property
    def _slots(self) -> Array:
        return jnp.zeros((len(self.positions), 1), jnp.int32) if self.slots is None else self.slots


def _rounded(x: Array) -> tuple[Array, Array]:
    """To int8, with a scale for each head of each token."""
    scale = jnp.abs(x).max(-1, keepdims=True, initial=1e-20) / 127
    return jnp.clip(jnp.round(x.astype(jnp.float32) / scale), -127, 127).astype(jnp.int8), scale


def window_capacity(length: int, window: int | None) -> int:
    return min(length, window + SLACK) if window else length


def map_parts(of_keys: Callable[..., Any], of_state: Callable[..., Any], *caches: Any) -> Any:
    """A cache is any pytree of KeyValueCaches and of other arrays, its state, which new tokens replace."""

    def has_keys(part: Any) -> bool:
        return isinstance(part, KeyValueCache)

    return jax.tree.map(lambda *x: (of_keys if has_keys(x[0]) else of_state)(*x), *caches, is_leaf=has_keys)


def _take(array: Array, slots: Array) -> Array:
    return _by_shard(lambda slots, array: array.at[slots].get(mode="clip"), slots, array)


def _put(array: Array, rows: Array, slots: Array) -> Array:
    return _by_shard(lambda slots, array, rows: array.at[slots].set(rows, mode="drop"), slots, array, rows)


def take_rows(cache: Any, slots: Array) -> Any:
    """What a layer is called with. A row that is only padding names a slot past its shard's last."""
    return map_parts(lambda part: part._replace(slots=slots), partial(_take, slots=slots), cache)


def put_rows(cache: Any, rows: Any, slots: Array) -> Any:
    """The way back. A KeyValueCache that `rows` leaves out stays as it is."""

    def of_keys(old: KeyValueCache, new: KeyValueCache | None) -> KeyValueCache:
        return old if new is None else new._replace(slots=None)

    return map_parts(of_keys, partial(_put, slots=slots), cache, rows)


def copy_rows(cache: Any, sources: Array, targets: Array) -> Any:
    return jax.tree.map(lambda array: _put(array, _take(array, sources), targets), cache)
