"""Computes cross-entropy fused with the output projection, so that only one chunk of logits exists at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from maxdeck.kernels.attention import MASKED, softcap
from maxdeck.kernels.blocks import padded


class LossSums(NamedTuple):
    """Holds the cross-entropy, the z-loss and the right predictions, each as a weighted sum over tokens."""

    cross_entropy: Array
    z_loss: Array
    correct: Array  # A token counts if its target has the largest logit.


def compute_logits(hidden: Array, table: Array, cap: float | None = None) -> Array:
    """Returns the softcapped float32 logits of `hidden` [..., dim] and `table` [vocabulary, dim]."""
    return softcap(jnp.einsum("...d,vd->...v", hidden, table, preferred_element_type=jnp.float32), cap)


def reference_sums(
    hidden: Array, table: Array, targets: Array, weights: Array, *, z_loss: float = 0.0, cap: float | None = None
) -> LossSums:
    """Computes the weighted sums as in the textbook, with all the logits in memory."""
    logits = compute_logits(hidden, table, cap)
    log_partition = jax.nn.logsumexp(logits, -1)
    target_logit = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return LossSums(
        cross_entropy=(weights * (log_partition - target_logit)).sum(),
        z_loss=z_loss * (weights * log_partition**2).sum(),
        correct=(weights * (target_logit >= logits.max(-1))).sum(),
    )


def max_and_sum(logits: Array) -> tuple[Array, Array]:
    """Returns each row's maximum, and its sum of exp(logit - maximum)."""
    row_max = logits.max(-1)
    return row_max, jnp.exp(logits - row_max[:, None]).sum(-1)


def online_max_and_sum(logits: Array) -> tuple[Array, Array]:
    """Computes `max_and_sum` as an online softmax, which reads the logits once and so is faster on a GPU."""

    def merged(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        factor = jnp.exp(-jnp.abs(a[0] - b[0]))
        return jnp.maximum(a[0], b[0]), jnp.where(a[0] > b[0], a[1] + factor * b[1], b[1] + factor * a[1])

    return lax.reduce((logits, jnp.ones_like(logits)), (jnp.float32(MASKED), jnp.float32(0)), merged, (1,))


def _chunked(x: Array, chunks: int) -> Array:
    """Splits [n, ...] into [chunks, n / chunks, ...], and pads the end with zeros."""
    return padded(x, {0: chunks}).reshape(chunks, -1, *x.shape[1:])


def sums_and_gradients(
    hidden: Array,
    table: Array,
    targets: Array,
    weights: Array,
    *,
    chunk_tokens: int,
    z_loss: float = 0.0,
    cap: float | None = None,
    vocabulary_axes: tuple[str, ...] = (),
    weighted: Array | None = None,
) -> tuple[LossSums, Array, Array]:
    """Returns the weighted sums, and their total's gradients for `hidden` and `table`.

    `hidden` is [tokens, dim] and `table` is [vocabulary, dim]. Taking the gradients while a chunk's logits exist avoids
    computing the logits twice. If the table is sharded over `vocabulary_axes`, the gradient for `hidden` is this
    shard's term of a sum over those axes.

    `weighted` is an upper bound on the number of tokens with a nonzero weight. If it is given, those tokens are moved
    to the front and the remaining chunks are skipped.
    """
    first_id = lax.axis_index(vocabulary_axes) * table.shape[0] if vocabulary_axes else 0
    ids = first_id + jnp.arange(table.shape[0])

    def add_chunk(table_gradient: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        hidden, targets, weights = chunk
        logits = compute_logits(hidden, table, cap)
        own_max, own_sum = lax.platform_dependent(logits, cuda=online_max_and_sum, default=max_and_sum)
        row_max = lax.pmax(own_max, vocabulary_axes)
        log_partition = row_max + jnp.log(lax.psum(own_sum * jnp.exp(own_max - row_max), vocabulary_axes))
        local_logit = jnp.take_along_axis(logits, (targets - first_id)[:, None], -1, mode="clip")[:, 0]
        target_logit = lax.psum(jnp.where((targets >= ids[0]) & (targets <= ids[-1]), local_logit, 0), vocabulary_axes)
        sums = LossSums(  # These are not shared with `reference_sums`, so that a test of the two can find a fault here.
            cross_entropy=(weights * (log_partition - target_logit)).sum(),
            z_loss=z_loss * (weights * log_partition**2).sum(),
            correct=(weights * (target_logit >= row_max)).sum(),
        )

        # d loss / d logits = weight * (softmax * (1 + 2 * z_loss * log Z) - one_hot(target))
        with jax.named_scope("backward"):  # JAX takes this for the forward pass, but a profile should not.
            cotangent = jnp.exp(logits - log_partition[:, None]) * (1 + 2 * z_loss * log_partition)[:, None]
            cotangent = weights[:, None] * (cotangent - (ids == targets[:, None]))
            if cap is not None:
                cotangent = cotangent * (1 - jnp.square(logits / cap))
            cotangent = cotangent.astype(hidden.dtype)
            table_gradient += jnp.einsum("tv,td->vd", cotangent, hidden, preferred_element_type=jnp.float32)
            return table_gradient, (sums, cotangent @ table)

    tokens = hidden.shape[0]
    chunks = -(-tokens // chunk_tokens)
    no_gradient = jnp.zeros(table.shape, jnp.float32)
    if weighted is None:
        pieces = tuple(_chunked(x, chunks) for x in (hidden, targets, weights))
        table_gradient, (sums, hidden_gradient) = lax.scan(add_chunk, no_gradient, pieces)
        return jax.tree.map(jnp.sum, sums), hidden_gradient.reshape(-1, hidden.shape[1])[:tokens], table_gradient

    order = jnp.argsort(weights == 0, stable=True)
    pieces = tuple(_chunked(x[order], chunks) for x in (hidden, targets, weights))

    def add_at(index: Array, totals: tuple[LossSums, Array, Array]) -> tuple[LossSums, Array, Array]:
        table_gradient, (sums, hidden_gradient) = add_chunk(totals[2], tuple(x[index] for x in pieces))
        return jax.tree.map(jnp.add, totals[0], sums), totals[1].at[index].set(hidden_gradient), table_gradient

    zeros = LossSums(*jnp.zeros(3, jnp.float32)), jnp.zeros_like(pieces[0]), no_gradient
    sums, hidden_gradient, table_gradient = lax.fori_loop(0, -(-weighted // pieces[1].shape[1]), add_at, zeros)
    return sums, hidden_gradient.reshape(-1, hidden.shape[1])[jnp.argsort(order)], table_gradient


def target_logprobs(logits: Array, targets: Array) -> Array:
    """Returns the log-probability of each of `targets` [...] under `logits` [..., vocabulary]."""
    return jnp.take_along_axis(logits, targets[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)


def by_chunks(function: Callable[..., Any], wanted: Array | None, inputs: Any, chunk_tokens: int) -> Any:
    """Returns `function(*inputs)`, computed in chunks that the backward pass recomputes.

    `function` must treat each token of [batch, length, ...] separately. A chunk in which no token is `wanted` is
    skipped and gives zeros.
    """

    @jax.checkpoint
    def apply_to_chunk(chunk: tuple[Array | None, Any]) -> Any:
        if chunk[0] is None:
            return function(*chunk[1])
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *chunk[1]))
        return lax.cond(chunk[0].any(), lambda: function(*chunk[1]), lambda: zeros)

    batch, length = jax.tree.leaves(inputs)[0].shape[:2]
    chunks = min(length, -(-batch * length // chunk_tokens))  # Splitting the length keeps the batch sharded.
    results = lax.map(apply_to_chunk, jax.tree.map(lambda x: _chunked(x.swapaxes(0, 1), chunks), (wanted, inputs)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length].swapaxes(0, 1), results)
