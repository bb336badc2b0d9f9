"""Dispatches an attention call to the right kernel: for whole rows, for a KV cache, or for an indexer's selection."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.indexer import (
    CandidateKeys,
    IndexerShape,
    Selection,
    selected_attention,
    token_positions,
)
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.cache import KeyValueCache
from maxdeck.engine.layers.kernel_registry import (
    Kernel,
    attention_kernel,
    name_in_use,
    paged_attention_kernel,
    ring_attention_kernel,
)
from maxdeck.engine.parallel import context_parallel
from maxdeck.engine.parallel.mesh import as_spec
from maxdeck.engine.plan.mesh_checks import require_even
from maxdeck.engine.plan.sharding import MeshAxes, ulysses_mesh_axes
from maxdeck.kernels.block_diffusion_attention import block_diffusion_attention, reference_block_diffusion_attention
from maxdeck.kernels.blocks import LANES, padded
from maxdeck.kernels.flash_attention import LOOP_ABOVE_LENGTH, bidirectional_attention
from maxdeck.kernels.sparse_attention import TokenPositions

KeysAndValues = KeyValueCache | tuple[Array, Array]  # A cache, or else keys and values [batch, length, kv_heads, dim].


def require_even_split(heads: int, build: Build) -> None:
    """Raises an InputError unless the mesh divides the query heads evenly. For the context axis they are padded."""
    plan = build.layout.plan
    require_even(plan, plan.in_use["heads"] + ulysses_mesh_axes(plan.in_use["length"]), heads, "query heads")


def require_whole_rows(build: Build) -> None:
    """Raises an InputError if attention would see only part of a row, which block diffusion does not support."""
    plan = build.layout.plan
    if plan.ways("length") > plan.size(_ulysses_axes(plan.in_use["length"], build)):
        raise InputError("Block diffusion needs whole rows on a device. Set context_parallel_strategy=ulysses.")


def _ulysses_axes(length_axes: MeshAxes, build: Build) -> MeshAxes:
    return ulysses_mesh_axes(length_axes, build.parallel.context_parallel_strategy)


def _repeat_kv_heads(x: Array, shards: int) -> Array:
    """Repeats the heads of keys or values until each shard has whole heads."""
    copies = math.lcm(x.shape[2], shards) // x.shape[2]
    return jnp.repeat(x, copies, axis=2) if copies > 1 else x


def _with_heads(x: Array, axis: int, groups: int, heads: int) -> Array:
    """Pads with zeros, or cuts, each of `groups` equal runs of heads along `axis`, so that there are `heads` in all."""
    split = x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])
    widths = [(0, (heads - x.shape[axis]) // groups if each == axis + 1 else 0, 0) for each in range(split.ndim)]
    return lax.collapse(lax.pad(split, jnp.zeros((), x.dtype), widths), axis, axis + 2)


@dataclass(frozen=True)
class AttentionDispatcher:
    """Computes softmax(scale * q k^T) v for a layer, with the kernel and sharding that suit each call."""

    build: Build
    scale: float
    window: int | None = None
    is_chunked: bool = False  # The window does not slide: each document is cut into chunks of that length.
    cap: float | None = None  # The logit softcap.
    indexer: IndexerShape | None = None
    is_causal: bool = True
    is_two_way: bool = False  # Tokens also attend to the later ones that `Context.ahead` allows.
    has_sinks: bool = False

    @property
    def kernel_names(self) -> tuple[tuple[str, str], ...]:
        """Returns the kinds of attention in this layer that do not use the run's fused kernel, and what they use."""
        build = self.build
        if build.attention not in ("splash", "cudnn"):
            return ()
        if self.is_two_way or not self.is_causal:
            is_fused = not self.is_causal and not self.window and build.attention == "splash"
            return () if is_fused else (("two-way attention", "xla"),)
        if build.causal_block:
            return (("block attention", "xla"),)
        if self.indexer:
            return (("sparse attention", "xla"),)
        length_axes = build.layout.plan.in_use["length"]
        shards = build.layout.plan.size(length_axes) // build.layout.plan.size(_ulysses_axes(length_axes, build))
        if shards > 1 and not self._has_halo((build.row_length or 0) // shards):
            if build.parallel.context_parallel_strategy == "ring":
                return (("ring attention", "xla" if self.window else name_in_use(build, "ring_attention_kernel")),)
            return () if build.attention == "splash" else (("all-gather attention", "xla"),)
        if build.attention == "cudnn" and (self.has_sinks or self.cap):
            return (("attention with sinks or a softcap", "xla"),)
        return (("packing", "dense-mask"),) if build.attention == "cudnn" and build.max_segments is None else ()

    def can_mask_prefixes(self, length: int) -> bool:
        """Returns whether the kernel for rows of this length takes `SharedSegments`, and so needs no expansion."""
        is_in_xla = self.build.attention in ("xla", "reference") and length <= LOOP_ABOVE_LENGTH
        return is_in_xla and self.build.layout.ways("length") == 1 and not (self.is_chunked or self.is_two_way)

    def _has_halo(self, shard_length: int) -> bool:
        """Returns whether the window reaches no further than the previous shard."""
        return self.window is not None and self.window <= shard_length

    @jax.named_scope("kernel")
    def __call__(
        self,
        q: Array,
        seen: KeysAndValues,
        ctx: Context,
        sinks: Array | None = None,
        selection: Selection | None = None,
    ) -> Array:
        """Attends q [batch, length, heads, dim] to the keys and values in `seen`."""
        if ctx.prefixes and ctx.prefixes.sources is not None:
            (q, seen), whole = ctx.expanded((q, seen))
            return ctx.collapsed(self(q, seen, whole, sinks))
        if selection and self.indexer:
            selects_all = selection.picks is None and (self.indexer.keeps_tail or self.indexer.keys.size == 1)
            if selection.loss_inputs or not selects_all:
                return self._over_selection(q, seen, ctx, sinks, selection, self.indexer)
        if isinstance(seen, KeyValueCache):
            return self._over_cache(q, seen, ctx, sinks)
        if (self.is_two_way and ctx.ahead is not None) or not self.is_causal:
            return self._bidirectional(q, seen, ctx, sinks)
        return self._over_rows(q, *seen, ctx, sinks)

    def _over_rows(self, q: Array, k: Array, v: Array, ctx: Context, sinks: Array | None) -> Array:
        build = self.build
        layout = self.build.layout
        segments = ctx.attention_segments
        rows, length, heads, _ = layout.plan.used(q.shape, ("batch", "length", "heads", None))
        ulysses_axes = _ulysses_axes(length, build)
        head_shards = layout.plan.size(heads + ulysses_axes)
        count = q.shape[2]
        if count % head_shards:  # Ulysses needs the same number of heads on each shard, so add some that are zero.
            resized = partial(_with_heads, groups=layout.plan.size(heads), heads=count + -count % head_shards)
            q, k, v = (resized(_repeat_kv_heads(x, count), 2) for x in (q, k, v))
            output = self._over_rows(q, k, v, ctx, None if sinks is None else resized(sinks, 0))
            return resized(output, 2, heads=count)
        k, v = (_repeat_kv_heads(x, head_shards) for x in (k, v))
        if self.is_chunked and self.window and self.window < q.shape[1]:  # Treat each chunk as a document.
            segments = jnp.where(ctx.segments > 0, jnp.cumsum(ctx.positions % self.window == 0, 1), 0)
            build = replace(build, max_segments=build.max_segments and build.max_segments + q.shape[1] // self.window)
        length_axes = length[: len(length) - len(ulysses_axes)]
        kernel = (
            self._block_diffusion_kernel(ctx)
            if build.causal_block
            else self._kernel(build, length_axes, q.shape[1], sinks is None)
        )
        attend = context_parallel.ulysses_attention(kernel, ulysses_axes)
        specs = [*[as_spec([rows, length, heads])] * 3, as_spec([rows])]
        arrays = [q, k, v, None if build.max_segments == 1 and not length_axes else segments]
        if sinks is not None:
            specs = [*specs, as_spec([heads + ulysses_axes])]
            arrays = [*arrays, sinks]
        return layout.per_shard(attend, tuple(specs), specs[0])(*arrays)

    def _block_diffusion_kernel(self, ctx: Context) -> Kernel:
        options = dict[str, Any](size=self.build.causal_block, has_noisy_half=ctx.has_noisy_half)
        if self.build.attention == "reference":
            return partial(reference_block_diffusion_attention, scale=self.scale, cap=self.cap, **options)
        return partial(
            block_diffusion_attention, scale=self.scale, cap=self.cap, block=self.build.attention_block, **options
        )

    def _bidirectional(self, q: Array, seen: tuple[Array, Array], ctx: Context, sinks: Array | None) -> Array:
        """Computes bidirectional attention."""
        build = self.build
        layout = self.build.layout
        options = dict[str, Any](scale=self.scale, cap=self.cap)
        rows, _, heads, _ = layout.plan.used(q.shape, ("batch", None, "heads", None))
        k, v = (_repeat_kv_heads(x, layout.plan.size(heads)) for x in seen)
        specs = (*[as_spec([rows, (), heads])] * 3, *[as_spec([rows])] * 2, as_spec([heads]))

        def attend(q: Array, k: Array, v: Array, segments: Array, ahead: Array, sinks: Any) -> Array:
            if self.is_causal or self.window or build.attention != "splash":
                kernel = partial(bidirectional_attention, window=self.window, block=build.attention_block)
                return kernel(q, k, v, segments, ahead, sinks, **options)
            wide = (padded(x, {3: LANES}) for x in (q, k, v))  # Towers have head sizes such as 72.
            return attention_kernel(build)(*wide, segments, sinks, is_causal=False, **options)[..., : v.shape[-1]]

        ahead = ctx.ahead if self.is_causal else jnp.full_like(ctx.segments, q.shape[1])
        return layout.per_shard(attend, specs, specs[0])(q, k, v, ctx.segments, ahead, sinks)

    def _kernel(self, build: Build, length_axes: MeshAxes, length: int, has_no_sinks: bool) -> Kernel:
        """Returns the kernel for one shard, where the mesh axes `length_axes` partition the rows."""
        options: dict[str, Any] = {"scale": self.scale}
        options |= {name: value for name, value in (("window", self.window), ("cap", self.cap)) if value}
        part = length // build.layout.plan.size(length_axes)
        is_plain = has_no_sinks and self.cap is None
        if not length_axes:
            return partial(attention_kernel(build, is_plain), **options)
        if self.window and self._has_halo(part):
            build = replace(build, max_segments=build.max_segments and build.max_segments + 1)
            return context_parallel.with_halo(
                partial(attention_kernel(build, is_plain), **options), length_axes, self.window
            )
        is_balanced = build.parallel.context_parallel_load_balance and part % 2 == 0
        if build.parallel.context_parallel_strategy == "ring":
            strategy = context_parallel.ring_attention
            fused = None if self.window else ring_attention_kernel(build)
        else:
            strategy = context_parallel.all_gather_attention
            fused = attention_kernel(build) if build.attention == "splash" else None
        if not fused:
            options["block"] = build.attention_block
        return strategy(length_axes, is_balanced, fused, **options)

    def _over_cache(self, q: Array, seen: KeyValueCache, ctx: Context, sinks: Array | None) -> Array:
        """Attends to the KV cache. Later tokens that a token attends to must come in the same call."""
        assert ctx.cache_index is not None
        positions = latest = ctx.real_positions
        if size := self.build.causal_block:
            latest = (positions // size + 1) * size - 1  # Padding stays at -1.
        elif self.is_two_way and ctx.ahead is not None:
            latest = positions + ctx.ahead
        earliest = jnp.zeros_like(positions)
        if self.window:
            behind = positions % self.window if self.is_chunked else self.window - 1
            earliest = jnp.maximum(positions - behind, 0)
        is_causal = latest is positions and not self.is_chunked
        kernel = paged_attention_kernel(self.build, ctx.cache_index.kernel, self.window, is_causal)
        return seen.attended(partial(kernel, scale=self.scale, cap=self.cap), q, earliest, latest, sinks)

    def _over_selection(
        self,
        q: Array,
        seen: KeysAndValues,
        ctx: Context,
        sinks: Array | None,
        selection: Selection,
        indexer: IndexerShape,
    ) -> Array:
        if isinstance(seen, KeyValueCache):
            k, v, positions = seen.rows()
            places = TokenPositions(positions, jnp.ones_like(positions))
        else:
            k = seen[0].swapaxes(1, 2)
            v = seen[1].swapaxes(1, 2)
            places = token_positions(ctx)
        ends_entry = (places.positions >= 0) & ((places.positions + 1) % indexer.keys.size == 0)
        entries = jnp.cumsum(ends_entry, 1) - ends_entry

        def keys_for(queries: TokenPositions, start: Array) -> CandidateKeys:
            return CandidateKeys(k, v, queries.sees(places), entries)

        options = dict[str, Any](scale=self.scale, block=self.build.attention_block, keeps_tail=indexer.keeps_tail)
        return selected_attention(q, keys_for, selection, ctx, sinks, **options)
