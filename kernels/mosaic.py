"""What our Pallas kernels for TPUs share.

Each is written as a plain function of one block. Its backward kernel recomputes that block and pulls back through it,
so the function may use only what Mosaic can lower, with its gradient: no slices, no cumulative sums, two dimensions.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def dot(a: Array, b: Array, dtype: Any, axes: tuple[int, int] = (1, 0)) -> Array:
    """Contracts one axis of each. They are rounded to `dtype`, as their gradients are, and the result is float32."""
    precision = "highest" if dtype == jnp.float32 else "default"
    return lax.dot_general(
        a.astype(dtype), b.astype(dtype), ((axes[:1], axes[1:]), ((), ())), precision, preferred_element_type="float32"
    )


def _dot_backward(dtype: Any, axes: tuple[int, int], saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    (a, b) = saved
    (kept_a, kept_b) = (1 - axes[0], 1 - axes[1])
    for_a = dot(slope, b, dtype, (1, kept_b)) if axes[0] else dot(b, slope, dtype, (kept_b, 1))
    for_b = dot(slope, a, dtype, (0, kept_a)) if axes[1] else dot(a, slope, dtype, (kept_a, 0))
    return for_a.astype(a.dtype), for_b.astype(b.dtype)


dot.defvjp(lambda a, b, dtype, axes: (dot(a, b, dtype, axes), (a, b)), _dot_backward)
