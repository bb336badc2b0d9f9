"""Computes attention on a TPU with JAX's splash kernels. Their reference is `attention.reference_attention`.

Splash visits the pairs of a query block and a key block that its block tables list. JAX derives those tables from a
static mask, on the host. Here they are computed on the device from the tokens' indices and segments, so that blocks of
different documents are skipped too, and a context-parallel shard may hold any queries.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

# These are private, since JAX has no public way to pass tables or a logsumexp. A start-up check tests them before use.
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from maxdeck.kernels.blocks import LANES, largest_block, padded
from maxdeck.kernels.mosaic import kernel_precision

_BASE_BLOCK = 512
_MOST_FUSED_BLOCKS = 4  # The fused backward kernel writes one copy of the queries' gradient for each block of keys.
_LAST = jnp.iinfo(jnp.int32).max


@dataclass(frozen=True)
class SplashBlocks:
    """Says how splash's block sizes are chosen."""

    block: int | None = None  # The size of every block. By default it follows from the length and the window.
    largest: int = _BASE_BLOCK  # The largest default block that the chip's VMEM holds, for heads of 128 in bfloat16.
    given: Mapping[str, Any] | None = None  # Fields of splash's `BlockSizes`, which override the other two.

    def size(self, q: Array, reach: int) -> int:
        """Returns the block size for queries that see up to `reach` keys.

        Larger blocks use the matrix unit better, but a block on the mask's edge is computed whole.
        """
        vectors_per_head = -(-q.shape[-1] * q.dtype.itemsize // (2 * LANES))
        wanted = min(self.largest // vectors_per_head, reach // 4)
        return self.block or max(_BASE_BLOCK, 1 << max(wanted, 1).bit_length() - 1)

    def fitted(self, block: int, queries: int, keys: int, *, may_fuse: bool) -> splash.BlockSizes:
        """Returns the sizes for all the kernels, each of which divides its length."""
        given = self.given or {}
        sizes: dict[str, Any] = {}
        for suffix in ("", "_dkv", "_dq"):
            sizes[f"block_q{suffix}"] = largest_block(queries, given.get(f"block_q{suffix}", block))
            sizes[f"block_kv{suffix}"] = largest_block(keys, given.get(f"block_kv{suffix}", block))
        for name in ("block_kv", "block_kv_dkv"):
            sizes[f"{name}_compute"] = largest_block(sizes[name], given.get(f"{name}_compute", _BASE_BLOCK))
        if given.get("use_fused_bwd_kernel", may_fuse and keys <= _MOST_FUSED_BLOCKS * sizes["block_kv_dkv"]):
            sizes |= {"use_fused_bwd_kernel": True, "block_q_dq": None, "block_kv_dq": None}
        return splash.BlockSizes(**sizes)


class _Mask(NamedTuple):
    """Holds the arrays that say which keys each query sees. Without `reach` the attention is bidirectional."""

    reach: Array | None  # [queries]: the index of the last key that each query sees.
    query_segments: Array | None  # [rows, queries]
    key_segments: Array | None  # [rows, keys]


@dataclass(frozen=True)
class _Kernels:
    """Calls splash's forward and backward kernels on arrays of shape [rows, heads, length, dim]."""

    sizes: splash.BlockSizes
    cap: float | None
    interpret: bool
    window: int | None = None
    is_in_order: bool = False  # The queries are consecutive, so those of a block see a bounded run of keys.

    def sees(self, reach: Array, key: Array) -> Array:
        """Returns the causal mask, which the kernels compute for each block."""
        return (key <= reach) if self.window is None else (key <= reach) & (key > reach - self.window)

    @partial(jax.jit, static_argnums=0)  # Remat drops an unused call of a jitted function, but not a bare kernel.
    def forward(self, q: Array, k: Array, v: Array, sinks: Array | None, mask: _Mask) -> tuple[Array, Array]:
        """Returns the output and the logsumexp [rows, heads, queries]."""

        def on_sequence(tables: Callable[..., MaskInfo], ids: Any, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
            forward_tables = tables(self.sizes.block_q, self.sizes.block_kv)
            output, (logsumexp,) = splash._splash_attention_forward(
                forward_tables, q, k, v, ids, sinks, save_residuals=True, **self._options(mask)
            )
            return output, logsumexp

        return self._over_rows(on_sequence, mask, q, k, v)

    @partial(jax.jit, static_argnums=0)
    def backward(self, mask: _Mask, *arrays: Array) -> tuple[Array, Array, Array]:
        """Returns the gradients of q, k and v, given them, the output, the logsumexp and the output's gradient."""
        sizes = self.sizes

        def on_sequence(tables: Callable[..., MaskInfo], ids: Any, q: Array, k: Array, v: Array, *rest: Array) -> Any:
            output, logsumexp, cotangent = rest
            dq_tables = None if sizes.use_fused_bwd_kernel else tables(sizes.block_q_dq, sizes.block_kv_dq)
            dkv_tables = tables(sizes.block_q_dkv, sizes.block_kv_dkv, by_key=True)
            residuals = (q, k, v, ids, None, output, logsumexp, dq_tables, dkv_tables)
            options = self._options(mask)
            return splash._splash_attention_bwd(save_residuals=False, res=residuals, do=cotangent, **options)[3:6]

        return self._over_rows(on_sequence, mask, *arrays)

    def _options(self, mask: _Mask) -> dict[str, Any]:
        return {
            "mask_value": splash.DEFAULT_MASK_VALUE,
            "is_mqa": False,
            "block_sizes": self.sizes,
            "residual_checkpoint_name": None,
            "mask_function": None if mask.reach is None else self.sees,
            "attn_logits_soft_cap": self.cap,
            "interpret": self.interpret,
        }

    def _over_rows(self, on_sequence: Callable[..., Any], mask: _Mask, *arrays: Array) -> Any:
        """Applies a kernel for one sequence to all rows.

        Packed rows each have their own tables, and `vmap` would loop over them and copy every array. So they are joined
        into one sequence, unless the fused backward kernel is used, whose memory would grow with that length.
        """
        rows, _, queries, _ = arrays[0].shape
        keys = arrays[1].shape[2]

        def call(segments: Any, *arrays: Array) -> Any:
            tables = partial(self._tables, _Mask(mask.reach, *segments), queries, keys)
            ids = None if segments[0] is None else splash.SegmentIds(*(x.ravel() for x in segments))
            with kernel_precision(arrays[0].dtype):
                return on_sequence(tables, ids, *arrays)

        if mask.query_segments is None or (self.sizes.use_fused_bwd_kernel and rows > 1):
            return jax.vmap(call)(jax.tree.map(lambda x: x[:, None], mask[1:]), *arrays)
        results = call(mask[1:], *(lax.collapse(x.swapaxes(0, 1), 1, 3) for x in arrays))
        return tuple(x.reshape(len(x), rows, -1, *x.shape[2:]).swapaxes(0, 1) for x in results)

    def _tables(
        self, mask: _Mask, queries: int, keys: int, query_block: int, key_block: int, by_key: bool = False
    ) -> MaskInfo:
        """Returns the block tables of the joined rows: the key blocks of each query block, or `by_key` the reverse."""
        needed = self._needed_blocks(mask, queries, keys, query_block, key_block)
        needed = needed.mT if by_key else needed
        rows, _, count = needed.shape
        blocks = jnp.broadcast_to(jnp.arange(count), needed.shape)
        if not (by_key and self.sizes.use_fused_bwd_kernel):  # That kernel needs each query block at its own step.
            steps = count
            if self.window and self.is_in_order:
                own, other = (key_block, query_block) if by_key else (query_block, key_block)
                steps = min(count, -(-(self.window - 1) // other) + -(-own // other) + bool(own % other))
            blocks = jnp.argsort(needed, stable=True)[..., -steps:]
            needed = jnp.take_along_axis(needed, blocks, -1)
        # A skipped step fetches the next block that is needed, so that the copy overlaps the work before it.
        last_needed = jnp.where(needed, blocks, 0).max(-1, keepdims=True)
        fetched = lax.cummin(jnp.where(needed, blocks, last_needed), 2, reverse=True)
        fetched += count * jnp.arange(rows)[:, None, None]

        def as_table(x: Array, dtype: str) -> Array:
            table = lax.collapse(x, 0, 2).astype(dtype)  # The tables are in SMEM, which is small.
            return (table.T if by_key else table)[None]

        reach = None if mask.reach is None else (mask.reach + keys * jnp.arange(rows)[:, None]).ravel()
        return MaskInfo(as_table(fetched, "int16"), None, as_table(needed, "int8"), None, reach)  # type: ignore[arg-type]

    def _needed_blocks(self, mask: _Mask, queries: int, keys: int, query_block: int, key_block: int) -> Array:
        """Returns whether a query of one block may see a key of another: [rows, query blocks, key blocks]."""
        needed = jnp.ones((1, queries // query_block, keys // key_block), bool)
        if mask.reach is not None:
            reach = mask.reach.reshape(-1, query_block)
            first_keys = jnp.arange(0, keys, key_block)
            needed &= first_keys <= reach.max(1)[:, None]
            if self.window:
                needed &= first_keys + key_block - 1 > reach.min(1)[:, None] - self.window
        if mask.query_segments is not None and mask.key_segments is not None:
            # Padding has the segment 0 and comes last.
            of_queries, of_keys = (
                jnp.where(segments > 0, segments, _LAST).reshape(len(segments), -1, block)
                for segments, block in ((mask.query_segments, query_block), (mask.key_segments, key_block))
            )
            needed &= of_queries.min(2)[:, :, None] <= of_keys.max(2)[:, None]
            needed &= of_keys.min(2)[:, None] <= of_queries.max(2)[:, :, None]
        return needed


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
    blocks: SplashBlocks | None = None,
    interpret: bool = False,
    indices: Array | None = None,
    is_causal: bool = True,
) -> Array:
    """Computes attention with the splash kernel. The arguments are those of `attention.reference_attention`.

    With `indices` [queries], q holds only those tokens of each row, as a context-parallel shard does. If `is_causal` is
    false, a query attends to its whole segment.
    """
    blocks = blocks or SplashBlocks()
    rows, queries = q.shape[:2]
    keys = k.shape[1]
    block = blocks.size(q, min(keys, window or keys))
    q, k, v = _heads_first(q, k, v, scale, block)
    query_segments = segments if segments is None or indices is None else segments[:, indices]
    if segments is None and not is_causal and k.shape[2] > keys:  # No causal mask hides the keys that padding adds.
        query_segments, segments = (jnp.ones((rows, count), int) for count in (queries, keys))
    reach = (jnp.arange(queries) if indices is None else indices) if is_causal else None
    may_fuse = window is None and (segments is None or rows == 1)
    sizes = blocks.fitted(block, q.shape[2], k.shape[2], may_fuse=may_fuse)
    kernels = _Kernels(sizes, cap, interpret, window, is_in_order=indices is None)
    mask = _padded_mask(_Mask(reach, query_segments, segments), q.shape[2], k.shape[2])
    return _attend(kernels, q, k, v, sinks, mask).swapaxes(1, 2)[:, :queries]


def _heads_first(q: Array, k: Array, v: Array, scale: float, block: int) -> tuple[Array, ...]:
    """Scales q, pads each array to equal blocks of at most `block` tokens, and moves the heads before the tokens."""

    def arranged(x: Array) -> Array:
        count = -(-x.shape[1] // block)
        return padded(x, {1: count * LANES}).swapaxes(1, 2)

    return tuple(map(arranged, ((q.astype(jnp.float32) * scale).astype(q.dtype), k, v)))


def _padded_mask(mask: _Mask, queries: int, keys: int) -> _Mask:
    """Pads the mask. The added queries repeat the last one, since a query that sees no key would give NaN."""

    def extended(x: Array, length: int, **mode: Any) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])], **mode)

    reach, query_segments = jax.tree.map(partial(extended, length=queries, mode="edge"), mask[:2])
    key_segments = jax.tree.map(partial(extended, length=keys, constant_values=-1), mask.key_segments)
    return _Mask(reach, query_segments, key_segments)


def _sink_gradient(sinks: Array | None, output: Array, logsumexp: Array, cotangent: Array) -> Array | None:
    if sinks is None:
        return None
    shares = jnp.exp(sinks.astype(jnp.float32)[:, None] - logsumexp)
    return -(shares * (output.astype(jnp.float32) * cotangent).sum(-1)).sum((0, 2)).astype(sinks.dtype)


def _saved(*results: Array) -> tuple[Array, ...]:
    """Names the forward kernel's results, so that a remat policy can keep it from running twice."""
    return tuple(checkpoint_name(x, "context") for x in results)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernels: _Kernels, q: Array, k: Array, v: Array, sinks: Array | None, mask: _Mask) -> Array:
    return _forward(kernels, q, k, v, sinks, mask)[0]


def _forward(kernels: _Kernels, *inputs: Any) -> tuple[Array, Any]:
    output, logsumexp = _saved(*kernels.forward(*inputs))
    return output, (inputs, output, logsumexp)


def _backward(kernels: _Kernels, saved: Any, cotangent: Array) -> tuple[Array | None, ...]:
    (q, k, v, sinks, mask), output, logsumexp = saved
    gradients = kernels.backward(mask, q, k, v, output, logsumexp, cotangent)
    return *gradients, _sink_gradient(sinks, output, logsumexp, cotangent), None


_attend.defvjp(_forward, _backward)


class _Ring(NamedTuple):
    """Holds the static arguments of ring attention."""

    kernels: _Kernels
    steps: int
    rotate: Callable[[Any], Any]


def splash_ring_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Array,
    segments: Array,
    sinks: Array | None = None,
    *,
    scale: float,
    ring_steps: int,
    rotate: Callable[[Any], Any],
    cap: float | None = None,
    blocks: SplashBlocks | None = None,
    interpret: bool = False,
) -> Array:
    """Computes causal ring attention with the splash kernel. `flash_attention` describes `ring_steps` and `rotate`.

    `indices` [length] and `segments` [rows, length] describe this shard's tokens, which may be in any order.
    """
    blocks = blocks or SplashBlocks()
    rows, length = q.shape[:2]
    block = blocks.size(q, length)
    order = jnp.argsort(indices)  # With sorted keys, a query sees a prefix of them, which is all that splash can mask.
    q, k, v = _heads_first(q, k[:, order], v[:, order], scale, block)
    sizes = blocks.fitted(block, q.shape[2], k.shape[2], may_fuse=rows == 1)
    tokens = _padded_mask(_Mask(indices, segments, segments[:, order]), q.shape[2], k.shape[2])
    ring = _Ring(_Kernels(sizes, cap, interpret), ring_steps, rotate)
    return _attend_in_ring(ring, q, k, v, sinks, tokens, indices[order]).swapaxes(1, 2)[:, :length]


def _mask_of_step(tokens: _Mask, key_indices: Array, key_segments: Array) -> _Mask:
    """Returns the mask for the keys of one ring step. Here `tokens.reach` holds the queries' indices in the row."""
    assert tokens.reach is not None
    earlier_keys = jnp.searchsorted(key_indices, tokens.reach, side="right", method="sort")
    return _Mask(earlier_keys - 1, tokens.query_segments, key_segments)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_in_ring(ring: _Ring, *inputs: Any) -> Array:
    return _ring_forward(ring, *inputs)[0]


def _ring_forward(ring: _Ring, *inputs: Any) -> tuple[Array, Any]:
    q, k, v, sinks, tokens, key_indices = inputs

    def step(carry: Any, _: None) -> tuple[Any, None]:
        output, logsumexp, held = carry
        part, part_logsumexp = ring.kernels.forward(q, held[0], held[1], None, _mask_of_step(tokens, *held[2:]))
        total = jnp.logaddexp(logsumexp, part_logsumexp)
        # Where a query sees no key of this step, the kernel's output is arbitrary, and may be NaN.
        sees_a_key = (part_logsumexp > splash.DEFAULT_MASK_VALUE / 2)[..., None]
        merged = jnp.exp(logsumexp - total)[..., None] * output + jnp.exp(part_logsumexp - total)[..., None] * part
        return (jnp.where(sees_a_key, merged, output), total, ring.rotate(held)), None

    first_logsumexp = splash.DEFAULT_MASK_VALUE if sinks is None else sinks[:, None]
    held = (k, v, key_indices, tokens.key_segments)
    start = jnp.zeros((*q.shape[:3], v.shape[-1])), jnp.full(q.shape[:3], first_logsumexp, jnp.float32), held
    output, logsumexp, _ = lax.scan(step, start, length=ring.steps)[0]
    output, logsumexp = _saved(output.astype(q.dtype), logsumexp)
    return output, (inputs, output, logsumexp)


def _ring_backward(ring: _Ring, saved: Any, cotangent: Array) -> tuple[Array | None, ...]:
    """Goes round the ring again. The gradients of the keys and values travel with them, and so arrive back home."""
    (q, k, v, sinks, tokens, key_indices), output, logsumexp = saved

    def step(carry: Any, _: None) -> tuple[Any, None]:
        (dq, dk, dv), held = carry
        more = ring.kernels.backward(_mask_of_step(tokens, *held[2:]), q, *held[:2], output, logsumexp, cotangent)
        return ((dq + more[0], *ring.rotate((dk + more[1], dv + more[2]))), ring.rotate(held)), None

    start = tuple(jnp.zeros(x.shape) for x in (q, k, v)), (k, v, key_indices, tokens.key_segments)
    gradients, _ = lax.scan(step, start, length=ring.steps)[0]
    return *(x.astype(q.dtype) for x in gradients), _sink_gradient(sinks, output, logsumexp, cotangent), None, None


_attend_in_ring.defvjp(_ring_forward, _ring_backward)
