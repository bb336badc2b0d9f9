"""Computes the gated delta rule: linear attention whose state, one matrix per head, is decayed and then corrected.

    S = exp(log_decay) * S
    S = S + k^T (beta * (v - k S))
    output = q S

Both versions take, in float32,
    q, k       [batch, length, heads, key_dim]
    v          [batch, length, heads, value_dim]
    log_decay  [batch, length, heads, 1], or key_dim in the last axis for Kimi Delta Attention. Papers call it g.
    beta       [batch, length, heads]: the write strength. With beta = 0 and log_decay = 0 the state is unchanged.
    starts     [batch, length]: true where a document begins. The state is reset to zero before that token.
    state      [batch, heads, key_dim, value_dim]
and return the outputs [batch, length, heads, value_dim] and the final state.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxdeck.kernels.blocks import join_blocks, split_into_blocks

_precise_matmul = partial(jnp.matmul, precision="highest")


def recurrent_delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, starts: Array, state: Array
) -> tuple[Array, Array]:
    """Applies the rule one token at a time. This is the reference, and decoding uses it too."""

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, log_decay, beta, starts = token
        state = jnp.where(starts[:, None, None, None], 0, state) * jnp.exp(log_decay)[..., None]
        correction = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state += k[..., None] * correction[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    state, outputs = lax.scan(step, state, tuple(x.swapaxes(0, 1) for x in (q, k, v, log_decay, beta, starts)))
    return outputs.swapaxes(0, 1), state


def chunked_delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, starts: Array, state: Array
) -> tuple[Array, Array]:
    """Applies the rule with matmuls inside each chunk and a recurrence only between chunks.

    This is the chunkwise form of Gated DeltaNet (Yang et al., 2024, arXiv:2412.06464).
    """
    length = q.shape[1]
    is_per_channel = log_decay.shape[-1] > 1
    size = min(length, 16 if is_per_channel else 64)  # Per-channel decay costs size * key_dim per token.
    inputs = q, k, v, log_decay, beta[..., None], starts[..., None, None]
    chunks = tuple(split_into_blocks(x, size).swapaxes(2, 3) for x in inputs)  # [chunks, batch, heads, size, dim]
    solved = lax.map(jax.checkpoint(_solve), chunks) if is_per_channel else _solve(chunks)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        u, w, q_from_state, scores, k_to_end, state_to_end = chunk
        corrections = u - w @ state
        return state_to_end * state + k_to_end.mT @ corrections, q_from_state @ state + scores @ corrections

    state, outputs = lax.scan(step, state, solved)
    return join_blocks(outputs.swapaxes(2, 3))[:, :length], state


@jax.custom_jvp
def _inverse_of_identity_plus(lower: Array) -> Array:
    """Returns (I + lower)^-1 for a strictly lower triangular matrix, by substitution in blocks that double in size.

    LAPACK's triangular solver is not used, because it deadlocks when all CPU devices call it at once.
    """
    size = lower.shape[-1]
    index = np.arange(size)
    inverse = jnp.broadcast_to(jnp.eye(size), lower.shape)
    for level in range((size - 1).bit_length()):
        off_diagonal = jnp.where((index[:, None] ^ index) >> level == 1, lower, 0)  # Links the two halves of a block.
        inverse -= _precise_matmul(inverse, _precise_matmul(off_diagonal, inverse)) if level else off_diagonal
    return inverse


_inverse_of_identity_plus.defjvps(
    lambda tangent, inverse, _: -_precise_matmul(inverse, _precise_matmul(tangent, inverse))
)


def _solve(chunk: tuple[Array, ...]) -> tuple[Array, ...]:
    """Computes everything that does not depend on the state at the chunk's start. Each array is [..., size, dim].

    `u` and `w` are those of the paper's WY representation: the chunk's corrections are `u - w @ state`.
    """
    q, k, v, log_decay, beta, starts = chunk
    log_decay_so_far = jnp.cumsum(log_decay, -2)
    documents = jnp.cumsum(starts, -2)
    mask = jnp.tri(q.shape[-2], dtype=bool) & (documents == documents.mT)
    # Sum each span's logs separately: a ratio of two decays overflows, and a difference of two long sums loses digits.
    spans = jnp.cumsum(log_decay[..., :, None, :] * jnp.tri(q.shape[-2], k=-1)[..., None], -3)
    pair_decay = jnp.where(mask[..., None], jnp.exp(spans), 0)

    def decayed_scores(x: Array) -> Array:
        if log_decay.shape[-1] == 1:
            return (x @ k.mT) * pair_decay[..., 0]
        return (x[..., :, None, :] * k[..., None, :, :] * pair_decay).sum(-1)

    from_state = jnp.exp(log_decay_so_far) * (documents == 0)
    to_end = pair_decay[..., -1, :, :]
    inverse = _inverse_of_identity_plus(jnp.tril(beta * decayed_scores(k), -1))
    solved = _precise_matmul(inverse, beta * jnp.concatenate([v, k * from_state], -1))
    u, w = jnp.split(solved, [v.shape[-1]], -1)
    return u, w, q * from_state, decayed_scores(q), k * to_end, from_state[..., -1:, :].mT
