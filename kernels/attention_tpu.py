"""Computes attention on a TPU with JAX's splash kernel. The arguments are those of `attention.reference_attention`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from maxdeck.kernels.blocks import LANES, padded


def splash_attention(
    q: Array,
    k: Array,
    v: Array,
    segments: Array | None,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    block: int | None = None,
    interpret: bool = False,
    places: np.ndarray | None = None,
    shard: Array | int = 0,
    is_causal: bool = True,
) -> Array:
    """Computes attention with the splash kernel, for whole rows or for one context-parallel shard of the queries.

    With `places` [shards, queries], q holds only the tokens at the positions `places[shard]`, whose number must be a
    multiple of 128. If `is_causal` is false, a query attends to its whole segment.
    """
    length, heads = q.shape[1:3]
    keys = k.shape[1] + -k.shape[1] % LANES  # The causal mask hides the keys that padding adds.
    places = np.arange(keys)[None] if places is None else places
    block = next(size for size in range(block or 512, 0, -LANES) if places.shape[1] % size == 0)
    sizes: dict[str, Any] = {f"block_{name}": block for name in ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")}
    mask = splash.CausalMask((keys, keys)) if window is None else splash.LocalMask((keys, keys), (window - 1, 0), 0)
    mask = mask if is_causal else splash.LocalMask((keys, keys), (keys, keys), 0)
    mask.q_sequence = places.ravel().astype(np.int32)
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        residual_checkpoint_name="context",  # So that a remat policy can keep the kernel from running twice.
        attn_logits_soft_cap=cap,
        interpret=interpret,
        head_shards=1,
        q_seq_shards=len(places),
    )

    ids = None if segments is None else splash.SegmentIds(*[padded(segments, {1: LANES})] * 2)
    if len(places) > 1:
        kernel = _query_shard_of(kernel, shard, len(places))
        ids = ids and ids._replace(q=ids.q[:, jnp.asarray(places)[shard]])
    q, k, v = (padded(x, {1: LANES}).swapaxes(1, 2) for x in ((q.astype(jnp.float32) * scale).astype(q.dtype), k, v))

    def attend_row(q: Array, k: Array, v: Array, ids: Any) -> Array:
        can_skip_blocks = ids is not None and keys > 2 * block
        row_kernel = _skip_unrelated_blocks(kernel, ids, block) if can_skip_blocks else kernel
        return row_kernel(q, k, v, ids, sinks)

    return jax.vmap(attend_row)(q, k, v, ids).swapaxes(1, 2)[:, :length]


def _skip_unrelated_blocks(kernel: Any, ids: Any, block: int) -> Any:
    """Returns a kernel that skips pairs of blocks with no document in common. Splash would compute and mask them."""
    queries, keys = (jnp.where(x > 0, x, jnp.iinfo(x.dtype).max).reshape(-1, block) for x in ids)
    overlaps = (queries.min(1)[:, None] <= keys.max(1)) & (keys.min(1) <= queries.max(1)[:, None])

    def pruned(tables: Any, axis: int) -> Any:
        """Prunes one table. `data_next` is the block to fetch along `axis`; a skipped step prefetches a needed one."""
        is_needed = jnp.take_along_axis(overlaps[None], tables.data_next.astype(int), axis, mode="clip")
        nearest = overlaps.argmax(1)[:, None] if axis == 2 else len(overlaps) - 1 - overlaps[::-1].argmax(0)
        fetched = jnp.where(
            is_needed | (tables.block_mask == 0), tables.data_next, nearest.astype(tables.data_next.dtype)
        )
        return tables._replace(block_mask=jnp.where(is_needed, tables.block_mask, 0), data_next=fetched)

    forward = kernel.fwd_mask_info
    dq_tables = kernel.dq_mask_info
    dkv_tables = kernel.dkv_mask_info
    return type(kernel)(pruned(forward, 2), pruned(dq_tables, 2), pruned(dkv_tables, 1), **kernel.kwargs)


def _query_shard_of(kernel: Any, shard: Array | int, shards: int) -> Any:
    """Returns the kernel with its block tables cut down to one shard's queries."""

    def shard_of(x: Array, spec: PartitionSpec) -> Array:
        axes = tuple(spec)
        if "queries" not in axes:
            return x
        size = x.shape[axes.index("queries")] // shards
        return jax.lax.dynamic_slice_in_dim(x, shard * size, size, axes.index("queries"))

    by_query = NamedSharding(AbstractMesh((shards,), ("queries",)), PartitionSpec(None, "queries"))
    return jax.tree.map(shard_of, kernel, kernel.manual_sharding_spec(by_query))
