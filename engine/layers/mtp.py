"""Defines multi-token prediction (MTP, arXiv:2412.19437), for training and for speculative decoding.

There is one extra layer per MTP depth. Each combines the previous depth's hidden states with the embeddings of the
tokens that those predict, and shares the model's output head.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context, Reports
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import TRANSPOSED
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.stack import Stack
from maxdeck.engine.weight_maps.table import Entry, Ignore, Row, Table, Under

MTP_PREFIX = "predictors."


class MtpLayer(nnx.Module):
    """Computes one MTP depth: norm(block(join([norm(embedded), norm(hidden)])))."""

    def __init__(
        self, layer: Hashable, block: Callable[[Any, Build], nnx.Module], norm: NormShape, build: Build
    ) -> None:
        self.embed_norm, self.hidden_norm, self.final_norm = (Norm(norm, build) for _ in range(3))
        self.join = Linear({"joined": 2 * norm.size}, {"embed": norm.size}, build)
        self.layers = Stack((layer,), block, build)

    @jax.named_scope("mtp")
    def __call__(self, hidden: Array, embedded: Array, ctx: Context) -> tuple[Array, Array, dict[str, Reports]]:
        x, reports = self.layers(self.joined(hidden, embedded), ctx)
        return self.final_norm(x), x, reports

    def joined(self, hidden: Array, embedded: Array) -> Array:
        """Returns the block's input."""
        return self.join(jnp.concatenate([self.embed_norm(embedded), self.hidden_norm(hidden)], -1))


def with_mtp_rows(table: Table, layers: int, predictors: int) -> Table:
    """Returns `table` with rows for the MTP layers.

    Hugging Face's files number them after the model's own layers, and give each a copy of the embedding and the head.
    """
    per_layer = [row for row in table.rows if isinstance(row, Row) and row.ours.startswith("layers.{n}.")]

    def rows(depth: int) -> Iterator[Entry | Under]:
        ours = f"{MTP_PREFIX}{depth}"
        index = str(layers + depth)
        for row in per_layer:
            own, needed = (name and f"{ours}.{name.replace('{n}', '0')}" for name in (row.ours, row.beside))
            also = tuple(name.replace("{n}", index) for name in row.also)
            yield replace(row, ours=own, beside=needed, theirs=row.theirs.replace("{n}", index), also=also)
        yield Under(
            ours,
            per_layer[0].theirs.partition("{n}")[0] + index,
            Row("{embed,hidden,final}_norm.scale", "{enorm,hnorm,shared_head.norm}.weight"),
            Row("{embed,hidden,final}_norm.bias", "{enorm,hnorm,shared_head.norm}.bias"),
            Row("join.kernel", "eh_proj.weight", TRANSPOSED),
            *(Ignore(name, "a copy") for name in ("embed_tokens.weight", "shared_head.head.weight")),
        )

    extra = (row for depth in range(predictors if per_layer else 0) for row in rows(depth))
    return Table(*table.rows, *extra, optional_prefix=table.optional_prefix)
