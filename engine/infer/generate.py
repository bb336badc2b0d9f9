"""Decoding in one call, for a program that has a list of prompts; and the plain form of `Slots.append`."""

from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.block_diffusion import Denoiser, with_room_for_blocks
from maxdeck.engine.infer.requests import Request
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.stack import Caches
from maxdeck.engine.layers.state import Arrays, bind

SLOTS = 16
PREFILL_TOKENS = 256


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
    bound = bind(model, arrays)
    offsets = jnp.arange(tokens.shape[1])
    output = bound(Context(tokens, lengths[:, None] + offsets, (offsets < counts[:, None]).astype(jnp.int32)), caches)
    last = jnp.take_along_axis(output.hidden, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)[:, 0]
    logits = jnp.where(counts[:, None] > 0, bound.head.logits(last), logits)
    return output.caches, model.build.layout.constrain(logits, None, None)


def rounded_length(tokens: int, learned_positions: int | None) -> int:
    return max(tokens, min(-(-max(tokens, 1) // 256) * 256, learned_positions or 2**31))


class Generator:
    def __init__(self, model: Decoder, arrays: Arrays) -> None:
        self._model = model
        self._arrays = arrays

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        stop_ids: Collection[int] = (),
        seed: int = 0,
    ) -> Iterator[list[int]]:
        """The new tokens for each prompt, in order. A stop id is the last of them."""
        check_length(self._model, longest := max(map(len, prompts), default=0) + max_new_tokens - 1)
        length = rounded_length(longest, self._model.shape.learned_positions)
        slots = Slots(
            self._model, self._arrays, min(SLOTS, len(prompts) or 1), with_room_for_blocks(self._model, length)
        )
        scheduler = (Denoiser if self._model.shape.blocks else Scheduler)(slots, chunk_tokens=PREFILL_TOKENS)
        requests = (Request(ids, max_new_tokens, sampling, stop_ids, (), seed, n) for n, ids in enumerate(prompts))
        return (reply.ids for reply in scheduler.run(requests))
