"""Decoding with a cache. One call, "append up to n tokens to each slot", serves the prompt and each new token."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.sampler import Sampling, sample
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.stack import Caches
from maxdeck.engine.layers.state import Arrays, bind

SLOTS, PREFILL_TOKENS = 16, 256


def bucket(length: int) -> int:
    """The next power of two, so that few shapes are compiled."""
    return max(16, 1 << (length - 1).bit_length())


def check_length(model: Decoder, tokens: int) -> None:
    if (limit := model.shape.learned_positions) and tokens > limit:
        raise InputError(
            f"This needs {tokens} positions and the model has {limit}. Use less text, or fewer new tokens."
        )


def append(
    model: Decoder, arrays: Arrays, caches: Caches, logits: Array, tokens: Array, lengths: Array, counts: Array
) -> tuple[Caches, Array]:
    """Slot i has `lengths[i]` tokens and gains `tokens[i, :counts[i]]`. One that gains none keeps its logits."""
    bound, offsets = bind(model, arrays), jnp.arange(tokens.shape[1])
    output = bound(Context(tokens, lengths[:, None] + offsets, (offsets < counts[:, None]).astype(jnp.int32)), caches)
    last = jnp.take_along_axis(output.hidden, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)[:, 0]
    logits = jnp.where(counts[:, None] > 0, bound.head.logits(last), logits)
    return output.caches, model.build.layout.constrain(logits, None, None)


class Generator:
    def __init__(self, model: Decoder, arrays: Arrays) -> None:
        self._model, self._arrays = model, arrays
        self._append = jax.jit(partial(append, model), donate_argnums=1)
        self._empty_cache = jax.jit(model.layers.empty_cache, static_argnums=(0, 1))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        stop_ids: Collection[int] = (),
        seed: int = 0,
    ) -> Iterator[list[int]]:
        """The new tokens for each prompt, in order. A stop id is the last of them."""
        check_length(self._model, max(map(len, prompts), default=0) + max_new_tokens - 1)
        for first in range(0, len(prompts), SLOTS):
            group = prompts[first : first + SLOTS]
            caches, logits = self._prefill(group, max_new_tokens)
            requests, lengths = first + np.arange(len(group)), np.array([len(prompt) for prompt in group], np.int32)
            outputs: list[list[int]] = [[] for _ in group]
            is_open = np.full(len(group), max_new_tokens > 0)
            while is_open.any():
                tokens = np.asarray(sample(logits, np.uint32(seed), requests, lengths, sampling), np.int32)
                for slot in np.flatnonzero(is_open):
                    outputs[slot].append(int(tokens[slot]))
                    is_open[slot] = tokens[slot] not in stop_ids and len(outputs[slot]) < max_new_tokens
                if is_open.any():
                    counts = is_open.astype(np.int32)
                    caches, logits = self._append(self._arrays, caches, logits, tokens[:, None], lengths, counts)
                    lengths = lengths + counts
            yield from outputs

    def _prefill(self, prompts: Sequence[Sequence[int]], room: int) -> tuple[Caches, Array]:
        longest, replicated = max(map(len, prompts)), self._model.build.layout.replicated
        caches = self._empty_cache(len(prompts), -(-(longest + room) // 128) * 128)
        logits = jnp.zeros((len(prompts), self._model.shape.vocabulary), jnp.float32, device=replicated)
        width = min(PREFILL_TOKENS, bucket(longest))
        for start in range(0, longest, width):
            pieces = [prompt[start : start + width] for prompt in prompts]
            tokens = np.array([[*piece, *[0] * (width - len(piece))] for piece in pieces], np.int32)
            lengths, counts = np.full(len(pieces), start, np.int32), np.array([*map(len, pieces)], np.int32)
            caches, logits = jax.block_until_ready(self._append(self._arrays, caches, logits, tokens, lengths, counts))
        return caches, logits
