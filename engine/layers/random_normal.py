"""`jax.random.normal` for any shape from one compiled program, where each shape would cost a CPU a compile."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_CHUNK = 2**16


@jax.jit
def _chunk(key_bits: Array, start: Array) -> Array:
    """Threefry makes element n from the key and n alone, as `fold_in` does. The rest is the inverse of the CDF."""
    key = jax.random.wrap_key_data(key_bits, impl="threefry2x32")
    places = start + jnp.arange(_CHUNK, dtype=jnp.uint32)
    words = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, places))
    fraction = ((words[:, 0] ^ words[:, 1]) >> 9).astype(jnp.float32) / 2**23
    return math.sqrt(2) * jax.lax.erf_inv(2 * fraction + np.nextafter(np.float32(-1), np.float32(0)))


def normal_on_host(key_bits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """In float32, for fewer than 2**32 elements."""
    size = math.prod(shape)
    chunks = [_chunk(key_bits, np.uint32(start)) for start in range(0, size or 1, _CHUNK)]
    return np.concatenate(chunks)[:size].reshape(shape)
