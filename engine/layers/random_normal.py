"""Reproduces `jax.random.normal` for any shape with one compiled program. A CPU would otherwise compile per shape."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_CHUNK = 2**16


@jax.jit
def random_normal_chunk(key_bits: Array, start: Array) -> Array:
    """Returns the samples from index `start` on.

    Threefry derives element n from the key and n alone, as `fold_in` does. The inverse CDF then makes it Gaussian.
    """
    key = jax.random.wrap_key_data(key_bits, impl="threefry2x32")
    indices = start + jnp.arange(_CHUNK, dtype=jnp.uint32)
    words = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, indices))
    fraction = ((words[:, 0] ^ words[:, 1]) >> 9).astype(jnp.float32) / 2**23
    return math.sqrt(2) * jax.lax.erf_inv(2 * fraction + np.nextafter(np.float32(-1), np.float32(0)))


def normal_on_host(key_bits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns standard normal samples in float32. The shape must have fewer than 2**32 elements."""
    size = math.prod(shape)
    chunks = [random_normal_chunk(key_bits, np.uint32(start)) for start in range(0, size or 1, _CHUNK)]
    return np.concatenate(chunks)[:size].reshape(shape)
