"""The gated delta rule: linear attention whose state, a matrix for each head, is decayed and then corrected.

    S = exp(log_decay) S;   S += k (strength (v - k S));   output = q S

Both forms take, in float32,
    q, k       [batch, length, heads, key_dim]
    v          [batch, length, heads, value_dim]
    log_decay  [batch, length, heads, 1], or key_dim in the last axis for Kimi delta attention
    strength   [batch, length, heads]. With a log_decay of 0, a strength of 0 leaves the state as it is.
    starts     [batch, length]: true where a document begins, and the state is emptied first
    state      [batch, heads, key_dim, value_dim]
and return the outputs and the last state.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxdeck.kernels.blocks import in_blocks, joined

_exactly = partial(jnp.matmul, precision="highest")


def recurrent_delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, strength: Array, starts: Array, state: Array
) -> tuple[Array, Array]:
    """A token at a time. It is the reference, and the form for decoding."""

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, log_decay, strength, starts = token
        state = jnp.where(starts[:, None, None, None], 0, state) * jnp.exp(log_decay)[..., None]
        correction = strength[..., None] * (v - (k[..., None] * state).sum(-2))
        state += k[..., None] * correction[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    state, outputs = lax.scan(step, state, tuple(x.swapaxes(0, 1) for x in (q, k, v, log_decay, strength, starts)))
    return outputs.swapaxes(0, 1), state


def chunked_delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, strength: Array, starts: Array, state: Array
) -> tuple[Array, Array]:
    """Matmuls within each chunk, and a recurrence only between chunks (Yang et al., 2024, arXiv:2412.06464)."""
    length = q.shape[1]
    is_per_channel = log_decay.shape[-1] > 1
    size = min(length, 16 if is_per_channel else 64)  # A decay for each channel costs size x key_dim a token.
    inputs = q, k, v, log_decay, strength[..., None], starts[..., None, None]
    chunks = tuple(in_blocks(x, size).swapaxes(2, 3) for x in inputs)  # [chunks, batch, heads, size, dim]
    solved = lax.map(jax.checkpoint(_solve), chunks) if is_per_channel else _solve(chunks)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        own, per_state, q_from_state, q_on_k, k_to_end, state_to_end = chunk
        corrections = own - per_state @ state
        return state_to_end * state + k_to_end.mT @ corrections, q_from_state @ state + q_on_k @ corrections

    state, outputs = lax.scan(step, state, solved)
    return joined(outputs.swapaxes(2, 3))[:, :length], state


@jax.custom_jvp
def _inverse_of_identity_plus(lower: Array) -> Array:
    """By substitution in blocks that double. LAPACK's solver deadlocks when all the CPU's devices call it at once."""
    index = np.arange(size := lower.shape[-1])
    inverse = jnp.broadcast_to(jnp.eye(size), lower.shape)
    for level in range((size - 1).bit_length()):
        joining = jnp.where((index[:, None] ^ index) >> level == 1, lower, 0)  # Between two halves of a block.
        inverse -= _exactly(inverse, _exactly(joining, inverse)) if level else joining
    return inverse


_inverse_of_identity_plus.defjvps(lambda change, inverse, _: -_exactly(inverse, _exactly(change, inverse)))


def _solve(chunk: tuple[Array, ...]) -> tuple[Array, ...]:
    """All that does not depend on the state at the chunk's start. Each array is [..., size, dim]."""
    q, k, v, log_decay, strength, starts = chunk
    decayed = jnp.cumsum(log_decay, -2)
    documents = jnp.cumsum(starts, -2)
    reaches = jnp.tri(q.shape[-2], dtype=bool) & (documents == documents.mT)
    # Each span's own sum of logs: a ratio of two decays overflows, and a difference of two long sums loses digits.
    spans = jnp.cumsum(log_decay[..., :, None, :] * jnp.tri(q.shape[-2], k=-1)[..., None], -3)
    between = jnp.where(reaches[..., None], jnp.exp(spans), 0)

    def on_keys(x: Array) -> Array:
        if log_decay.shape[-1] == 1:
            return (x @ k.mT) * between[..., 0]
        return (x[..., :, None, :] * k[..., None, :, :] * between).sum(-1)

    from_state = jnp.exp(decayed) * (documents == 0)
    to_end = between[..., -1, :, :]
    inverse = _inverse_of_identity_plus(jnp.tril(strength * on_keys(k), -1))
    solved = _exactly(inverse, strength * jnp.concatenate([v, k * from_state], -1))
    own, per_state = jnp.split(solved, [v.shape[-1]], -1)
    return own, per_state, q * from_state, on_keys(q), k * to_end, from_state[..., -1:, :].mT
