"""Computes attention over a paged KV cache in plain XLA: a reference, and a blockwise version for any platform.

A call holds the new tokens of several sequences, one after another. Every kernel here and in `paged_attention_tpu` and
`paged_attention_gpu` takes
    q        [tokens, heads, dim]
    pages    a `Pages`, which already holds the new tokens' keys and values
    queries  a `Queries`, which says where each token's keys are
    sinks    [heads]: attention sinks, which are extra logits in the softmax that have no value
and returns [tokens, heads, dim]. The result for a padding token is finite, and means nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.kernels.attention import MASKED, group_heads, masked_attention, softcap, ungroup_heads

QUERY_BLOCK = 32  # The most tokens of one sequence that attend together.
Sums = tuple[Array, Array, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """Holds keys and values in pages of consecutive positions. Each head's keys are followed by its values."""

    entries: Array  # [pages, page_size, 2 * kv_heads, dim], without the factor of 2 if the keys serve as the values.
    scales: Array | None = None  # [pages, page_size, 2 * kv_heads], if the entries are in int8.
    has_values: bool = field(default=True, metadata={"static": True})

    @property
    def size(self) -> int:
        """Returns the number of positions in a page."""
        return self.entries.shape[1]

    @property
    def kv_heads(self) -> int:
        """Returns the number of heads of keys."""
        return self.entries.shape[2] // (1 + self.has_values)

    def read(self, ids: Array) -> tuple[Array, Array]:
        """Returns the dequantized keys and values [rows, kv_heads, positions, dim] in the pages `ids` [rows, count]."""

        def part(number: int) -> Array:
            heads = jnp.arange(self.kv_heads)[:, None] * (1 + self.has_values) + number
            place = ids[:, None], slice(None), heads  # One gather also puts the heads first.
            found = self.entries.at[place].get(mode="clip")
            if self.scales is not None:
                found = found * self.scales.at[place].get(mode="clip")[..., None]
            return found.reshape(len(ids), self.kv_heads, -1, found.shape[-1])

        keys = part(0)
        return keys, part(1) if self.has_values else keys


class Queries(NamedTuple):
    """Describes the tokens of a call. A span is the consecutive tokens of one sequence.

    `spans`, `singles` and `blocks` have rows of (first token, number of tokens). Unused rows come last, and are 0.
    """

    tables: Array  # [spans, pages]: the page that holds each run of `page_size` positions.
    token_spans: Array  # [tokens]: the span of each token.
    earliest: Array  # [tokens]: the first position that each token attends to.
    latest: Array  # [tokens]: the last such position, or -1 for padding.
    spans: Array
    singles: Array  # The spans of one token, by position. Those that share their first page are neighbours.
    blocks: Array  # The other spans, cut into blocks of at most QUERY_BLOCK tokens.


def query_tiles(
    spans: Sequence[tuple[int, int]], positions: np.ndarray, tables: np.ndarray, has_blocks: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the `spans`, `singles` and `blocks` of `Queries`, in shapes that do not depend on the spans."""
    most_spans = len(tables)
    by_first_page = defaultdict[int, list[tuple[int, int]]](list)
    for span, page in zip(spans, tables[:, 0].tolist(), strict=False):
        if span[1] == 1:
            by_first_page[page].append(span)
    groups = sorted(by_first_page.values(), key=lambda group: positions[group[0][0]])
    singles = [span for group in groups for span in group]
    blocks = [
        (start + offset, min(QUERY_BLOCK, count - offset))
        for start, count in spans
        if count > 1
        for offset in range(0, count, QUERY_BLOCK)
    ]
    most_blocks = len(positions) // QUERY_BLOCK + min(most_spans, len(positions) // 2) if has_blocks else 0

    def padded(rows: Sequence[tuple[int, int]], size: int) -> np.ndarray:
        return np.array([*rows, *[(0, 0)] * (size - len(rows))], np.int32).reshape(size, 2)

    return padded(spans, most_spans), padded(singles, most_spans), padded(blocks, most_blocks)


def reference_paged_attention(
    q: Array, pages: Pages, queries: Queries, sinks: Array | None = None, *, scale: float, cap: float | None = None
) -> Array:
    """Gathers each token's whole sequence, and attends to it under a mask."""
    k, v = pages.read(queries.tables[queries.token_spans])
    positions = jnp.arange(k.shape[2])
    mask = (positions >= queries.earliest[:, None]) & (positions <= queries.latest[:, None])
    output = masked_attention(group_heads(q[:, None], pages.kv_heads), k, v, mask[:, None], sinks, scale=scale, cap=cap)
    return ungroup_heads(output)[:, 0]


class LoopSizes(NamedTuple):
    """Says how much one iteration of `blockwise_paged_attention` takes."""

    singles: int
    blocks: int
    keys: int


CPU_SIZES = LoopSizes(singles=4, blocks=1, keys=64)  # What an iteration reads should fit the processor's cache.
ACCELERATOR_SIZES = LoopSizes(singles=32, blocks=16, keys=256)


def blockwise_paged_attention(
    q: Array,
    pages: Pages,
    queries: Queries,
    sinks: Array | None = None,
    *,
    scale: float,
    cap: float | None = None,
    sizes: LoopSizes = CPU_SIZES,
) -> Array:
    """Attends a few sequences to a few pages at a time, so that the cost follows the tokens in the cache."""
    pages_at_once = min(max(1, sizes.keys // pages.size), queries.tables.shape[1])

    def attend(output: Array, tiles: Array, width: int, at_once: int) -> Array:
        def add_tiles(number: Array, output: Array) -> Array:
            starts, counts = jax.lax.dynamic_slice_in_dim(tiles, number * at_once, at_once).T
            is_real = jnp.arange(width) < counts[:, None]
            tokens = jnp.where(is_real, starts[:, None] + jnp.arange(width), starts[:, None])
            earliest = jnp.where(is_real, queries.earliest[tokens], queries.tables.shape[1] * pages.size)
            latest = jnp.where(is_real, queries.latest[tokens], -1)
            tables = queries.tables[queries.token_spans[starts]]
            grouped = group_heads(q[tokens], pages.kv_heads)
            result = _online_softmax(grouped, pages, tables, earliest, latest, pages_at_once, sinks, scale, cap)
            return output.at[jnp.where(is_real, tokens, len(q))].set(ungroup_heads(result), mode="drop")

        at_once = min(at_once, len(tiles))
        if at_once == len(tiles):
            return add_tiles(jnp.int32(0), output)
        return jax.lax.fori_loop(0, -(-jnp.count_nonzero(tiles[:, 1]) // at_once), add_tiles, output)

    output = jnp.zeros_like(q)
    if len(queries.blocks):
        output = attend(output, queries.blocks, min(QUERY_BLOCK, len(q)), sizes.blocks)
    return attend(output, queries.singles, 1, sizes.singles)


def _online_softmax(
    q: Array,
    pages: Pages,
    tables: Array,
    earliest: Array,
    latest: Array,
    pages_at_once: int,
    sinks: Array | None,
    scale: float,
    cap: float | None,
) -> Array:
    """Attends q [rows, kv_heads, group, queries, dim] to the positions from `earliest` to `latest` [rows, queries].

    The loops carry a running maximum, a sum of weights and a sum of weighted values. The first pages of single tokens
    are read only once if all the rows have the same ones, as the samples of one prompt do (cascade attention).
    """
    keys = pages_at_once * pages.size

    def add_pages(q: Array, tables: Array, earliest: Array, latest: Array, sums: Sums) -> Sums:
        first_pages = earliest.min(1, keepdims=True) // pages.size

        def add_next(number: Array, sums: Sums) -> Sums:
            old_max, total, output = sums
            starts = first_pages + number * pages_at_once
            k, v = pages.read(jnp.take_along_axis(tables, starts + jnp.arange(pages_at_once), 1, mode="clip"))
            positions = (starts * pages.size + jnp.arange(keys))[:, None]
            mask = (positions >= earliest[..., None]) & (positions <= latest[..., None])
            scores = scale * jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=jnp.float32)
            scores = jnp.where(mask[:, None, None], softcap(scores, cap), MASKED)
            row_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - row_max)
            rescale = jnp.exp(old_max - row_max)
            weighted = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
            return row_max, total * rescale + weights.sum(-1, keepdims=True), output * rescale + weighted

        return jax.lax.fori_loop(0, (latest - first_pages * pages.size).max() // keys + 1, add_next, sums)

    def rows_as_queries(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.swapaxes(0, 3), tree)

    ones = jnp.ones((*q.shape[:-1], 1))
    sums = ones * (MASKED if sinks is None else sinks.reshape(*q.shape[1:3], 1, 1)), ones, jnp.zeros(q.shape)
    if len(q) > 1 and q.shape[3] == 1:
        is_same = ((tables == tables[0]) | (latest < 0)).all(0)
        shared = pages.size * jnp.cumprod(is_same).sum()
        visible = earliest.T, jnp.minimum(latest, shared - 1).T
        sums = rows_as_queries(add_pages(rows_as_queries(q), tables[:1], *visible, rows_as_queries(sums)))
        earliest = jnp.maximum(earliest, shared)
    _, total, output = add_pages(q, tables, earliest, latest, sums)
    return (output / total).astype(q.dtype)
