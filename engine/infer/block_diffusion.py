"""Decoding for block diffusion: a block starts as masks, and each pass settles its likeliest tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from maxdeck.engine.config.block_diffusion import NO_SCORES
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.requests import Reply, Request, Scored
from maxdeck.engine.infer.scheduler import Scheduler, take
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.layers.decoder import Decoder

_ANOTHER_SEED = 0x9E3779B9  # For each pass. With the same draws, a token that lost would only be drawn again.


@dataclass(frozen=True)
class Pace:
    passes: int | None = None  # The most for a block. None: one for each token.
    threshold: float = 0.9  # A token that is likelier settles at once.

    def settling(self, probabilities: Mapping[int, float], size: int, done: int) -> list[int]:
        """Which of the places that are still masked, after `done` passes."""
        passes = min(self.passes or size, size)
        due = size // passes + (done < size % passes)
        ranked = sorted(probabilities, key=lambda place: -probabilities[place])
        return ranked[: max(due, sum(x > self.threshold for x in probabilities.values()))]


def with_room_for_blocks(model: Decoder, length: int) -> int:
    """A slot's length, if it is to give a token after that many."""
    return length + blocks.size - length % blocks.size if (blocks := model.shape.blocks) else length


@dataclass
class _Canvas:
    settled: dict[int, Scored] = field(default_factory=dict)  # By place in the block.
    passes: int = 0


class Denoiser(Scheduler):
    """A slot holds whole blocks. One with masks is taken back after its pass, and read again when it has none."""

    def __init__(
        self, slots: Slots, tokenizer: Tokenizer | None = None, *, chunk_tokens: int = 256, pace: Pace | None = None
    ) -> None:
        blocks = slots.model.shape.blocks
        assert blocks and slots.length % blocks.size == 0
        whole = max(blocks.size, chunk_tokens - chunk_tokens % blocks.size)
        super().__init__(slots, tokenizer, chunk_tokens=whole, shares_prefixes=False)
        self._blocks = blocks
        self._pace = pace or Pace()
        self._canvases = dict[Reply, _Canvas]()

    def check(self, request: Request) -> None:
        if request.scored_from is not None:
            raise InputError(NO_SCORES)
        super().check(request)

    def submit(self, request: Request) -> Reply:
        """Here the last token needs a place too."""
        self.check(request)
        room = self.slots.length - len(request.prompt)
        return super().submit(replace(request, max_new_tokens=min(request.max_new_tokens, room)))

    def _clean(self, slot: int) -> list[int]:
        """The whole blocks that the slot has yet to read."""
        tokens = self._running[slot].tokens
        return tokens[len(self.slots.tokens[slot]) : len(tokens) - len(tokens) % self._blocks.size]

    def _prefill(self) -> list[Reply]:
        """Of one long prompt. A single block goes with the others' passes."""
        for slot in self._running:
            if len(clean := self._clean(slot)) > self._blocks.size:
                self.slots.append({slot: clean[: self._chunk]}, self._chunk)
                break
        return []

    def _decode(self) -> list[Reply]:
        size = self._blocks.size
        slots = self.slots
        pieces = {slot: clean for slot in self._running if len(clean := self._clean(slot)) <= size}
        noisy = {slot: self._running[slot].reply for slot, clean in pieces.items() if not clean}
        self._canvases = {x.reply: self._canvases.get(x.reply, _Canvas()) for x in self._running.values()}
        if not pieces:
            return []
        pieces |= {slot: self._masked_block(slot) for slot in noisy}
        before = slots.snapshot(pieces)
        hidden = slots.append(pieces, size)
        requests = {slot: self._reseeded(self._running[slot].reply) for slot in pieces}
        choices = self._choose(hidden, requests, before.lengths, {slot: slots.tokens[slot] for slot in pieces})
        slots.take_back({slot: before.lengths[slot] for slot in noisy}, before)
        for slot in noisy:
            self._settle(slot, choices[slot])
        self._free_finished()
        return [*noisy.values()]

    def _reseeded(self, reply: Reply) -> Request:
        return replace(reply.request, seed=(reply.request.seed + _ANOTHER_SEED * self._canvases[reply].passes) % 2**32)

    def _masked_block(self, slot: int) -> list[int]:
        running = self._running[slot]
        (size, mask_id) = self._blocks
        known = running.tokens[len(self.slots.tokens[slot]) :]
        settled = self._canvases[running.reply].settled
        return known + [settled[n].token if n in settled else mask_id for n in range(len(known), size)]

    def _settle(self, slot: int, choices: list[Scored]) -> None:
        """The reply gains each token as soon as all before it have settled."""
        running = self._running[slot]
        size = self._blocks.size
        start = len(self.slots.tokens[slot])
        canvas = self._canvases[running.reply]
        masked = [n for n in range(len(running.tokens) - start, size) if n not in canvas.settled]
        chances = {n: math.exp(choices[n].tempered_logprob) for n in masked}
        canvas.settled |= {n: choices[n] for n in self._pace.settling(chances, size, canvas.passes)}
        canvas.passes += 1
        while not running.reply.finish_reason and (place := len(running.tokens) - start) in canvas.settled:
            take(running, running.tokens, start + place, [canvas.settled[place]])
        if len(running.tokens) == start + size:
            del self._canvases[running.reply]
