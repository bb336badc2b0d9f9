"""Implements speculative decoding, in which a small draft model or the model's MTP layer guesses the next tokens.

A draft token is accepted only if the model then chooses the very same token, so drafts never change what is generated.
Drafts are sampled with the model's own random numbers, which makes acceptance likely when sampling too.
"""

from collections.abc import Mapping

from jax import Array

from maxdeck.engine.data.tokenizers.tokenizer import common_length
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.slots import Pieces, Slots
from maxdeck.engine.infer.token_selection import TokenSampler

_CATCH_UP_TOKENS = 64


class Drafter:
    """Proposes up to `count` draft tokens at a time, from its own KV-cache slots."""

    def __init__(self, slots: Slots, count: int, follows: Slots | None = None) -> None:
        """Takes the model's slots as `follows` for an MTP layer, which pairs their hidden states with next tokens."""
        self.slots = slots
        self.count = count
        self._follows = follows
        self._choose = TokenSampler(slots)

    def propose(self, sequences: Pieces, requests: Mapping[int, GenerationRequest], count: int) -> dict[int, list[int]]:
        """Returns `count` draft tokens for each slot's sequence, and leaves none of them in its own cache."""
        slots = self.slots
        drafts = {slot: list[int]() for slot in sequences}
        pieces = self._catch_up(sequences)
        width = self.count + 1
        hidden = slots.append(pieces, width, self._inputs(pieces, width))
        before = slots.snapshot(sequences)
        hidden = slots.last_of(hidden, pieces)
        for step in range(count):
            if step:
                newest = {slot: draft[-1:] for slot, draft in drafts.items()}
                hidden = slots.append(newest, 1, hidden if self._follows else None)
            longer = {slot: [*sequences[slot], *drafts[slot]] for slot in sequences}
            firsts = {slot: len(tokens) for slot, tokens in longer.items()}
            for slot, (guess,) in self._choose(hidden, requests, firsts, longer).items():
                drafts[slot].append(guess.token)
        slots.roll_back(before.lengths, before)
        return drafts

    def _catch_up(self, sequences: Pieces) -> Pieces:
        """Prefills each sequence until the rest of it fits one short call, and returns that rest."""
        slots = self.slots
        rest = {}
        for slot, sequence in sequences.items():
            tokens = sequence[1:] if self._follows else sequence
            slots.start(slot, slot, slots.usable(slot, common_length(slots.tokens[slot], tokens[:-1])))
            while len(tokens) - len(slots.tokens[slot]) > self.count + 1:
                piece = {slot: tokens[len(slots.tokens[slot]) : -1][:_CATCH_UP_TOKENS]}
                slots.append(piece, _CATCH_UP_TOKENS, self._inputs(piece, _CATCH_UP_TOKENS))
            rest[slot] = tokens[len(slots.tokens[slot]) :]
        return rest

    def _inputs(self, pieces: Pieces, width: int) -> Array | None:
        starts = {slot: len(self.slots.tokens[slot]) for slot in pieces}
        return self._follows.hidden_from(starts, width) if self._follows else None
