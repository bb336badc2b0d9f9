"""Pads arrays and splits them into the blocks that kernels take."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

LANES = 128  # The lanes of a TPU's vector unit. Block sizes are multiples of this.


def padded(x: Array, multiples: dict[int, int]) -> Array:
    """Pads `x` with zeros at the end of each axis in `multiples`, up to a multiple of that axis's number."""
    return jnp.pad(x, [(0, -size % multiples.get(axis, 1)) for axis, size in enumerate(x.shape)])


def largest_block(length: int, wanted: int) -> int:
    """Returns the largest multiple of `LANES` that divides `length` and is at most `wanted`, or else `LANES`."""
    return next((size for size in range(wanted - wanted % LANES, 0, -LANES) if length % size == 0), LANES)


def split_into_blocks(x: Array, size: int) -> Array:
    """Splits [batch, length, ...] into [blocks, batch, size, ...], and pads the last block with zeros."""
    return padded(x, {1: size}).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)


def join_blocks(blocks: Array) -> Array:
    """Joins [blocks, batch, size, ...] back into [batch, blocks * size, ...], including any padding."""
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, *blocks.shape[3:])


def over_query_blocks(function: Callable[[Any], Any], queries: Any, size: int) -> Any:
    """Applies `function` to `size` queries at a time. The backward pass recomputes each block.

    `queries` and the result are pytrees of arrays [batch, queries, ...].
    """
    length = jax.tree.leaves(queries)[0].shape[1]
    if length <= size:
        return function(queries)
    results = jax.lax.map(jax.checkpoint(function), jax.tree.map(lambda x: split_into_blocks(x, size), queries))
    return jax.tree.map(lambda x: join_blocks(x)[:, :length], results)
