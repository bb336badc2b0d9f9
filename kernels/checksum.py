"""Computes checksums on the devices that hold an array. The result does not depend on how the array is sharded."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax


def checksum(x: Array) -> Array:
    """Returns the sum, modulo 2^32, of a hash of each element's bits and flat index.

    The hash is MurmurHash3's finalizer, a bijection, so a change to any one element always changes the sum.
    """
    h = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}")).astype(jnp.uint32)
    for axis in range(x.ndim):
        stride = math.prod(x.shape[axis + 1 :]) * 0x9E3779B1 % 2**32
        h += lax.broadcasted_iota(jnp.uint32, x.shape, axis) * jnp.uint32(stride)
    h = (h ^ (h >> 16)) * jnp.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * jnp.uint32(0xC2B2AE35)
    return (h ^ (h >> 16)).sum(dtype=jnp.uint32)


def checksums(x: Array, *, stacked: bool) -> Array:
    """Returns one checksum per layer if `x` is `stacked`, [layers], or else one for the whole array, [1]."""
    is_on_cpu = next(iter(x.devices())).platform == "cpu"
    return (_on_cpu if is_on_cpu else _on_accelerators)(x, stacked)


def _checksums(x: Array, stacked: bool) -> Array:
    x = jax.device_put(x, jax.memory.Space.Device)  # It may have been offloaded to host memory.
    return jax.vmap(checksum)(x) if stacked else checksum(x)[None]


_on_accelerators = jax.jit(_checksums, static_argnums=1)
# That pass keeps float sums accurate. Here it only makes the CPU store every hash first, which is ten times as slow.
_on_cpu = jax.jit(_checksums, static_argnums=1, compiler_options={"xla_disable_hlo_passes": "tree_reduction_rewriter"})
