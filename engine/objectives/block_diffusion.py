"""Defines the objective of block diffusion (arXiv:2503.09573).

The model predicts a block's masked tokens from its other tokens and the clean blocks before it. The loss is an upper
bound on the negative log-likelihood. It masks k of a block's n tokens, for a uniform k, and weights them by n / k. That
has the same mean as the paper's weight 1 / t at a uniform rate t, and far less variance (arXiv:2406.03736).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.config.block_diffusion import Blocks
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss


class BlockTargets(NamedTuple):
    """Holds each block's targets, and which of them are trained on. Each array is [rows, blocks, size]."""

    targets: Array
    is_learned: Array
    is_given: Array  # These tokens belong to the prompt, and are never masked.


class Noised(NamedTuple):
    """Holds the masked tokens, their targets and the loss weights. Each array is [rows, length]."""

    tokens: Array
    targets: Array
    weights: Array


def block_targets(batch: Batch, blocks: Blocks) -> BlockTargets:
    """Splits a batch into blocks, and finds their targets.

    After an answer ends, the rest of its block repeats the last token as its target, because a sampler would have no
    next question to put there.
    """
    tokens, counts = (x.reshape(len(x), -1, blocks.size) for x in (batch.tokens, batch.weights > 0))
    has_begun = jnp.cumsum(counts, -1) > 0
    has_ended = jnp.cumsum(has_begun & ~counts, -1) > 0
    last = jnp.take_along_axis(tokens, jnp.maximum((~has_ended).sum(-1, keepdims=True) - 1, 0), -1)
    return BlockTargets(jnp.where(has_ended, last, tokens), has_begun & (tokens != blocks.mask_id), ~has_begun)


def noised(batch: Batch, blocks: Blocks, key: Array) -> Noised:
    """Masks random tokens of each block. A row's noise depends on the key and its tokens, not on the batch's split."""

    def draws(tokens: Array) -> Array:
        digest = (tokens.astype(jnp.uint32) * jax.random.bits(key, tokens.shape)).sum()
        return jax.random.uniform(jax.random.fold_in(key, digest), (len(tokens) // blocks.size, 1 + blocks.size))

    inputs = block_targets(batch, blocks)
    drawn = jax.vmap(draws)(batch.tokens)
    learned = inputs.is_learned.sum(-1, keepdims=True)
    masked = 1 + jnp.floor(drawn[..., :1] * learned)
    ranks = jnp.where(inputs.is_learned, drawn[..., 1:], 1).argsort(-1).argsort(-1)
    is_masked = inputs.is_learned & (ranks < masked)
    tokens = jnp.where(inputs.is_given | (inputs.is_learned & ~is_masked), inputs.targets, blocks.mask_id)
    return Noised(*(x.reshape(batch.tokens.shape) for x in (tokens, inputs.targets, is_masked * learned / masked)))


def denoised(model: Decoder, batch: Batch, noisy: Array, key: Array | None) -> tuple[Array, Any]:
    """Returns the noisy tokens' hidden states and the layers' reports, from one pass over a doubled row."""
    positions, segments = (jnp.tile(x, (1, 2)) for x in (batch.positions, batch.segments))
    output = model(Context(jnp.concatenate([batch.tokens, noisy], 1), positions, segments, key, has_noisy_half=True))
    return output.hidden[:, noisy.shape[1] :], output.reports


@dataclass(frozen=True)
class BlockDiffusion:
    """Computes the block-diffusion loss. `seed` determines the masks."""

    blocks: Blocks
    seed: int = 0

    def weights(self, batch: Batch) -> Terms:
        """Returns each term's count. The layers see every token twice, clean and noisy."""
        return {
            "masked": block_targets(batch, self.blocks).is_learned.sum(),
            "layer_loss": 2 * (batch.segments > 0).sum(),
        }

    def loss(self, model: Decoder, frozen: Any, batch: Batch, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        """Returns each term's sum. Evaluation uses the same noise every time."""
        noise = noised(
            batch, self.blocks, jax.random.fold_in(jax.random.key(self.seed), 0 if key is None else step + 1)
        )
        hidden, reports = denoised(model, batch, noise.tokens, key)
        tokens = (batch.segments > 0).sum()
        if key is None:
            logprobs = model.head.token_logprobs(hidden, noise.targets)
            return {"masked": -(logprobs * noise.weights).sum()}, Stats(tokens, {}, {})
        total, _ = model.head.weighted_loss(hidden, noise.targets, noise.weights, is_masked=True)
        extra = layer_loss(reports)
        return {"masked": total, **extra}, Stats(tokens, {name: x / 2 for name, x in extra.items()}, reports)
