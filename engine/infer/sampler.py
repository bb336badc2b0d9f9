"""Samples the next token from logits.

Decoding uses `choose`, which takes separate settings for each row and sorts nothing. `filtered` and `sample` are its
plain references, for one setting, and only tests use them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 320
_GROUP_SIZE = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """Holds the sampling settings of a request."""

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps all tokens.
    top_p: float = 1.0
    min_p: float = 0.0  # This is a fraction of the likeliest token's probability.
    repetition_penalty: float = 1.0  # It divides positive logits, and multiplies negative ones, of tokens seen so far.
    frequency_penalty: float = 0.0  # It is subtracted from a logit for each time that its token was generated.
    presence_penalty: float = 0.0  # It is subtracted from a logit once if its token was generated.

    @property
    def penalizes(self) -> bool:
        """Returns whether any penalty is on."""
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


def filtered(logits: Array, sampling: Sampling) -> Array:
    """Applies temperature, top-k, top-p and min-p, in that order. Removed tokens get a logit of -inf.

    This is the plain reference for `filtered_by_row`.
    """
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = _keep_at_least(logits, jax.lax.top_k(logits, sampling.top_k)[0][..., -1:])
    if sampling.top_p < 1:
        ranked = jnp.sort(logits, descending=True)
        shares = jax.nn.softmax(ranked)
        is_needed = (jnp.cumsum(shares, -1) - shares < sampling.top_p).at[..., 0].set(True)
        logits = _keep_at_least(logits, jnp.where(is_needed, ranked, jnp.inf).min(-1, keepdims=True))
    return _keep_at_least(logits, logits.max(-1, keepdims=True) + jnp.log(sampling.min_p))


def _keep_at_least(logits: Array, threshold: Array) -> Array:
    return jnp.where(logits >= threshold, logits, -jnp.inf)


def _draw(logits: Array, seed: Array, stream: Array, position: Array) -> Array:
    """Draws a group of tokens by its probability, and then a token in it, which takes few random numbers."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), position)
    groups = jnp.pad(logits, (0, -len(logits) % _GROUP_SIZE), constant_values=-jnp.inf).reshape(-1, _GROUP_SIZE)
    noise = jax.random.gumbel(key, (len(groups) + _GROUP_SIZE,))
    group = (jax.nn.logsumexp(groups, -1) + noise[_GROUP_SIZE:]).argmax()
    return group * _GROUP_SIZE + (groups[group] + noise[:_GROUP_SIZE]).argmax()


@jax.jit(static_argnames="sampling")
def sample(logits: Array, seed: Array, requests: Array, positions: Array, sampling: Sampling) -> Array:
    """Samples one token per row. This is the plain reference for `choose`, and only tests use it.

    A sample depends on the seed, the request's number and its position, and not on the rest of the batch.
    """
    if sampling.temperature == 0:
        return logits.argmax(-1)
    return jax.vmap(_draw, (0, None, 0, 0))(filtered(logits, sampling), seed, requests, positions)


class SamplingInputs(NamedTuple):
    """Holds the per-row inputs of `choose`. Each array, including those in `sampling`, is [rows]."""

    sampling: Sampling
    seeds: Array
    streams: Array
    positions: Array  # The position of the token to choose.
    forced: Array  # A token to score instead of sampling one, or -1.


class History(NamedTuple):
    """Holds each row's tokens, for penalties."""

    tokens: Array  # [rows, length]
    prompt_lengths: Array


class Constraints(NamedTuple):
    """Holds each row's logit bias, and the tokens that its grammar allows."""

    biased_tokens: Array  # [rows, MAX_BIASED_TOKENS]
    biases: Array
    allowed: Array  # [rows, words], with one bit for each token.


class Choice(NamedTuple):
    """Holds each row's chosen token, its log-probabilities, and the likeliest alternatives."""

    tokens: Array
    logprobs: Array
    tempered_logprobs: Array  # These are at the row's temperature, without penalties or filters.
    is_likeliest: Array
    top_tokens: Array
    top_logprobs: Array


def choose(
    logits: Array,
    controls: SamplingInputs,
    history: History | None = None,
    top: int = 0,
    constraints: Constraints | None = None,
    draws: bool = True,
) -> Choice:
    """Chooses a token for each row of `logits` [rows, vocabulary]. Without `draws`, every row must be greedy."""
    sampling = controls.sampling
    adjusted = logits if history is None else penalized(logits, controls, history)
    adjusted = adjusted if constraints is None else constrained(adjusted, constraints)
    tokens = _argmax(adjusted)
    if draws:
        drawn = jax.vmap(_draw)(filtered_by_row(adjusted, sampling), *controls[1:4])
        tokens = jnp.where(sampling.temperature > 0, drawn, tokens)
    tokens = jnp.where(controls.forced >= 0, controls.forced, tokens)
    log_partition = jax.nn.logsumexp(logits, -1)
    picked = jnp.take_along_axis(logits, tokens[:, None], -1)[:, 0]
    top_logits, top_tokens = jax.lax.top_k(logits, min(top, logits.shape[-1]))
    temperature = jnp.where(sampling.temperature > 0, sampling.temperature, 1)[:, None]
    tempered = picked - log_partition
    if draws:
        tempered = jax.lax.cond(
            jnp.any(temperature != 1),
            lambda: -jax.nn.logsumexp((logits - picked[:, None]) / temperature, -1),
            lambda: picked - log_partition,
        )
    return Choice(
        tokens,
        picked - log_partition,
        tempered,
        picked == logits.max(-1),
        top_tokens,
        top_logits - log_partition[:, None],
    )


def _argmax(logits: Array) -> Array:
    """Computes argmax as two plain reductions, which XLA's CPU back end vectorizes."""
    size = logits.shape[-1]
    return jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(size), size - 1).min(-1)


def penalized(logits: Array, controls: SamplingInputs, history: History) -> Array:
    """Applies each row's repetition, frequency and presence penalties."""

    def penalize_row(logits: Array, sampling: Sampling, position: Array, tokens: Array, prompt_length: Array) -> Array:
        index = jnp.arange(len(tokens))
        zeros = jnp.zeros(len(logits))
        is_seen = zeros.at[tokens].add(index < position) > 0
        counts = zeros.at[tokens].add((index >= prompt_length) & (index < position))
        factor = jnp.where(is_seen, sampling.repetition_penalty, 1)
        logits = jnp.where(logits > 0, logits / factor, logits * factor)
        return logits - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty

    return jax.vmap(penalize_row)(logits, controls.sampling, controls.positions, *history)


def constrained(logits: Array, constraints: Constraints) -> Array:
    """Adds each row's logit bias, and gives a logit of -inf to the tokens that are not allowed."""
    logits = logits.at[jnp.arange(len(logits))[:, None], constraints.biased_tokens].add(constraints.biases)
    bits = constraints.allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)


def filtered_by_row(logits: Array, sampling: Sampling) -> Array:
    """Filters like `filtered`, with each row's own settings.

    It first subtracts each row's maximum, so that a tiny temperature does not overflow.
    """
    temperature, top_k, top_p, min_p = (jnp.asarray(x)[:, None] for x in jax.tree.leaves(sampling)[:4])
    logits = (logits - logits.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)

    def cut(logits: Array) -> Array:
        logits = _keep_top_mass(logits, jnp.ones_like(logits), top_k, top_k > 0)
        return _keep_at_least(_keep_top_mass(logits, jax.nn.softmax(logits), top_p, top_p < 1), jnp.log(min_p))

    return jax.lax.cond(jnp.any((top_k > 0) | (top_p < 1) | (min_p > 0)), cut, lambda x: x, logits)


def _keep_top_mass(logits: Array, weights: Array, needed: Array, is_on: Array) -> Array:
    """Keeps the fewest top logits whose weights sum to `needed`. A bitwise binary search finds the threshold."""
    depths = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)  # Ordered as the floats are, and 0 at the top.

    def with_bit(step: Array, too_shallow: Array) -> Array:
        tried = too_shallow | (1 << (30 - step))
        return jnp.where(jnp.where(depths < tried, weights, 0).sum(-1, keepdims=True) < needed, tried, too_shallow)

    cut = jax.lax.fori_loop(0, 31 * is_on.any(), with_bit, jnp.zeros(needed.shape, jnp.int32))
    return jnp.where(is_on & (depths > cut), -jnp.inf, logits)
