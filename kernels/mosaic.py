"""Holds what maxdeck's Pallas kernels for TPUs share.

Each kernel is written as a plain function of one block. Its backward kernel recomputes that block and takes its VJP, so
the function and its gradient may use only what Mosaic can lower: two dimensions, no slices, no cumulative sums.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def kernel_precision(dtype: Any) -> AbstractContextManager[None]:
    """Returns the matmul precision under which to trace one of JAX's kernels, for inputs of this dtype.

    Mosaic refuses `high`, and for 16-bit inputs it refuses `highest`, which would not change their products.
    """
    wanted = jax.config.values["jax_default_matmul_precision"]
    is_exact = dtype == jnp.float32 and wanted not in (None, "default")
    return jax.default_matmul_precision("highest" if is_exact else "default")


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def dot(a: Array, b: Array, dtype: Any, axes: tuple[int, int] = (1, 0)) -> Array:
    """Contracts one axis of each operand into a float32 result. Operands and cotangents are rounded to `dtype`."""
    precision = "highest" if dtype == jnp.float32 else "default"
    return lax.dot_general(
        a.astype(dtype), b.astype(dtype), ((axes[:1], axes[1:]), ((), ())), precision, preferred_element_type="float32"
    )


def _dot_backward(
    dtype: Any, axes: tuple[int, int], saved: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    a, b = saved
    kept_a = 1 - axes[0]
    kept_b = 1 - axes[1]
    da = dot(cotangent, b, dtype, (1, kept_b)) if axes[0] else dot(b, cotangent, dtype, (kept_b, 1))
    db = dot(cotangent, a, dtype, (0, kept_a)) if axes[1] else dot(a, cotangent, dtype, (kept_a, 0))
    return da.astype(a.dtype), db.astype(b.dtype)


dot.defvjp(lambda a, b, dtype, axes: (dot(a, b, dtype, axes), (a, b)), _dot_backward)
