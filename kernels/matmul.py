"""A projection that is arranged for XLA's CPU back end. `jnp.matmul` is its reference."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier


@jax.custom_vjp
def cpu_matmul(x: Array, kernel: Array) -> Array:
    """[tokens, inputs] @ [inputs, outputs]"""
    if len(x) == 1 and len(kernel) % 2 == 0 and kernel.dtype == jnp.float32:
        # XLA gives one token's product to one thread, which cannot draw all the bandwidth. A batch is shared out.
        return (x.reshape(2, 1, -1) @ kernel.reshape(2, len(kernel) // 2, -1)).sum(0)
    return x @ kernel


def _backward(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    # One operand has to be transposed. XLA would pick the slope and fuse the activation's derivative into that
    # strided copy, which is slower than the matmul. Transpose the narrower one, on its own.
    x, kernel = saved
    x, slope = optimization_barrier(x), optimization_barrier(slope)
    if x.shape[1] <= slope.shape[1]:
        return slope @ kernel.T, optimization_barrier(x.T) @ slope
    return slope @ kernel.T, optimization_barrier(optimization_barrier(slope.T) @ x).T


cpu_matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
