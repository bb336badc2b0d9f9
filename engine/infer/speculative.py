"""Implements speculative decoding, in which a small draft model or the model's MTP layer guesses the next tokens.

A draft token is accepted only if the model then chooses the very same token, so drafts never change what is generated.
Drafts are sampled with the model's own random numbers, which makes acceptance likely when sampling too.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from maxdeck.engine.data.tokenizers.tokenizer import common_length
from maxdeck.engine.infer.batch_layout import Pieces
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.slots import Appended, Slots
from maxdeck.engine.infer.token_selection import Pick, TokenSampler


class Drafter:
    """Proposes up to `count` draft tokens at a time, from its own KV cache."""

    def __init__(self, slots: Slots, count: int, follows: Slots | None = None) -> None:
        """Takes the model's slots as `follows` for an MTP layer, which pairs their hidden states with next tokens."""
        self.slots = slots
        self.count = count
        self._follows = follows
        self._choose = TokenSampler(slots)

    def propose(self, sequences: Pieces, requests: Mapping[int, GenerationRequest], count: int) -> dict[int, list[int]]:
        """Returns `count` draft tokens for each sequence that it has pages for. Its cache keeps none of them."""
        slots = self.slots
        pieces = self._catch_up(sequences, count)
        drafts = {slot: list[int]() for slot in pieces}
        if not pieces:
            return drafts
        appended = slots.append(pieces, self._follows.tracked if self._follows else None)
        before = slots.snapshot(pieces)
        for step in range(count):
            lasts = {slot: appended.firsts[slot] + len(piece) - 1 for slot, piece in pieces.items()}
            longer = {slot: [*sequences[slot], *drafts[slot]] for slot in pieces}
            picks = [Pick(lasts[slot], requests[slot], len(tokens), tokens) for slot, tokens in longer.items()]
            for slot, guess in zip(longer, self._choose(appended.hidden, picks).result(), strict=True):
                drafts[slot].append(guess.token)
            if step + 1 < count:
                pieces = {slot: draft[-1:] for slot, draft in drafts.items()}
                appended = self._append_after(pieces, appended, lasts)
        slots.roll_back(before, before)
        return drafts

    def _append_after(self, pieces: Pieces, previous: Appended, lasts: Mapping[int, int]) -> Appended:
        """Appends a draft token to each slot. An MTP layer continues from its own last hidden state."""

        def hidden_at(places: Sequence[tuple[int, int]]) -> Array:
            return self._choose.select(previous.hidden, np.array([lasts[slot] for slot, _ in places], np.int32))

        return self.slots.append(pieces, hidden_at if self._follows else None)

    def _catch_up(self, sequences: Pieces, count: int) -> Pieces:
        """Prefills each sequence until the rest of it is short, and returns that rest."""
        slots = self.slots
        idle = [slot for slot in range(slots.count) if slot not in sequences]
        rest = {}
        for slot, sequence in sequences.items():
            tokens = sequence[1:] if self._follows else sequence
            slots.start(slot, slot, slots.usable(slot, common_length(slots.tokens[slot], tokens[:-1])))
            if not slots.reserve(slot, len(tokens) + count - 1, idle):
                continue
            while len(tokens) - len(slots.tokens[slot]) > self.count + 1:
                piece = tokens[len(slots.tokens[slot]) : -1][: slots.longest_span]
                slots.append({slot: piece}, self._follows.tracked if self._follows else None)
            rest[slot] = tokens[len(slots.tokens[slot]) :]
        return rest
