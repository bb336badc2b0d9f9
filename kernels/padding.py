"""Rounds arrays up to the blocks that a kernel takes."""

import jax.numpy as jnp
from jax import Array


def padded(x: Array, multiples: dict[int, int]) -> Array:
    """With zeros, to a multiple along each of some axes."""
    return jnp.pad(x, [(0, -size % multiples.get(axis, 1)) for axis, size in enumerate(x.shape)])
