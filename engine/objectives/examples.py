"""Gives a loss on whole sequences one view of a batch of examples, whether or not `ExamplePacker` has packed it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras, rows_and_known
from maxdeck.engine.data.loader.example_packing import PackedExtras
from maxdeck.engine.data.loader.shared_prefixes import MOST_SEQUENCES
from maxdeck.engine.layers.base import Context, MediaEmbeddings, Reports
from maxdeck.engine.layers.decoder import Decoder, DecoderOutput
from maxdeck.engine.layers.multimodal.towers import Media


@dataclass(frozen=True)
class Examples:
    """Holds examples of `sides` sequences each. Results for them are [examples, sides], with zeros for empty places."""

    rows: Batch  # [rows, length]
    sides: int
    values: Any = None  # Each example's own extras, as [examples, ...].
    packed: PackedExtras | None = None
    media: Media | None = None  # It has a row for each example, since the sides have the same prompt.

    @staticmethod
    def of(batch: Batch | BatchWithExtras, sides: int) -> "Examples":
        """Reads a packed batch, or one that is [rows, sides, length]."""
        rows, extras = rows_and_known(batch)
        if isinstance(extras, PackedExtras):
            return Examples(rows, sides, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), extras.values), extras)
        rows = Batch(*(x.reshape(-1, x.shape[-1]) for x in rows))
        return Examples(rows, sides, media=extras) if isinstance(extras, Media) else Examples(rows, sides, extras)

    @property
    def context(self) -> Context:
        """Returns the model's inputs, without media or a random key."""
        rows = self.rows
        return Context(
            rows.tokens, rows.positions, rows.segments, prefixes=self.packed.prefixes if self.packed else None
        )

    @property
    def lengths(self) -> Array:
        """Returns each sequence's number of loss tokens."""
        return self.sums(jnp.ones_like(self.rows.weights))

    @property
    def tokens(self) -> Array:
        """Returns the number of tokens that the model computes. A shared prompt counts once."""
        return (self.rows.segments > 0).sum()

    def sums(self, by_token: Array) -> Array:
        """Returns the sum of `by_token` [rows, length] over each sequence's loss tokens."""
        weighted = by_token * self.rows.weights
        if not self.packed:
            return weighted.sum(-1).reshape(-1, self.sides)
        by_segment = jax.vmap(partial(jax.ops.segment_sum, num_segments=1 + MOST_SEQUENCES))
        return by_segment(weighted, self.rows.segments)[:, 1:].reshape(-1, self.sides)

    def forward(self, model: Decoder, key: Array | None = None) -> DecoderOutput:
        """Runs the model. Its towers run once for each example."""
        ctx = model.with_media(replace(self.context, key=key), self.media)
        if ctx.inserted:
            by_row = ctx.coordinates, ctx.ahead, ctx.inserted.where
            coordinates, ahead, where = jax.tree.map(lambda x: jnp.repeat(x, self.sides, 0), by_row)
            inserted = MediaEmbeddings(where, jnp.repeat(ctx.inserted.vectors, self.sides, 1))
            ctx = replace(ctx, coordinates=coordinates, ahead=ahead, inserted=inserted)
        return model(ctx)

    def logprobs(self, model: Decoder, key: Array | None = None) -> tuple[Array, dict[str, Reports]]:
        """Returns the log-probability of each sequence's answer, and the layers' reports."""
        hidden, _, reports = self.forward(model, key)
        return self.sums(model.head.masked_logprobs(hidden, self.rows.targets, self.rows.weights > 0)), reports
