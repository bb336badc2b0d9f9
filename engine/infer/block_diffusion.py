"""Decodes with block diffusion: a block starts fully masked, and each denoising pass unmasks its likeliest tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from maxdeck.engine.config.block_diffusion import NO_SCORES
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, ScoredToken
from maxdeck.engine.infer.scheduler import Scheduler, add_choices
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.layers.decoder import Decoder

# Each pass adds this to the seed. With the same random numbers, a token that stayed masked would just be drawn again.
_SEED_STRIDE = 0x9E3779B9


@dataclass(frozen=True)
class UnmaskingSchedule:
    """Says how many tokens each denoising pass unmasks."""

    passes: int | None = None  # The maximum number of passes per block. None means one per token.
    threshold: float = 0.9  # A token whose probability is above this is unmasked at once.

    def to_unmask(self, probabilities: Mapping[int, float], size: int, done: int) -> list[int]:
        """Returns the offsets to unmask after `done` passes, given the probability at each masked offset."""
        passes = min(self.passes or size, size)
        due = size // passes + (done < size % passes)
        ranked = sorted(probabilities, key=lambda offset: -probabilities[offset])
        return ranked[: max(due, sum(x > self.threshold for x in probabilities.values()))]


def slot_length_for(model: Decoder, length: int) -> int:
    """Returns the slot length needed to generate a token after `length`. Block diffusion rounds it up to a block."""
    blocks = model.shape.blocks
    return length + blocks.size - length % blocks.size if blocks else length


@dataclass
class _Canvas:
    unmasked: dict[int, ScoredToken] = field(default_factory=dict)  # The keys are offsets in the block.
    passes: int = 0


class BlockDiffusionScheduler(Scheduler):
    """Schedules requests for a block-diffusion model, whose KV-cache slots hold whole blocks.

    A block with masks is rolled back after each pass, and is appended for good once it has none.
    """

    def __init__(
        self,
        slots: Slots,
        tokenizer: Tokenizer | None = None,
        *,
        chunk_tokens: int = 256,
        pace: UnmaskingSchedule | None = None,
    ) -> None:
        blocks = slots.model.shape.blocks
        assert blocks and slots.length % blocks.size == 0
        whole = max(blocks.size, chunk_tokens - chunk_tokens % blocks.size)
        super().__init__(slots, tokenizer, chunk_tokens=whole, shares_prefixes=False)
        self._blocks = blocks
        self._pace = pace or UnmaskingSchedule()
        self._canvases = dict[GenerationReply, _Canvas]()

    def check(self, request: GenerationRequest) -> None:
        """Refuses a request that the scheduler would refuse, or that asks for the prompt's log-probabilities."""
        if request.scored_from is not None:
            raise InputError(NO_SCORES)
        super().check(request)

    def submit(self, request: GenerationRequest) -> GenerationReply:
        """Queues a request. Unlike in autoregressive decoding, the last token must fit in the slot too."""
        self.check(request)
        remaining = self.slots.length - len(request.prompt)
        return super().submit(replace(request, max_new_tokens=min(request.max_new_tokens, remaining)))

    def _clean(self, slot: int) -> list[int]:
        """Returns the tokens of the complete blocks that are not yet in the slot's cache."""
        tokens = self._running[slot].tokens
        return tokens[len(self.slots.tokens[slot]) : len(tokens) - len(tokens) % self._blocks.size]

    def _prefill(self) -> list[GenerationReply]:
        """Prefills a chunk of one long prompt. A single block is appended during the denoising pass instead."""
        for slot in self._running:
            clean = self._clean(slot)
            if len(clean) > self._blocks.size:
                self.slots.append({slot: clean[: self._chunk]}, self._chunk)
                break
        return []

    def _decode(self) -> list[GenerationReply]:
        size = self._blocks.size
        slots = self.slots
        pending = {slot: self._clean(slot) for slot in self._running}
        pieces = {slot: clean for slot, clean in pending.items() if len(clean) <= size}
        noisy = {slot: self._running[slot].reply for slot, clean in pieces.items() if not clean}
        self._canvases = {x.reply: self._canvases.get(x.reply, _Canvas()) for x in self._running.values()}
        if not pieces:
            return []
        pieces |= {slot: self._masked_block(slot) for slot in noisy}
        before = slots.snapshot(pieces)
        hidden = slots.append(pieces, size)
        requests = {slot: self._reseeded(self._running[slot].reply) for slot in pieces}
        choices = self._choose(hidden, requests, before.lengths, {slot: slots.tokens[slot] for slot in pieces})
        slots.roll_back({slot: before.lengths[slot] for slot in noisy}, before)
        for slot in noisy:
            self._unmask(slot, choices[slot])
        self._free_finished()
        return [*noisy.values()]

    def _reseeded(self, reply: GenerationReply) -> GenerationRequest:
        return replace(reply.request, seed=(reply.request.seed + _SEED_STRIDE * self._canvases[reply].passes) % 2**32)

    def _masked_block(self, slot: int) -> list[int]:
        running = self._running[slot]
        size, mask_id = self._blocks
        known = running.tokens[len(self.slots.tokens[slot]) :]
        unmasked = self._canvases[running.reply].unmasked
        return known + [unmasked[n].token if n in unmasked else mask_id for n in range(len(known), size)]

    def _unmask(self, slot: int, choices: list[ScoredToken]) -> None:
        """Unmasks this pass's tokens. The reply gains each token as soon as all those before it are unmasked."""
        running = self._running[slot]
        size = self._blocks.size
        start = len(self.slots.tokens[slot])
        canvas = self._canvases[running.reply]
        masked = [n for n in range(len(running.tokens) - start, size) if n not in canvas.unmasked]
        probabilities = {n: math.exp(choices[n].tempered_logprob) for n in masked}
        canvas.unmasked |= {n: choices[n] for n in self._pace.to_unmask(probabilities, size, canvas.passes)}
        canvas.passes += 1
        while not running.reply.finish_reason:
            offset = len(running.tokens) - start
            if offset not in canvas.unmasked:
                break
            add_choices(running, running.tokens, start + offset, [canvas.unmasked[offset]])
        if len(running.tokens) == start + size:
            del self._canvases[running.reply]
