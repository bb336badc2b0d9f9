"""Computes hyper-connections on a TPU, in Pallas. Each function, and its gradient, reads the streams only once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxdeck.kernels.blocks import padded
from maxdeck.kernels.mosaic import dot

_BLOCK_ELEMENTS = 2**18
_MIN_TOKENS = 16
_VMEM_BYTES = 60 * 2**20  # A v5p core has 64 MiB. A v4 core has too little for these kernels.


def _column(x: Array, index: int) -> Array:
    return jnp.where(lax.broadcasted_iota(int, x.shape, 1) == index, x, 0).sum(1, keepdims=True)


def _read(dtype: Any, norm_epsilon: float, least: float, x: list[Array], kernel: list[Array], *affine: Array) -> Any:
    squares = sum(jnp.square(stream).mean(1, keepdims=True) for stream in x) / len(x)
    product = sum(dot(stream, part, dtype, (1, 1)) for stream, part in zip(x, kernel, strict=True))
    logits = product * lax.rsqrt(squares + norm_epsilon) * affine[0] + affine[1]
    reads = jax.nn.sigmoid(logits) + least
    return sum(_column(reads, n) * stream for n, stream in enumerate(x)), logits, x


def _merge(x: list[Array], y: Array, weights: Array) -> Any:
    """Merges one block. The columns of `weights` are the write weights, followed by any mixing matrix."""
    count = len(x)

    def kept(to: int) -> Any:
        is_mixed = weights.shape[1] > count
        return sum(_column(weights, (1 + n) * count + to) * x[n] for n in range(count)) if is_mixed else x[to]

    return ([kept(to) + _column(weights, to) * y for to in range(count)],)


def _load(ref: Any) -> Any:
    """Loads a block in float32. A stack of matrices becomes a list."""
    return [ref[n].astype(jnp.float32) for n in range(ref.shape[0])] if ref.ndim == 3 else ref[...].astype(jnp.float32)


def _store(ref: Any, value: Any, *, adding: bool = False) -> None:
    for index, x in enumerate(value) if ref.ndim == 3 else [(..., value)]:
        ref[index] = (ref[index] + x if adding else x).astype(ref.dtype)


def _by_blocks(
    function: Callable[..., Any],
    name: str,
    inputs: Sequence[Array],
    results: Sequence[Any],
    per_token: int,
    interpret: bool,
) -> list[Array]:
    """Runs `function` on blocks of tokens as a Pallas kernel, with a backward kernel derived from its VJP.

    The results and the first `per_token` inputs are [..., tokens, size]. All blocks share the other inputs. If the last
    result is the first input, it is passed through, so that its two cotangents are added inside the kernel.
    """
    streams, tokens, width = inputs[0].shape
    size = min(tokens, max(_MIN_TOKENS, 1 << (_BLOCK_ELEMENTS // (streams * width)).bit_length() >> 1))
    is_passed = len(results) > 1 and results[-1] is inputs[0]
    count = len(inputs)
    inputs = [padded(x, {x.ndim - 2: size}) if n < per_token else x for n, x in enumerate(inputs)]
    result_shapes = [jax.ShapeDtypeStruct((*x.shape[:-2], inputs[0].shape[1], x.shape[-1]), x.dtype) for x in results]

    def block(x: Any, is_per_token: bool = True) -> pl.BlockSpec:
        shape = (*x.shape[:-2], size, x.shape[-1]) if is_per_token else x.shape
        return pl.BlockSpec(shape, lambda n: (*[0] * (x.ndim - 2), n * is_per_token, 0))

    def call(kernel: Any, title: str, specs: list[Any], outputs: Sequence[Any], out_specs: list[Any]) -> Any:
        options = pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=_VMEM_BYTES)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]
        grid = (-(-tokens // size),)
        where: Any = {"grid": grid, "in_specs": specs, "out_specs": out_specs, "name": f"streams_{name}_{title}"}
        return pl.pallas_call(kernel, shapes, **where, compiler_params=options, interpret=interpret)

    def forward_kernel(*refs: Any) -> None:
        for ref, value in zip(refs[count:], function(*map(_load, refs[:count])), strict=False):
            _store(ref, value)

    def backward_kernel(*refs: Any) -> None:
        @pl.when(pl.program_id(0) == 0)
        def _() -> None:
            for ref in refs[-count:][per_token:]:
                ref[...] = jnp.zeros(ref.shape, ref.dtype)

        cotangents = jax.vjp(function, *map(_load, refs[:count]))[1](tuple(map(_load, refs[count:-count])))
        for n, (ref, cotangent) in enumerate(zip(refs[-count:], cotangents, strict=True)):
            _store(ref, cotangent, adding=n >= per_token)

    def forward(*arrays: Array) -> tuple[list[Array], Any]:
        written = result_shapes[:-1] if is_passed else result_shapes
        outputs = call(forward_kernel, "forward", input_specs, written, [*map(block, written)])(*arrays)
        return [*outputs, arrays[0]] if is_passed else [*outputs], arrays

    def backward(arrays: Sequence[Array], cotangents: list[Array]) -> Any:
        return tuple(
            call(backward_kernel, "backward", [*input_specs, *map(block, result_shapes)], arrays, input_specs)(
                *arrays, *cotangents
            )
        )

    input_specs = [block(x, n < per_token) for n, x in enumerate(inputs)]
    fused = jax.custom_vjp(lambda *x: forward(*x)[0])
    fused.defvjp(forward, backward)
    return [x[..., :tokens, :] for x in fused(*inputs)]


def _by_stream(x: Array) -> Array:
    """Converts [..., streams, embed] to [streams, tokens, embed]. XLA can adopt that layout and copy nothing."""
    return jnp.moveaxis(x, -2, 0).reshape(x.shape[-2], -1, x.shape[-1])


def _by_token(x: Array, like: Array) -> Array:
    return jnp.moveaxis(x.reshape(-1, *like.shape[:-2], x.shape[-1]), 0, -2)


def read_streams(
    x: Array, kernel: Array, scale: Array, bias: Array, *, norm_epsilon: float, least: float, interpret: bool = False
) -> tuple[Array, Array, Array]:
    """Computes the reference's `read_streams` in one kernel."""
    flat = _by_stream(x)
    function = partial(_read, x.dtype, norm_epsilon, least)
    results = [flat[0], jax.ShapeDtypeStruct((flat.shape[1], len(bias)), jnp.float32), flat]
    y, logits, flat = _by_blocks(function, "read", [flat, kernel.mT, scale[None], bias[None]], results, 1, interpret)
    return y.reshape(*x.shape[:-2], -1), logits.reshape(*x.shape[:-2], -1), _by_token(flat, x)


def merge_streams(x: Array, y: Array, writes: Array, mixture: Array | None, *, interpret: bool = False) -> Array:
    """Computes the reference's `merge_streams` in one kernel."""
    flat = _by_stream(x)
    weights = [each.reshape(flat.shape[1], -1) for each in (writes, mixture) if each is not None]
    inputs = [flat, y.reshape(flat.shape[1:]), jnp.concatenate(weights, 1)]
    return _by_token(_by_blocks(_merge, "merge", inputs, [flat], 3, interpret)[0], x)
