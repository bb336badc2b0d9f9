"""Arrays in the blocks that a kernel takes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

LANES = 128  # A TPU's blocks are multiples of this.


def padded(x: Array, multiples: dict[int, int]) -> Array:
    """With zeros, to a multiple along each of some axes."""
    return jnp.pad(x, [(0, -size % multiples.get(axis, 1)) for axis, size in enumerate(x.shape)])


def in_blocks(x: Array, size: int) -> Array:
    """[batch, length, ...] -> [blocks, batch, size, ...], with zeros to fill the last."""
    return padded(x, {1: size}).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)


def joined(blocks: Array) -> Array:
    """The way back, which keeps those zeros."""
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, *blocks.shape[3:])


def over_query_blocks(function: Callable[[Any], Any], queries: Any, size: int) -> Any:
    """`queries` and the results are trees of [batch, queries, ...]. The backward pass recomputes each block."""
    length = jax.tree.leaves(queries)[0].shape[1]
    if length <= size:
        return function(queries)
    results = jax.lax.map(jax.checkpoint(function), jax.tree.map(lambda x: in_blocks(x, size), queries))
    return jax.tree.map(lambda x: joined(x)[:, :length], results)
