"""From logits to the next token."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0


def filtered(logits: Array, sampling: Sampling) -> Array:
    """Temperature, then top-k, then top-p. What they remove becomes minus infinity."""
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = jnp.where(logits >= jax.lax.top_k(logits, sampling.top_k)[0][..., -1:], logits, -jnp.inf)
    if sampling.top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(ranked)
        is_needed = (jnp.cumsum(shares, -1) - shares < sampling.top_p).at[..., 0].set(True)
        logits = jnp.where(logits >= jnp.where(is_needed, ranked, jnp.inf).min(-1, keepdims=True), logits, -jnp.inf)
    return logits


@jax.jit(static_argnames="sampling")
def sample(logits: Array, seed: Array, requests: Array, positions: Array, sampling: Sampling) -> Array:
    """A draw depends on the seed, the request's number and its position, not on what else is in the batch."""
    if sampling.temperature == 0:
        return logits.argmax(-1)

    def draw(row: Array, request: Array, position: Array) -> Array:
        return jax.random.categorical(
            jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), request), position), row
        )

    return jax.vmap(draw)(filtered(logits, sampling), requests, positions)
