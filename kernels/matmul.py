"""Defines matmuls that suit XLA's CPU back end or keep a float32 result. `jnp.matmul` is their reference."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.typing import DTypeLike

_FEW_TOKENS = 64


@jax.custom_vjp
def cpu_matmul(x: Array, kernel: Array) -> Array:
    """Computes [tokens, inputs] @ [inputs, outputs], with a backward pass that is fast on a CPU."""
    return x @ kernel


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    # One operand has to be transposed. XLA would pick the cotangent and fuse the activation's derivative into that
    # strided copy, which is slower than the matmul. Transpose the narrower one, on its own.
    x, kernel = saved
    x = optimization_barrier(x)
    cotangent = optimization_barrier(cotangent)
    if x.shape[1] <= cotangent.shape[1]:
        return cotangent @ kernel.T, optimization_barrier(x.T) @ cotangent
    return cotangent @ kernel.T, optimization_barrier(optimization_barrier(cotangent.T) @ x).T


cpu_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)


def cpu_matmul_transposed(x: Array, kernel: Array, dtype: DTypeLike | None = None) -> Array:
    """Computes [tokens, inputs] @ [outputs, inputs].T, for decoding on a CPU.

    XLA repacks the right operand of each matmul. For a few tokens that takes longer than the matmul itself, so the
    weights go on the left, and the barriers keep them there. For a single token XLA repacks nothing, unless a bias is
    fused into the matmul, which would transpose the weights back for every token. The barrier prevents that fusion.
    """
    if not 1 < len(x) <= _FEW_TOKENS:
        return optimization_barrier(jnp.matmul(x, kernel.T, preferred_element_type=dtype))
    return optimization_barrier(jnp.matmul(kernel, optimization_barrier(x.T), preferred_element_type=dtype)).T


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def float32_tensordot(x: Array, kernel: Array, axes: int) -> Array:
    """Returns the product of 16-bit operands in float32. The backward pass stays in 16 bits, which is faster."""
    return jnp.tensordot(x, kernel, axes, preferred_element_type=jnp.float32)


def _narrow_backward(axes: int, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    product, pull_back = jax.vjp(partial(jnp.tensordot, axes=axes), *operands)
    return pull_back(cotangent.astype(product.dtype))


float32_tensordot.defvjp(lambda x, kernel, axes: (float32_tensordot(x, kernel, axes), (x, kernel)), _narrow_backward)
