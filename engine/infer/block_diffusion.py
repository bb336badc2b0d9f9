"""Decodes with block diffusion: a block starts fully masked, and each denoising pass unmasks its likeliest tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from maxdeck.engine.config.block_diffusion import NO_SCORES
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, ScoredToken
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.infer.sequence import ActiveSequence
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.infer.token_selection import Pick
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
        pace: UnmaskingSchedule | None = None,
    ) -> None:
        blocks = slots.model.shape.blocks
        assert blocks and slots.length % blocks.size == 0
        super().__init__(slots, tokenizer, shares_prefixes=False)
        self._prefill_tokens = max(blocks.size, slots.chunk_tokens - slots.chunk_tokens % blocks.size)
        self._blocks = blocks
        self._pace = pace or UnmaskingSchedule()
        self._canvases = dict[GenerationReply, _Canvas]()

    def check(self, request: GenerationRequest) -> None:
        """Refuses a request that the scheduler would refuse, or that asks for the prompt's log-probabilities."""
        if request.scored_from is not None:
            raise InputError(NO_SCORES)
        if request.grammar:
            raise InputError("Block diffusion chooses tokens out of order, so it cannot follow a schema or a grammar.")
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

    def _needed_length(self, sequence: ActiveSequence) -> int:
        return slot_length_for(self.slots.model, len(sequence.tokens))

    def _advance(self) -> None:
        """Prefills a chunk of one long prompt, and runs a denoising pass, which also appends finished blocks."""
        size = self._blocks.size
        slots = self.slots
        pending = {slot: self._clean(slot) for slot in self._running}
        pieces = {slot: clean for slot, clean in pending.items() if len(clean) <= size}
        noisy = {slot: self._running[slot].reply for slot, clean in pieces.items() if not clean}
        self._canvases = {
            x.reply: self._canvases.get(x.reply, _Canvas()) for x in (*self._running.values(), *self._waiting)
        }
        pieces |= {slot: self._masked_block(slot) for slot in noisy}
        if prompts := [slot for slot in pending if slot not in pieces]:
            pieces[prompts[0]] = pending[prompts[0]][: self._prefill_tokens]
        if not pieces:
            return
        before = slots.snapshot(noisy)
        appended = slots.append(pieces)
        requests = {slot: self._reseeded(reply) for slot, reply in noisy.items()}
        picks = [
            Pick(appended.firsts[slot] + offset, request, before[slot] + offset, slots.tokens[slot])
            for slot, request in requests.items()
            for offset in range(size)
        ]
        choices = self._choose(appended.hidden, picks).result()
        slots.roll_back(before, before)
        for number, slot in enumerate(noisy):
            self._unmask(slot, choices[number * size :][:size])
        self._touched |= dict.fromkeys(noisy.values())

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
            running.add(canvas.unmasked[offset])
        if len(running.tokens) == start + size:
            del self._canvases[running.reply]
