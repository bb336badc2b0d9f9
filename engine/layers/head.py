"""Defines the embedding table, and the output head that turns hidden states into logits and losses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Weight
from maxdeck.engine.parallel.mesh import as_spec
from maxdeck.engine.plan.memory import loss_chunk
from maxdeck.kernels import cross_entropy
from maxdeck.kernels.attention import softcap
from maxdeck.kernels.cross_entropy import LossSums
from maxdeck.kernels.matmul import cpu_matmul_transposed

TOKEN_TABLES = ("embed.table", "unembed.table")
CHANGES = "_changes"  # The suffix of the array that an adapter adds to some rows of a table.
_MASKED_CPU_CHUNK = 256  # With smaller chunks, more of the tokens that have no loss weight are skipped.


class Embedding(nnx.Module):
    """Looks up rows of a table [rows, embed], whose first logical axis is named `axis`."""

    def __init__(self, axis: str, rows: int, width: int, build: Build) -> None:
        self.build = build
        self.axis = axis
        self.table = build.weight("embedding", None, **{axis: rows, "embed": width})
        self.table_changes: Weight | None = nnx.data(None)

    def adapt_rows(self, ids: tuple[int, ...]) -> None:
        """Adds a trained float32 update for the rows `ids`, so that those can learn while the table is frozen."""
        self.adapted = ids
        exact = replace(self.build, weight_dtype="float32")
        self.table_changes = exact.weight("adapter", 0.0, adapter=len(ids), embed=self.table.get_value().shape[1])

    def whole(self) -> Array:
        """Returns the table, with any trained row updates added."""
        table = self.table[...]
        changes = self.table_changes
        return table if changes is None else table.at[np.array(self.adapted)].add(changes[...].astype(table.dtype))

    @jax.named_scope("embedding")
    def __call__(self, ids: Array) -> Array:
        constrain = self.build.layout.constrain
        # Cast after the lookup, so that the gradients of a frequent token add up in the weights' precision.
        rows = jnp.take(constrain(self.table[...], self.axis, "embed"), ids, axis=0, mode="clip")
        if self.table_changes is not None:
            count = len(self.adapted)
            update_rows = jnp.zeros(len(self.table[...]), jnp.int32)
            update_rows = (update_rows + count).at[np.array(self.adapted)].set(jnp.arange(count))
            rows += jnp.take(self.table_changes[...], update_rows[ids], axis=0, fill_value=0)
        return constrain(rows.astype(self.build.dtype), "batch", "residual", "embed")


@dataclass(frozen=True)
class Head:
    """Projects hidden states onto the vocabulary, without ever holding all of a batch's logits."""

    table: Array  # [vocab, embed], as stored.
    build: Build
    cap: float | None = None  # The logit softcap.

    def logits(self, hidden: Array) -> Array:
        """Returns the float32 logits [..., vocab] of `hidden` [..., embed]."""
        if self.build.layout.platform == "cpu" and hidden.ndim == 2:
            return softcap(cpu_matmul_transposed(hidden, self._compute_table(self.table), jnp.float32), self.cap)
        return cross_entropy.compute_logits(hidden, self._compute_table(self.table), self.cap)

    @jax.named_scope("head")
    def token_logprobs(
        self, hidden: Array, targets: Array, wanted: Array | None = None, temperature: float = 1
    ) -> Array:
        """Returns log p(target), [batch, length], for `hidden` [batch, length, embed].

        The result may be 0 for tokens that are not `wanted`.
        """
        table = self._compute_table(self.table)

        def chunk_logprobs(hidden: Array, targets: Array) -> Array:
            return cross_entropy.target_logprobs(
                cross_entropy.compute_logits(hidden, table, self.cap) / temperature, targets
            )

        return self.by_chunks(chunk_logprobs, wanted, hidden, targets)

    @jax.named_scope("head")
    def masked_logprobs(self, hidden: Array, targets: Array, wanted: Array) -> Array:
        """Returns `token_logprobs` for the `wanted` tokens, and 0 for others. Its backward pass is the fused loss's."""

        def forward(hidden: Array, table: Array, targets: Array, wanted: Array) -> tuple[Array, Any]:
            logprobs = replace(self, table=table).token_logprobs(hidden, targets, wanted)
            return jnp.where(wanted, logprobs, 0), (hidden, table, targets, wanted)

        def backward(saved: Any, cotangent: Array) -> tuple[Array | None, ...]:
            hidden, table, targets, wanted = saved
            weights = jnp.where(wanted, -cotangent, 0)  # Cross-entropy is the negative of the log-probability.
            _, d_hidden, d_table = self._sums_and_gradients(
                hidden, self._compute_table(table), targets, weights, z_loss=0.0, is_masked=True
            )
            return d_hidden.astype(hidden.dtype), d_table.astype(table.dtype), None, None

        logprobs = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
        logprobs.defvjp(forward, backward)
        return logprobs(hidden, self.table, targets, wanted)

    def logprobs_and_hits(self, hidden: Array, targets: Array, wanted: Array | None) -> tuple[Array, Array]:
        """Returns what `token_logprobs` does, and whether each target is the likeliest token."""
        table = self._compute_table(self.table)

        def of_chunk(hidden: Array, targets: Array) -> tuple[Array, Array]:
            logits = cross_entropy.compute_logits(hidden, table, self.cap)
            target_logits = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
            return target_logits - jax.nn.logsumexp(logits, -1), target_logits >= logits.max(-1)

        return self.by_chunks(of_chunk, wanted, hidden, targets)

    def logprobs_and_entropies(
        self, hidden: Array, targets: Array, wanted: Array, temperature: float
    ) -> tuple[Array, Array]:
        """Returns what `token_logprobs` does, and the entropy of each token's distribution."""
        table = self._compute_table(self.table)

        def of_chunk(hidden: Array, targets: Array) -> tuple[Array, Array]:
            logprobs = jax.nn.log_softmax(cross_entropy.compute_logits(hidden, table, self.cap) / temperature)
            entropies = -(jnp.exp(logprobs) * logprobs).sum(-1)
            return jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0], entropies

        return self.by_chunks(of_chunk, wanted, hidden, targets)

    @jax.named_scope("head")
    def by_chunks(self, function: Callable[..., Any], wanted: Array | None, hidden: Array, *others: Any) -> Any:
        """Applies a per-token `function` in chunks, so that only one chunk of logits exists at a time."""
        ways = self.build.layout.ways("batch")
        chunk = self._chunk_tokens(hidden.shape[0] * hidden.shape[1] // ways, is_masked=wanted is not None) * ways
        if wanted is None or self.build.layout.ways("length") > 1 or wanted.size <= chunk:
            return cross_entropy.by_chunks(function, wanted, (hidden, *others), chunk)
        # With each row's wanted tokens in front, the later chunks have none and are skipped.
        order = jnp.argsort(~wanted, 1, stable=True)
        wanted, inputs = _reordered((wanted, (hidden, *others)), order)
        return _reordered(cross_entropy.by_chunks(function, wanted, inputs, chunk), jnp.argsort(order, 1))

    @jax.named_scope("head")
    def weighted_loss(
        self, hidden: Array, targets: Array, weights: Array, z_loss: float = 0.0, is_masked: bool = False
    ) -> tuple[Array, LossSums]:
        """Returns the weighted sum of cross-entropy and z-loss, and its parts, which have no gradient.

        With `is_masked`, no logits are computed for targets whose weight is 0.
        """

        def forward(hidden: Array, table: Array, targets: Array, weights: Array) -> tuple[Any, Any]:
            sums, *gradients = self._sums_and_gradients(
                hidden, self._compute_table(table), targets, weights, z_loss, is_masked
            )
            return (sums.cross_entropy + sums.z_loss, sums), gradients

        def backward(gradients: list[Array], cotangents: tuple[Array, LossSums]) -> tuple[Array | None, ...]:
            d_hidden, d_table = (cotangents[0] * gradient for gradient in gradients)
            return d_hidden.astype(hidden.dtype), d_table.astype(dtype), None, None

        dtype = self.table.dtype
        loss = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
        loss.defvjp(forward, backward)
        return loss(hidden, self.table, targets, weights)

    def _compute_table(self, table: Array) -> Array:
        return self.build.layout.constrain(table.astype(self.build.dtype), "vocab", "embed")

    def _chunk_tokens(self, tokens: int, *, is_masked: bool) -> int:
        platform = self.build.layout.platform
        asked = self.build.loss_chunk_tokens or (_MASKED_CPU_CHUNK if is_masked and platform == "cpu" else None)
        return loss_chunk(tokens, platform, asked)

    def _sums_and_gradients(
        self, hidden: Array, table: Array, targets: Array, weights: Array, z_loss: float, is_masked: bool
    ) -> tuple[LossSums, Array, Array]:
        layout = self.build.layout
        token_axes = layout.token_axes(targets.shape)
        vocabulary_axes = layout.mesh_axes("vocab", len(table))
        stored = layout.plan.stored(table.shape, ("vocab", "embed"))
        scattered = [tuple(axis for axis in axes if axis in token_axes) for axes in stored]

        def on_shard(hidden: Array, table: Array, targets: Array, weights: Array) -> tuple[LossSums, Array, Array]:
            sums, d_hidden, d_table = cross_entropy.sums_and_gradients(
                hidden.reshape(targets.size, -1),
                table,
                targets.ravel(),
                weights.ravel(),
                chunk_tokens=self._chunk_tokens(targets.size, is_masked=is_masked),
                z_loss=z_loss,
                cap=self.cap,
                vocabulary_axes=vocabulary_axes,
                weighted=jax.lax.pmax((weights != 0).sum(), token_axes) if is_masked else None,
            )
            for dimension, axes in enumerate(scattered):
                if axes:  # Reduce-scatter now, or XLA would hold the whole gradient through the backward pass.
                    d_table = jax.lax.psum_scatter(d_table, axes, scatter_dimension=dimension, tiled=True)
                    d_hidden, d_table = jax.lax.optimization_barrier((d_hidden, d_table))
            d_table = jax.lax.psum(d_table, tuple(axis for axis in token_axes if axis not in sum(scattered, ())))
            return (
                jax.lax.psum(sums, token_axes),
                jax.lax.psum(d_hidden, vocabulary_axes).reshape(hidden.shape),
                d_table,
            )

        rows = layout.spec(targets.shape, ("batch", "length"))
        table_spec = layout.spec(table.shape, ("vocab", "embed"))
        d_table_spec = as_spec([vocabulary_axes + scattered[0], scattered[1]])
        sharded = layout.per_shard(on_shard, (rows, table_spec, rows, rows), (as_spec([]), rows, d_table_spec))
        return sharded(hidden, table, targets, weights)


def _reordered(arrays: Any, order: Array) -> Any:
    """Permutes each row of a pytree of [batch, length, ...]."""
    permute = jax.vmap(lambda row, own: row.at[own].get(unique_indices=True, mode="promise_in_bounds"))
    return jax.tree.map(lambda x: permute(x, order), arrays)
