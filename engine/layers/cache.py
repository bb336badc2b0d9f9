"""The keys and values that an attention layer keeps for decoding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class KeyValueCache(NamedTuple):
    """Position p lives at index p modulo the capacity, so a window needs room for only its own width."""

    keys: Array  # [slots, kv_heads, capacity, dim]
    values: Array
    positions: Array  # [slots, capacity]; -1 where nothing is stored. Masks come from these, not from indices.

    @staticmethod
    def empty(
        slots: int, kv_heads: int, capacity: int, dim: int, dtype: str, value_dim: int | None = None
    ) -> "KeyValueCache":
        """Where the keys serve as values too, `value_dim` is 0."""
        keys, values = (
            jnp.zeros((slots, kv_heads, capacity, n), dtype) for n in (dim, dim if value_dim is None else value_dim)
        )
        return KeyValueCache(keys, values, jnp.full((slots, capacity), -1, jnp.int32))

    def with_new(
        self, keys: Array, values: Array, positions: Array, window: int | None
    ) -> tuple["KeyValueCache", "KeyValueCache"]:
        """What the new tokens attend to, and what is kept."""
        updated = self.appended(keys, values, positions)
        # In a window's ring, late tokens overwrite keys that early tokens of the same call still need.
        return self.followed_by(keys, values, positions) if window and keys.shape[1] > 1 else updated, updated

    def appended(self, keys: Array, values: Array, positions: Array) -> "KeyValueCache":
        """Stores keys and values [slots, new, kv_heads, dim]. A position of -1 is padding, and changes nothing."""
        slots, capacity = self.positions.shape
        is_kept = (positions >= 0) & (positions > positions.max(-1, keepdims=True) - capacity)
        slot, index = jnp.arange(slots)[:, None], jnp.where(is_kept, positions % capacity, capacity)
        return KeyValueCache(
            self.keys.at[slot, :, index].set(keys, mode="drop"),
            self.values.at[slot, :, index].set(values, mode="drop"),
            self.positions.at[slot, index].set(positions, mode="drop"),
        )

    def followed_by(self, keys: Array, values: Array, positions: Array) -> "KeyValueCache":
        """The old entries and the new side by side, with nothing overwritten."""
        return KeyValueCache(
            jnp.concatenate([self.keys, keys.swapaxes(1, 2)], 2),
            jnp.concatenate([self.values, values.swapaxes(1, 2)], 2),
            jnp.concatenate([self.positions, positions], 1),
        )
