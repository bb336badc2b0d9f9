"""Computes the gated delta rule on a TPU, in Pallas, for one decay per head.

The arguments are those of `delta_rule.recurrent_delta_rule`. The grid steps through a row's chunks while the state
stays in VMEM. Only the state at each chunk's start is saved for the backward kernel, which steps in reverse.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxdeck.kernels.blocks import LANES, padded
from maxdeck.kernels.mosaic import dot

_CHUNK = LANES
_HEADS_AT_ONCE = 2  # One head's chain of small matmuls can then run while the other's waits.


def _indices() -> tuple[Array, Array]:
    return lax.broadcasted_iota(int, (_CHUNK, _CHUNK), 0), lax.broadcasted_iota(int, (_CHUNK, _CHUNK), 1)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _inverse_of_identity_plus(lower: Array, dtype: Any) -> Array:
    """Returns (I + lower)^-1 for a strictly lower triangular matrix, by substitution in blocks that double in size."""
    row, column = _indices()
    inverse = (row == column).astype(jnp.float32)
    for level in range(_CHUNK.bit_length() - 1):
        off_diagonal = jnp.where((row ^ column) >> level == 1, lower, 0)
        inverse -= dot(inverse, dot(off_diagonal, inverse, dtype), dtype) if level else off_diagonal
    return inverse


_inverse_of_identity_plus.defvjp(
    lambda lower, dtype: (_inverse_of_identity_plus(lower, dtype),) * 2,
    lambda dtype, inverse, cotangent: (-dot(inverse, dot(cotangent, inverse, dtype, (1, 1)), dtype, (0, 0)),),
)


def _chunk(
    documents: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """Returns one head's outputs for one chunk, and the state after it.

    Arrays with one value per token are [1, chunk]. `documents` counts the documents that have begun so far in the
    chunk.
    """
    row, column = _indices()
    dtype = q.dtype
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))

    def sums(mask: Array, x: Array) -> Array:  # [chunk, 1]
        return jnp.where(mask, x, 0).sum(1, keepdims=True)

    own_document = sums(row == column, documents)
    beta = sums(row == column, beta)
    is_last_document = own_document == documents.max(1, keepdims=True)
    # Sum each span's logs separately, as in `delta_rule._solve`.
    spans = dot(jnp.where(column <= row, log_decay, 0), (row > column).astype(jnp.float32), jnp.float32)
    pair_decay = jnp.where((column <= row) & (own_document == documents), jnp.exp(spans), 0)
    from_state = jnp.where(own_document == 0, jnp.exp(sums(column <= row, log_decay)), 0)
    to_end = jnp.where(is_last_document, jnp.exp(sums(column > row, log_decay)), 0)
    state_decay = jnp.where(documents.max(1, keepdims=True) == 0, jnp.exp(log_decay.sum(1, keepdims=True)), 0)

    lower = jnp.where(column < row, beta * pair_decay * dot(k, k, dtype, (1, 1)), 0)
    errors = beta * (v - from_state * dot(k, state, dtype))
    corrections = dot(_inverse_of_identity_plus(lower, dtype), errors, dtype)
    outputs = from_state * dot(q, state, dtype) + dot(pair_decay * dot(q, k, dtype, (1, 1)), corrections, dtype)
    return outputs, state_decay * state + dot(k * to_end, corrections, dtype, (0, 0))


def _head_indices(refs: tuple[Any, ...], head: int, heads: int) -> list[Any]:
    """Returns the index of one head in each block, whether that is [chunk, heads * dim] or [heads, 1, chunk]."""
    sizes = [ref.shape[-1] // heads for ref in refs]
    return [head if ref.ndim == 3 else (slice(None), pl.ds(head * n, n)) for ref, n in zip(refs, sizes, strict=True)]


def _read(refs: tuple[Any, ...], head: int, heads: int) -> list[Array]:
    return [ref[index] for ref, index in zip(refs, _head_indices(refs, head, heads), strict=True)]


def _write(refs: tuple[Any, ...], head: int, heads: int, values: list[Array]) -> None:
    for ref, index, value in zip(refs, _head_indices(refs, head, heads), values, strict=True):
        ref[index] = value.astype(ref.dtype)


def _forward_kernel(documents: Any, *refs: Any) -> None:
    inputs = refs[:5]
    first, outputs, at_start, state = refs[5:]

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        state[...] = first[...]

    at_start[...] = state[...]
    heads = state.shape[0]
    for head in range(heads):
        arguments = [*_read(inputs, head, heads), state[head]]
        output, state[head] = _chunk(documents[...], *arguments)
        _write((outputs,), head, heads, [output])


def _backward_kernel(documents: Any, *refs: Any) -> None:
    inputs = refs[:5]
    at_start, d_outputs, d_last_state = refs[5:8]
    d_inputs = refs[8:13]
    d_state = refs[13]

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state[...] = d_last_state[...]

    heads = d_state.shape[0]
    for head in range(heads):
        pull_back = jax.vjp(partial(_chunk, documents[...]), *_read(inputs, head, heads), at_start[head])[1]
        (cotangent,) = _read((d_outputs,), head, heads)
        *cotangents, d_state[head] = pull_back((cotangent.astype(jnp.float32), d_state[head]))
        _write(d_inputs, head, heads, cotangents)


def _call(kernel: Any, arrays: list[Any], results: list[Any], state: Array, interpret: bool) -> Any:
    """Runs one of the two kernels. Each array's rank selects its BlockSpec. The backward kernel starts at the end."""
    batch, all_heads = state.shape[:2]
    chunks = arrays[0].shape[-1] // _CHUNK
    heads = math.gcd(all_heads, _HEADS_AT_ONCE)
    name = "forward" if kernel is _forward_kernel else "backward"

    def at(step: Array) -> Array:
        return step if name == "forward" else chunks - 1 - step

    def block(x: Any) -> pl.BlockSpec:
        if x is arrays[0]:
            return pl.BlockSpec((None, 1, _CHUNK), lambda b, h, n: (b, 0, at(n)))
        if x.ndim == 3:  # [batch, length, heads x dim]
            return pl.BlockSpec((None, _CHUNK, x.shape[2] // all_heads * heads), lambda b, h, n: (b, at(n), h))
        if x.ndim == 5:  # [chunks, *state]
            return pl.BlockSpec((None, None, heads, *x.shape[3:]), lambda b, h, n: (at(n), b, h, 0, 0))
        if x.shape[2] == 1:  # [batch, heads, 1, length]
            return pl.BlockSpec((None, heads, 1, _CHUNK), lambda b, h, n: (b, h, 0, at(n)))
        return pl.BlockSpec((None, heads, *x.shape[2:]), lambda b, h, n: (b, h, 0, 0))

    return pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        grid=(batch, all_heads // heads, chunks),
        in_specs=[*map(block, arrays)],
        out_specs=[*map(block, results)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name=f"delta_rule_{name}",
    )(*arrays)


def _forward(interpret: bool, documents: Array, inputs: list[Array], state: Array) -> tuple[Any, Any]:
    at_starts = jax.ShapeDtypeStruct((documents.shape[-1] // _CHUNK, *state.shape), state.dtype)
    arrays = [documents, *inputs, state]
    results = [inputs[2], at_starts, state]
    outputs, at_starts, last = _call(_forward_kernel, arrays, results, state, interpret)
    return (outputs, last), (documents, inputs, at_starts)


def _backward(interpret: bool, saved: Any, cotangents: tuple[Array, Array]) -> tuple[None, list[Array], Array]:
    documents, inputs, at_starts = saved
    state = cotangents[1]
    arrays = [documents, *inputs, at_starts, *cotangents]
    *d_inputs, d_state = _call(_backward_kernel, arrays, [*inputs, state], state, interpret)
    return None, d_inputs, d_state


_rule = jax.custom_vjp(lambda interpret, *arrays: _forward(interpret, *arrays)[0], nondiff_argnums=(0,))
_rule.defvjp(_forward, _backward)


def pallas_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    starts: Array,
    state: Array,
    *,
    dtype: Any = jnp.float32,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Applies the chunked rule with matmul inputs in `dtype`. Decays, sums and the state stay in float32."""
    batch, length, heads, key_dim = q.shape
    value_dim = v.shape[-1]
    vectors = [padded(x.astype(dtype), {1: _CHUNK, 3: LANES}) for x in (q, k, v)]
    scalars = [padded(x, {1: _CHUNK}).mT[:, :, None] for x in (log_decay[..., 0], beta)]
    documents = jnp.cumsum(padded(starts, {1: _CHUNK}).reshape(batch, -1, _CHUNK), -1, dtype=jnp.float32)
    inputs = [*(x.reshape(*x.shape[:2], -1) for x in vectors), *scalars]
    outputs, last = _rule(interpret, documents.reshape(batch, 1, -1), inputs, padded(state, {2: LANES, 3: LANES}))
    outputs = outputs.reshape(*outputs.shape[:2], heads, -1)[:, :length, :, :value_dim]
    return outputs.astype(jnp.float32), last[..., :key_dim, :value_dim]
