"""Speculation: a small model, or the model's own further-token layer, guesses the next few tokens.

A guess is kept only if the model then chooses the very same token, so drafts never change what is generated. They are
drawn with the model's own random numbers, which makes that likely in sampling too.
"""

from collections.abc import Mapping

from jax import Array

from maxdeck.engine.data.tokenizers.tokenizer import common_length
from maxdeck.engine.infer.requests import Request
from maxdeck.engine.infer.slots import Pieces, Slots
from maxdeck.engine.infer.token_selection import Chooser

_CATCH_UP_TOKENS = 64


class Drafter:
    def __init__(self, slots: Slots, count: int, follows: Slots | None = None) -> None:
        """A predictor `follows` the model's slots: it pairs each of their hidden states with the next token."""
        self.slots = slots
        self.count = count
        self._follows = follows
        self._choose = Chooser(slots)

    def propose(self, sequences: Pieces, requests: Mapping[int, Request], count: int) -> dict[int, list[int]]:
        slots = self.slots
        drafts = {slot: list[int]() for slot in sequences}
        pieces = self._all_but_the_end(sequences)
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
        slots.take_back(before.lengths, before)
        return drafts

    def _all_but_the_end(self, sequences: Pieces) -> Pieces:
        """Catches up with each sequence, until what is left of it fits one short call. Gives that."""
        slots = self.slots
        rest = {}
        for slot, sequence in sequences.items():
            tokens = sequence[bool(self._follows) :]
            slots.start(slot, slot, slots.usable(slot, common_length(slots.tokens[slot], tokens[:-1])))
            while len(tokens) - (seen := len(slots.tokens[slot])) > self.count + 1:
                piece = {slot: tokens[seen:-1][:_CATCH_UP_TOKENS]}
                slots.append(piece, _CATCH_UP_TOKENS, self._inputs(piece, _CATCH_UP_TOKENS))
            rest[slot] = tokens[seen:]
        return rest

    def _inputs(self, pieces: Pieces, width: int) -> Array | None:
        starts = {slot: len(self.slots.tokens[slot]) for slot in pieces}
        return self._follows.hidden_from(starts, width) if self._follows else None
