"""Muon's approximate orthogonalization: it keeps a matrix's singular vectors, and brings their values near 1."""

import jax.numpy as jnp
from jax import Array, lax

_COEFFICIENTS, _STEPS = (3.4445, -4.7750, 2.0315), 5  # Keller Jordan's quintic.
_ELEMENTS_AT_ONCE = 2**26  # Bounds the temporaries.


def orthogonalize(matrices: Array, epsilon: float) -> Array:
    """[count, rows, columns], in their own dtype."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix is then the smaller one.
        return orthogonalize(matrices.mT, epsilon).mT
    linear, cubic, quintic = _COEFFICIENTS

    def improved(_: Array, x: Array) -> Array:
        gram = x @ x.T
        return linear * x + (cubic * gram + quintic * gram @ gram) @ x

    def of_one(x: Array) -> Array:
        exact = x.astype(jnp.float32)
        return lax.fori_loop(0, _STEPS, improved, (exact / (jnp.linalg.norm(exact) + epsilon)).astype(x.dtype))

    return lax.map(of_one, matrices, batch_size=max(1, _ELEMENTS_AT_ONCE // matrices[0].size))
