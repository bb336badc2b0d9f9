"""Computes paged attention on a GPU, with Pallas's Triton back end. `paged_attention` describes the arguments.

One program attends a block of tokens, or a single token, with the query heads of one KV head. When there are few
programs, several share a token's pages, and their results are merged afterwards (flash decoding).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from maxdeck.kernels.attention import MASKED, softcap
from maxdeck.kernels.paged_attention import QUERY_BLOCK, Pages, Queries

_LEAST_ROWS = 16  # The smallest side of a matmul in Triton.
_MOST_SUMS = 128 * 128  # The float32 sums that a program can keep in registers.
_ENOUGH_PROGRAMS = 512
_MOST_SPLITS = 16


def is_supported(q: Array, pages: Pages, sinks: Array | None) -> bool:
    """Returns whether the kernel takes these arrays. Triton's blocks have sides that are powers of two."""
    sides = q.shape[-1], pages.size
    fits = q.shape[-1] * q.dtype.itemsize <= 512
    return fits and all(side >= _LEAST_ROWS and side == pl.next_power_of_2(side) for side in sides)


def _kernel(
    q_ref: Any,  # [tokens * heads, dim]
    pages: Pages,
    queries: Queries,
    tiles_ref: Any,
    output_ref: Any,  # [splits, tokens * heads + 1, dim]. Rows that stand for no query are written to the last.
    log_total_ref: Any,
    *,
    width: int,
    heads_at_once: int,
    scale: float,
    cap: float | None,
) -> None:
    tile, head_block, split = (pl.program_id(axis) for axis in range(3))
    start = tiles_ref[tile, 0]
    count = tiles_ref[tile, 1]
    heads = q_ref.shape[0] // queries.latest.shape[0]
    group = heads // pages.kv_heads
    blocks_per_group = pl.cdiv(group, heads_at_once)
    kv_head = head_block // blocks_per_group
    precision = jax.lax.Precision.HIGHEST if q_ref.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    dot = partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)

    def entries(page: Array, part: int) -> Array:
        head = kv_head * (1 + pages.has_values) + part
        found = pages.entries[page, :, head, :].astype(q_ref.dtype)
        return found if pages.scales is None else found * pages.scales[page, :, head][:, None]

    @pl.when(count > 0)
    def _() -> None:
        rows = jnp.arange(width * heads_at_once)
        in_group = head_block % blocks_per_group * heads_at_once + rows % heads_at_once
        is_real = (rows // heads_at_once < count) & (in_group < group)
        tokens = start + jnp.minimum(rows // heads_at_once, count - 1)
        places = tokens * heads + kv_head * group + jnp.minimum(in_group, group - 1)
        q = q_ref[places, :]
        earliest = queries.earliest[tokens]
        latest = queries.latest[tokens]
        span = queries.token_spans[start]

        def add_page(number: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_max, total, output = sums
            page = queries.tables[span, number]
            k = entries(page, 0)
            v = entries(page, 1) if pages.has_values else k
            positions = (number * pages.size + jnp.arange(pages.size))[None]
            mask = (positions >= earliest[:, None]) & (positions <= latest[:, None])
            scores = jnp.where(mask, softcap(scale * dot(q, k.T), cap), MASKED)
            row_max = jnp.maximum(old_max, scores.max(1))
            weights = jnp.exp(scores - row_max[:, None])
            rescale = jnp.exp(old_max - row_max)
            output = output * rescale[:, None] + dot(weights.astype(v.dtype), v)
            return row_max, total * rescale + weights.sum(1), output

        first = earliest.min() // pages.size
        stop = latest.max() // pages.size + 1
        splits = output_ref.shape[0]
        share = (stop - first + splits - 1) // splits
        first += split * share
        initial = jnp.full(rows.shape, MASKED, jnp.float32), jnp.ones(rows.shape), jnp.zeros(q.shape, jnp.float32)
        row_max, total, output = jax.lax.fori_loop(first, jnp.minimum(first + share, stop), add_page, initial)
        places = jnp.where(is_real, places, q_ref.shape[0])
        output_ref[split, places, :] = (output / total[:, None]).astype(output_ref.dtype)
        log_total_ref[split, places] = row_max + jnp.log(total)


def triton_paged_attention(
    q: Array,
    pages: Pages,
    queries: Queries,
    sinks: Array | None = None,
    *,
    scale: float,
    cap: float | None = None,
    interpret: bool = False,
) -> Array:
    """Runs the kernel once for the single tokens, and once for the blocks."""
    tokens, heads, dim = q.shape
    group = heads // pages.kv_heads

    def attend(tiles: Array, width: int, splits: int) -> Array:
        heads_at_once = min(pl.next_power_of_2(group), _MOST_SUMS // (width * max(dim, 128)))
        heads_at_once = max(heads_at_once, pl.cdiv(_LEAST_ROWS, width))
        rows = (splits, tokens * heads + 1)
        warps = 8 if width * heads_at_once * dim >= _MOST_SUMS else 4
        output, log_totals = pl.pallas_call(
            partial(_kernel, width=width, heads_at_once=heads_at_once, scale=scale, cap=cap),
            out_shape=[
                jax.ShapeDtypeStruct((*rows, dim), q.dtype if splits == 1 else jnp.float32),
                jax.ShapeDtypeStruct(rows, jnp.float32),
            ],
            grid=(len(tiles), pages.kv_heads * pl.cdiv(group, heads_at_once), splits),
            compiler_params=plgpu.CompilerParams(num_warps=warps, num_stages=2),
            interpret=interpret,
            name="paged_attention",
        )(q.reshape(-1, dim), pages, queries, tiles)
        log_totals = log_totals[:, :-1].reshape(splits, tokens, heads, 1)
        log_total = jax.nn.logsumexp(log_totals, 0)
        if sinks is not None:
            log_total = jnp.logaddexp(log_total, sinks[:, None])
        return (output[:, :-1].reshape(splits, *q.shape) * jnp.exp(log_totals - log_total)).sum(0).astype(q.dtype)

    splits = _ENOUGH_PROGRAMS // (len(queries.singles) * pages.kv_heads)
    output = attend(queries.singles, 1, max(1, min(splits, _MOST_SPLITS, queries.tables.shape[1])))
    if len(queries.blocks):
        is_single = queries.spans[queries.token_spans, 1] == 1
        output = jnp.where(is_single[:, None, None], output, attend(queries.blocks, QUERY_BLOCK, 1))
    return jnp.where(queries.latest[:, None, None] >= 0, output, 0)  # No program writes the padding tokens' rows.
