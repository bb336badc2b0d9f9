"""From logits to the next token. `filtered` and `sample` are the plain form, for one setting; `choose` gives each row
its own, and sorts nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MOST_TOP = 20


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0  # As a share of the likeliest token's probability.
    repetition_penalty: float = 1.0  # Shrinks the logits of the prompt's tokens and the new ones, by this factor.
    frequency_penalty: float = 0.0  # Taken from a logit for each time that its token was generated.
    presence_penalty: float = 0.0  # The same, once.

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


def filtered(logits: Array, sampling: Sampling) -> Array:
    """Temperature, then top-k, top-p and min-p. What they remove becomes minus infinity."""
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = _from(logits, jax.lax.top_k(logits, sampling.top_k)[0][..., -1:])
    if sampling.top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(ranked)
        is_needed = (jnp.cumsum(shares, -1) - shares < sampling.top_p).at[..., 0].set(True)
        logits = _from(logits, jnp.where(is_needed, ranked, jnp.inf).min(-1, keepdims=True))
    return _from(logits, logits.max(-1, keepdims=True) + jnp.log(sampling.min_p))


def _from(logits: Array, least: Array) -> Array:
    return jnp.where(logits >= least, logits, -jnp.inf)


def _draw(logits: Array, seed: Array, stream: Array, position: Array) -> Array:
    return jax.random.categorical(
        jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), position), logits
    )


@jax.jit(static_argnames="sampling")
def sample(logits: Array, seed: Array, requests: Array, positions: Array, sampling: Sampling) -> Array:
    """A draw depends on the seed, the request's number and its position, not on what else is in the batch."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    return jax.vmap(_draw, (0, None, 0, 0))(filtered(logits, sampling), seed, requests, positions)


class Controls(NamedTuple):
    """Each field is [rows], and so is each of `sampling`."""

    sampling: Sampling
    seeds: Array
    streams: Array
    positions: Array  # Of the token to choose.
    forced: Array  # A token to score instead, or -1.


class History(NamedTuple):
    """For penalties. Each of its rows serves as many neighbouring rows of the logits."""

    tokens: Array  # [sequences, length]
    prompt_lengths: Array


class Choice(NamedTuple):
    tokens: Array
    logprobs: Array
    tempered_logprobs: Array  # At the row's temperature, and otherwise the model's own.
    is_likeliest: Array
    top_tokens: Array
    top_logprobs: Array


def choose(logits: Array, controls: Controls, history: History | None, top: int) -> Choice:
    """logits [rows, vocabulary]. Work that no row asks for is skipped."""
    sampling = controls.sampling
    adjusted = logits if history is None else penalized(logits, controls, history)

    def drawn() -> Array:
        tokens = jax.vmap(_draw)(filtered_by_row(adjusted, sampling), *controls[1:4])
        return jnp.where(sampling.temperature > 0, tokens, likeliest)

    likeliest = _first_peak(adjusted)
    tokens = jax.lax.cond(jnp.any(sampling.temperature > 0), drawn, lambda: likeliest)
    tokens = jnp.where(controls.forced >= 0, controls.forced, tokens)
    total = jax.nn.logsumexp(logits, -1)
    picked = jnp.take_along_axis(logits, tokens[:, None], -1)[:, 0]
    top_logits, top_tokens = jax.lax.top_k(logits, min(top, logits.shape[-1]))
    heat = jnp.where(sampling.temperature > 0, sampling.temperature, 1)[:, None]
    tempered = jax.lax.cond(
        jnp.any(heat != 1), lambda: -jax.nn.logsumexp((logits - picked[:, None]) / heat, -1), lambda: picked - total
    )
    return Choice(tokens, picked - total, tempered, picked == logits.max(-1), top_tokens, top_logits - total[:, None])


def _first_peak(logits: Array) -> Array:
    """argmax, as two plain reductions, which XLA's CPU back end vectorizes."""
    size = logits.shape[-1]
    return jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(size), size - 1).min(-1)


def penalized(logits: Array, controls: Controls, history: History) -> Array:
    def of_row(logits: Array, sampling: Sampling, position: Array, tokens: Array, prompt_length: Array) -> Array:
        index = jnp.arange(len(tokens))
        zeros = jnp.zeros(len(logits))
        is_seen = zeros.at[tokens].add(index < position) > 0
        counts = zeros.at[tokens].add((index >= prompt_length) & (index < position))
        factor = jnp.where(is_seen, sampling.repetition_penalty, 1)
        logits = jnp.where(logits > 0, logits / factor, logits * factor)
        return logits - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty

    by_row = (jnp.repeat(x, len(logits) // len(x), 0) for x in history)
    return jax.vmap(of_row)(logits, controls.sampling, controls.positions, *by_row)


def filtered_by_row(logits: Array, sampling: Sampling) -> Array:
    """The same as `filtered`, but for a constant in each row, which lets the temperature be tiny."""
    temperature, top_k, top_p, min_p = (jnp.asarray(x)[:, None] for x in jax.tree.leaves(sampling)[:4])
    logits = (logits - logits.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)

    def cut(logits: Array) -> Array:
        logits = _leading(logits, jnp.ones_like(logits), top_k, top_k > 0)
        return _from(_leading(logits, jax.nn.softmax(logits), top_p, top_p < 1), jnp.log(min_p))

    return jax.lax.cond(jnp.any((top_k > 0) | (top_p < 1) | (min_p > 0)), cut, lambda x: x, logits)


def _leading(logits: Array, weights: Array, needed: Array, is_on: Array) -> Array:
    """The fewest of the highest logits whose weights add up to `needed`. The cut is found one bit at a time."""
    depths = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)  # Ordered as the floats are, and 0 at the top.

    def with_bit(step: Array, too_shallow: Array) -> Array:
        tried = too_shallow | (1 << (30 - step))
        return jnp.where(jnp.where(depths < tried, weights, 0).sum(-1, keepdims=True) < needed, tried, too_shallow)

    cut = jax.lax.fori_loop(0, 31 * is_on.any(), with_bit, jnp.zeros(needed.shape, jnp.int32))
    return jnp.where(is_on & (depths > cut), -jnp.inf, logits)
