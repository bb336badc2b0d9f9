"""Matmuls in 8 bits for training, and weights in 8 or 4 bits for use, by Qwix. `jnp.matmul` is the reference.

Qwix's own way into a model looks for its modules on the Python stack, which scan and remat mislead. Only its arrays
and its products are used here. It is slow to import, so that waits until it is needed.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.kernels.blocks import padded

_MX_BLOCK = 32
_WEIGHT_GROUP = 64
_TYPES = {"int8": ("int8", "int8"), "fp8": ("float8_e4m3fn", "float8_e5m2"), "mxfp8": ("mxfp8", "mxfp8")}


def _quantized(x: Array, contracted: tuple[int, ...], form: str, is_gradient: bool) -> Any:
    """A scale cannot vary within a sum, except in MX's blocks. FP8 has the range to do with one for the whole array."""
    import qwix

    name = _TYPES[form][is_gradient]
    others = [axis for axis in range(x.ndim) if axis not in contracted]
    if form == "mxfp8":
        x = padded(x, dict.fromkeys(contracted, _MX_BLOCK))
        return qwix.quantize(x, name, channelwise_axes=others, tiled_axes={contracted[0]: _MX_BLOCK})
    return qwix.quantize(x, getattr(jnp, name), channelwise_axes=others if form == "int8" else ())


def _product(a: Any, b: Any, contracted: tuple[tuple[int, ...], tuple[int, ...]], batched: int) -> Array:
    import qwix

    return qwix.dot_general(a, b, (contracted, (tuple(range(batched)),) * 2))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, form: str) -> Array:
    axes = (x.ndim - 1,), (kernel.ndim - 2,)
    operands = (_quantized(each, own, form, False) for each, own in zip((x, kernel), axes, strict=True))
    return _product(*operands, axes, kernel.ndim - 2).astype(x.dtype)  # type: ignore[call-arg]


def _backward(form: str, saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    (x, kernel) = saved
    batched = saved[1].ndim - 2
    outputs = ((slope.ndim - 1,), (kernel.ndim - 1,))
    tokens = tuple(range(batched, x.ndim - 1))
    by_output = _quantized(slope, outputs[0], form, True), _quantized(kernel, outputs[1], form, False)
    by_token = _quantized(x, tokens, form, False), _quantized(slope, tokens, form, True)
    for_x = _product(*by_output, outputs, batched)
    for_kernel = _product(*by_token, (tokens, tokens), batched)
    return for_x.astype(x.dtype), for_kernel.astype(kernel.dtype)


_matmul.defvjp(lambda x, kernel, form: (_matmul(x, kernel, form), (x, kernel)), _backward)


def low_precision_matmul(x: Array, kernel: Array, form: str) -> Array:
    """[..., inputs] @ [inputs, outputs], or [tiles, rows, inputs] @ [tiles, inputs, outputs]. So are both gradients."""
    if form == "mxfp8" and kernel.ndim == 2:  # Its blocks lie along a single axis.
        return _matmul(x.reshape(-1, x.shape[-1]), kernel, form).reshape(*x.shape[:-1], -1)
    return _matmul(x, kernel, form)


@partial(jax.jit, static_argnums=(1, 2))
def packed_weight(weight: Array, inputs: tuple[int, ...], form: str) -> Any:
    """In int8 each output has a scale. In 4 bits it has one for each group of up to 64 inputs."""
    import qwix

    groups = {} if form == "int8" else {inputs[-1]: math.gcd(weight.shape[inputs[-1]], _WEIGHT_GROUP)}
    own_scales = [axis for axis in range(weight.ndim) if axis not in (groups or inputs)]
    packed = qwix.quantize(weight, getattr(jnp, form, form), channelwise_axes=own_scales, tiled_axes=groups)
    if form == "int8":
        return packed
    if weight.shape[-1] % 2:
        return packed.replace(qvalue=packed.qvalue.astype(jnp.int8))
    # Two to a byte, since a step that is compiled ahead of time refuses the layout of 4-bit arrays.
    return packed.replace(
        qvalue=jax.lax.bitcast_convert_type(packed.qvalue.reshape(*weight.shape[:-1], -1, 2), jnp.uint8)
    )


def unpacked_weight(weight: Any) -> Array:
    """Of `packed_weight`, or of a plain array."""
    if not hasattr(weight, "qvalue"):
        return weight[...]
    import qwix

    values = weight.qvalue
    narrow = jnp.uint4 if weight.qtype == "nf4" else weight.qtype
    if values.dtype == jnp.uint8:
        values = jax.lax.bitcast_convert_type(values, narrow).reshape(*values.shape[:-1], -1)
    return qwix.dequantize(weight.replace(qvalue=values.astype(narrow)))
