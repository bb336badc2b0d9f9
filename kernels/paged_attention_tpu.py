"""Calls JAX's ragged paged attention kernel for TPUs. `paged_attention` describes the arguments."""

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as library

from maxdeck.kernels.blocks import LANES
from maxdeck.kernels.paged_attention import QUERY_BLOCK, Pages, Queries

_KEY_BLOCK = 512  # Two blocks of 16 heads of keys and values, of 128 numbers each, take 4 MiB of VMEM.


def is_supported(q: Array, pages: Pages, sinks: Array | None) -> bool:
    """Returns whether the kernel takes these arrays. XLA has to tile a page's heads without padding."""
    words = pages.entries.shape[2] * pages.entries.dtype.itemsize // 4
    is_tiled = words in (1, 2, 4) or words % 8 == 0
    return is_tiled and q.shape[-1] % LANES == 0 and pages.has_values and pages.scales is None and sinks is None


def ragged_paged_attention(
    q: Array,
    pages: Pages,
    queries: Queries,
    sinks: None = None,
    *,
    scale: float,
    cap: float | None = None,
    window: int | None = None,
) -> Array:
    """Computes causal attention, in which `queries` must agree with the sliding `window`."""
    starts, counts = queries.spans.T
    # The kernel wants at least one span, and no gaps. So the padding after a span counts as more of its tokens.
    used = jnp.maximum(jnp.count_nonzero(counts), 1)
    end = jnp.maximum((starts + counts).max(), 1)
    bounds = jnp.where(jnp.arange(len(starts) + 1) < used, jnp.append(starts, 0), end)
    # The kernel reads from a table's first page, so drop the pages that are behind the window.
    skipped = queries.earliest[starts] // pages.size
    table_length = queries.tables.shape[1]
    tables = jnp.take_along_axis(queries.tables, skipped[:, None] + jnp.arange(table_length), 1, mode="clip")
    lengths = jnp.maximum(queries.latest[starts], 0) + jnp.diff(bounds) - skipped * pages.size
    output = library.ragged_paged_attention(
        jnp.pad(q, [(0, -len(q) % QUERY_BLOCK), (0, 0), (0, 0)]),
        pages.entries,
        lengths,
        tables,
        bounds,
        used[None],
        sm_scale=scale,
        sliding_window=window,
        soft_cap=cap,
        num_kv_pages_per_block=min(table_length, max(1, _KEY_BLOCK // pages.size)),
        num_queries_per_block=QUERY_BLOCK,
    )
    return jnp.where(queries.latest[:, None, None] >= 0, output[: len(q)], 0)
