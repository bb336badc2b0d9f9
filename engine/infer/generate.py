"""Generates from a list of prompts in one call."""

from collections.abc import Collection, Iterator, Sequence

from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.block_diffusion import BlockDiffusionScheduler, slot_length_for
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays

SLOTS = 16


def bucket(length: int) -> int:
    """Rounds a length up to a power of two, at least 16, so that few shapes are compiled."""
    return max(16, 1 << (length - 1).bit_length())


def check_length(model: Decoder, tokens: int) -> None:
    """Raises an InputError if the model's learned position embeddings cover fewer than `tokens` positions."""
    limit = model.shape.learned_positions
    if limit and tokens > limit:
        raise InputError(
            f"This needs {tokens} positions and the model has {limit}. Use less text, or fewer new tokens."
        )


def rounded_length(tokens: int, learned_positions: int | None) -> int:
    """Rounds a slot length up to a multiple of 256, but not beyond the model's learned positions."""
    return max(tokens, min(-(-max(tokens, 1) // 256) * 256, learned_positions or 2**31))


class Generator:
    """Generates tokens for batches of prompts. A call of the same size as the last reuses its compiled programs."""

    def __init__(self, model: Decoder, arrays: Arrays) -> None:
        self._model = model
        self._arrays = arrays
        self._schedulers: dict[tuple[int, int], Scheduler] = {}  # The latest, by its slots and their length.

    def use_weights(self, arrays: Arrays) -> None:
        """Generates with other weights from now on."""
        self._arrays = arrays
        for scheduler in self._schedulers.values():
            scheduler.use_weights(arrays)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        stop_ids: Collection[int] = (),
        seed: int = 0,
    ) -> Iterator[list[int]]:
        """Yields each prompt's new tokens, in order. If a stop id ends them, it is included."""
        longest = max(map(len, prompts), default=0) + max_new_tokens - 1
        check_length(self._model, longest)
        length = rounded_length(longest, self._model.shape.learned_positions)
        size = min(SLOTS, len(prompts) or 1), slot_length_for(self._model, length)
        if size not in self._schedulers:
            self._schedulers.clear()  # First, so that two KV caches never exist at once.
            slots = Slots(self._model, self._arrays, *size)
            self._schedulers[size] = (BlockDiffusionScheduler if self._model.shape.blocks else Scheduler)(slots)
        scheduler = self._schedulers[size]
        requests = (
            GenerationRequest(ids, max_new_tokens, sampling, stop_ids, (), seed, n) for n, ids in enumerate(prompts)
        )
        return (reply.ids for reply in scheduler.run(requests))
