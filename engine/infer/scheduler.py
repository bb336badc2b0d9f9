"""Implements continuous batching: each step decodes the running requests, and prefills others in the same call.

The scheduler works one call ahead of the device. It starts a call before it has read the tokens of the previous one,
which stay on the device, so the device does not wait for the host.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, common_length
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.batch_layout import Pieces, next_power, padded_size
from maxdeck.engine.infer.forward import NEWEST_TOKEN
from maxdeck.engine.infer.media import common_media
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.infer.sequence import ActiveSequence
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.infer.speculative import Drafter
from maxdeck.engine.infer.token_selection import PendingTokens, Pick, TokenSampler
from maxdeck.engine.layers.state import Arrays

WORTH_SHARING = 16  # A shorter common prefix is as fast to compute as to share.


class _InFlight(NamedTuple):
    tokens: PendingTokens
    owners: list[ActiveSequence]  # One for each pick.


class Scheduler:
    """Decodes many requests at once, with chunked prefill, prefix caching, preemption and speculative decoding.

    One thread must drive it. Only `check` may be called from other threads.
    """

    def __init__(
        self,
        slots: Slots,
        tokenizer: Tokenizer | None = None,
        *,
        shares_prefixes: bool = True,
        drafter: Drafter | None = None,
    ) -> None:
        self.slots = slots
        self.tokenizer = tokenizer
        self._drafter = drafter
        self._shares = shares_prefixes
        self._choose = TokenSampler(slots)
        self._platform = slots.model.build.layout.platform
        self._waiting: list[ActiveSequence] = []
        self._running: dict[int, ActiveSequence] = {}  # By slot, oldest first.
        self._free = list(range(slots.count))  # Least recently used first. They keep their pages as a prefix cache.
        self._in_flight: _InFlight | None = None
        self._touched: dict[GenerationReply, None] = {}

    @property
    def is_busy(self) -> bool:
        """Returns whether any request is waiting or running."""
        return bool(self._waiting or self._running)

    @property
    def running_requests(self) -> int:
        """Returns the number of requests that have a slot."""
        return len(self._running)

    def check(self, request: GenerationRequest) -> None:
        """Raises an InputError if the request cannot be served."""
        prompt = request.prompt
        new = request.max_new_tokens
        length = self.slots.length
        if not prompt:
            raise InputError("The prompt is empty. Give at least one token to continue from.")
        if len(prompt) + new - 1 > length:
            raise InputError(
                f"A prompt of {len(prompt)} tokens and {new} new ones do not fit the context of {length}. "
                "Use less text or fewer new tokens, or raise max_target_length."
            )
        vocabulary = self.slots.model.shape.vocabulary
        if min(prompt) < 0 or max(prompt) >= vocabulary:
            raise InputError(
                f"The prompt has a token outside the model's vocabulary. Ids run from 0 to {vocabulary - 1}."
            )
        if request.stop_strings and self.tokenizer is None:
            raise InputError("Stop strings need a tokenizer, and this model has none. Set tokenizer_path.")

    def submit(self, request: GenerationRequest) -> GenerationReply:
        """Queues a request, and returns its reply, which `step` then fills in."""
        self.check(request)
        sequence = ActiveSequence(request, self.tokenizer)
        if sequence.next_needed <= sequence.max_inputs:
            self._waiting.append(sequence)
        else:
            sequence.reply.finish_reason = "length"
        return sequence.reply

    def cancel(self, reply: GenerationReply) -> None:
        """Ends a request and frees its slot. A finished reply keeps its `finish_reason`."""
        self._waiting = [other for other in self._waiting if other.reply is not reply]
        reply.finish_reason = reply.finish_reason or "cancelled"
        self._free_finished()

    def step(self) -> list[GenerationReply]:
        """Admits requests, and runs the model on the next tokens of all. Returns the replies that have changed."""
        self._admit()
        self._make_room()
        self._advance()
        self._free_finished()
        touched = [*self._touched]
        self._touched.clear()
        return touched

    def run(self, requests: Iterable[GenerationRequest]) -> Iterator[GenerationReply]:
        """Yields the finished replies in the order of `requests`, which it consumes lazily."""
        requests = iter(requests)
        replies = list[GenerationReply]()
        try:
            while True:
                while len(self._waiting) < self.slots.count:
                    request = next(requests, None)
                    if request is None:
                        break
                    replies.append(self.submit(request))
                if not replies:
                    return
                self.step()
                while replies and replies[0].finish_reason:
                    yield replies.pop(0)
        finally:
            for reply in replies:
                self.cancel(reply)

    def use_weights(self, arrays: Arrays) -> None:
        """Switches to new weights of the same shapes, without recompiling. No request may be in progress."""
        assert not self.is_busy
        self._in_flight = None
        self._free.sort()  # So that what follows does not depend on what came before.
        self.slots.use_weights(arrays)
        if self._drafter and self._drafter.slots.model is self.slots.model:
            self._drafter.slots.use_weights(arrays)

    def warm_up(self) -> Iterator[tuple[int, int]]:
        """Compiles the shapes that requests will need, the commonest first, by running dummy requests.

        After each, it yields how many are done and how many there are. No other request may be in progress meanwhile.
        """
        slots = self.slots
        longest = max(1, min(slots.longest_span, slots.length - 1))
        sizes = sorted({padded_size(count, self._platform) for count in range(1, slots.chunk_tokens + 1)})
        prompts = [(-(-size // longest), min(size, longest), 1.0) for size in sizes]
        crowds = [
            (min(size, slots.per_shard), 1, t) for size in sizes if size < 2 * slots.per_shard for t in (1.0, 0.0)
        ]
        loads = [*dict.fromkeys([*prompts, *crowds])]
        first_tokens = itertools.cycle(range(slots.model.shape.vocabulary))  # So that no prefix is shared.
        for done, (count, length, temperature) in enumerate(loads, 1):
            new = min(slots.length - length, 2 + self._drafter.count if self._drafter else 1)
            starts = itertools.islice(first_tokens, count * slots.shards)
            list(self.run(GenerationRequest([first] * length, new, Sampling(temperature)) for first in starts))
            yield done, len(loads)

    def _admit(self) -> None:
        """Gives slots to the first waiting requests, as long as there are pages for their prompts."""
        slots = self.slots
        for sequence in self._waiting[: len(self._free)]:
            if sequence.is_following:
                continue
            request = sequence.reply.request
            prefix = sequence.tokens[: sequence.next_needed - 1] if self._shares else []
            slot, source, shared = self._best_start(prefix, request)
            if self._follows_another(sequence, prefix, shared):
                continue
            slots.start(slot, source, shared, request.media, request.adapter)
            if not slots.reserve(slot, self._needed_length(sequence), self._free):
                return
            self._waiting.remove(sequence)
            self._free.remove(slot)
            self._running[slot] = sequence
            if not sequence.reply.preemptions:
                sequence.reply.shared_tokens = shared

    def _needed_length(self, sequence: ActiveSequence) -> int:
        """Returns how long a sequence can become in the next step, with a token in flight or with drafts."""
        return min(len(sequence.tokens) + (self._drafter.count if self._drafter else 1), sequence.max_inputs)

    def _common(self, slot: int, tokens: list[int], prefix: list[int], request: GenerationRequest) -> int:
        """Returns for how many tokens a slot with `tokens` has the same cache as a request with `prefix` would."""
        if self.slots.adapters[slot] != request.adapter:
            return 0
        return common_media(self.slots.media[slot].media, request.media, common_length(tokens, prefix))

    def _best_start(self, prefix: list[int], request: GenerationRequest) -> tuple[int, int, int]:
        """Returns a free slot, the slot whose cache holds the longest part of `prefix` for it, and that length."""
        slots = self.slots
        loads = Counter(map(self.slots.shard_of, self._running))
        spare = {slots.shard_of(slot): slot for slot in reversed(self._free)}
        sources = [slot for slot in (*self._free, *self._running) if slots.shard_of(slot) in spare]
        sources = [slot for slot in sources if prefix and slots.tokens[slot][:1] == prefix[:1]] or self._free[:1]
        shares = {slot: slots.usable(slot, self._common(slot, slots.tokens[slot], prefix, request)) for slot in sources}
        source = max(shares, key=shares.__getitem__)
        if source in self._free and 2 * shares[source] > len(slots.tokens[source]):  # Little is lost: reuse the slot.
            return source, source, shares[source]
        if shares[source] >= WORTH_SHARING:
            return spare[slots.shard_of(source)], source, shares[source]
        slot = spare[min(sorted(spare), key=loads.__getitem__)]
        return slot, slot, 0

    def _follows_another(self, sequence: ActiveSequence, prefix: list[int], shared: int) -> bool:
        """Returns whether to wait for a running request that is about to prefill the same prefix.

        That request then pauses at the end of the prefix, because a recurrent state cannot be rolled back.
        """
        shards = {*map(self.slots.shard_of, self._free)}
        for slot, leader in self._running.items():
            seen = len(self.slots.tokens[slot])
            if seen < min(len(prefix), len(leader.tokens)) and self.slots.shard_of(slot) in shards:
                common = self._common(slot, leader.tokens[: leader.max_inputs], prefix, sequence.reply.request)
                if common > seen and (common >= shared + WORTH_SHARING or common in leader.pauses):
                    leader.pauses.add(common)
                    sequence.follows = leader, common
                    return True
        return False

    def _make_room(self) -> None:
        """Reserves the pages that the running requests may write in this step. The newest are preempted for them."""

        def has_room(slot: int, sequence: ActiveSequence) -> bool:
            return self.slots.reserve(slot, self._needed_length(sequence), self._free)

        if all(has_room(*entry) for entry in self._running.items()):
            return
        self._read_tokens()
        self._free_finished()
        for slot, sequence in [*self._running.items()]:
            while slot in self._running and not has_room(slot, sequence):
                shard = self.slots.shard_of(slot)
                victim = next(other for other in reversed(self._running) if self.slots.shard_of(other) == shard)
                self._running[victim].reply.preemptions += 1
                self._waiting.insert(0, self._release(victim))

    def _release(self, slot: int) -> ActiveSequence:
        sequence = self._running.pop(slot)
        sequence.pauses.clear()
        self._free.append(slot)
        return sequence

    def _pending(self, slot: int) -> list[int]:
        """Returns the tokens that a slot is ready to be fed."""
        sequence = self._running[slot]
        seen = len(self.slots.tokens[slot])
        if seen == len(sequence.tokens) < sequence.max_inputs:
            return [NEWEST_TOKEN]
        return sequence.tokens[seen : min(sequence.pauses, default=sequence.max_inputs)]

    def _advance(self) -> None:
        """Feeds each decoding request a token and its drafts, and fills the call with the tokens of prompts."""
        slots = self.slots
        pending = {slot: tokens for slot in self._running if (tokens := self._pending(slot))}
        if not pending:
            self._read_tokens()
            return
        decoding = {slot: tokens for slot, tokens in pending.items() if len(tokens) == 1}
        prompts = {slot: tokens for slot, tokens in pending.items() if len(tokens) > 1}
        drafts = self._drafts(decoding)
        before = slots.snapshot(drafts)
        decoding = {slot: tokens + drafts.get(slot, []) for slot, tokens in decoding.items()}
        calls = [decoding, self._prefill_rows(prompts)] if slots.has_rows else [self._packed(decoding, prompts)]
        for pieces in filter(None, calls):
            self._call(pieces)
        if self._drafter:  # The next drafts start from these tokens.
            self._read_tokens()
        for slot, draft in drafts.items():
            sequence = self._running[slot]
            sequence.reply.drafted_tokens += len(draft)
            sequence.reply.accepted_tokens += common_length(sequence.tokens[before[slot] + 1 :], draft)
        slots.roll_back({slot: len(self._running[slot].tokens) - 1 for slot in drafts}, before)

    def _chunk(self, slot: int, tokens: list[int], room: int, is_first: bool) -> list[int]:
        """Returns the start of `tokens` that fits `room`, without splitting tokens that attend to each other.

        The first chunk of a call is never empty, and exceeds `room` if it has to.
        """
        ends = 1 + np.flatnonzero(self.slots.media[slot].ahead[len(self.slots.tokens[slot]) :][: len(tokens)] == 0)
        fitting = ends[ends <= min(room, self.slots.longest_span)]
        return tokens[: fitting[-1] if len(fitting) else ends[0] if is_first else 0]

    def _packed(self, decoding: Pieces, prompts: dict[int, list[int]]) -> Pieces:
        """Adds chunks of the prompts to the decoding requests' tokens, until each shard has a call's worth."""
        used = Counter[int]()
        for slot, tokens in decoding.items():
            used[self.slots.shard_of(slot)] += len(tokens)
        most = max(used.values(), default=0)
        size = self.slots.chunk_tokens if most < self.slots.chunk_tokens else padded_size(most + 1, self._platform)
        chunks: dict[int, list[int]] = {}
        for slot, tokens in prompts.items():
            shard = self.slots.shard_of(slot)
            if used[shard] < size and (chunk := self._chunk(slot, tokens, size - used[shard], not chunks)):
                chunks[slot] = chunk
                used[shard] += len(chunk)
        return {**decoding, **chunks}

    def _prefill_rows(self, prompts: dict[int, list[int]]) -> Pieces:
        """Returns a chunk of several prompts, for a row each. The oldest prompt sets the width."""
        longest = min(len(next(iter(prompts.values()), ())), self.slots.longest_span)
        # A CPU would rather make another call than compute rows that are mostly padding.
        width = next_power(max(longest // 2 if self._platform == "cpu" else longest, 16), 4)
        rows = Counter[int]()
        chunks: dict[int, list[int]] = {}
        for slot, tokens in prompts.items():
            shard = self.slots.shard_of(slot)
            has_row = rows[shard] < max(1, self.slots.chunk_tokens // width)
            if has_row and (chunk := self._chunk(slot, tokens, width, not chunks)):
                chunks[slot] = chunk
                rows[shard] += 1
        return chunks

    def _drafts(self, pending: Pieces) -> dict[int, list[int]]:
        """Returns draft tokens for the slots that are about to be fed their last token, and that follow no grammar."""
        if self._drafter is None:
            return {}
        ready = {
            slot: sequence
            for slot, sequence in self._running.items()
            if slot in pending and sequence.matcher is None and sequence.reply.tokens
            if len(self.slots.tokens[slot]) + 1 == len(sequence.tokens) < sequence.max_inputs
        }
        if not ready:
            return {}
        sequences = {slot: sequence.tokens for slot, sequence in ready.items()}
        requests = {slot: sequence.reply.request for slot, sequence in ready.items()}
        count = min(self._drafter.count, self.slots.length + 1 - max(map(len, sequences.values())))
        drafts = self._drafter.propose(sequences, requests, count)
        return {slot: draft[: ready[slot].max_inputs - len(sequences[slot])] for slot, draft in drafts.items()}

    def _call(self, pieces: Pieces) -> None:
        """Appends the pieces to their slots, and starts to sample the tokens and scores that their replies need."""
        appended = self.slots.append(pieces)
        self._read_tokens()  # The device is busy meanwhile. Penalties and grammars need these tokens.
        picks = []
        owners = []
        for slot, piece in pieces.items():
            sequence = self._running[slot]
            seen = self.slots.tokens[slot]
            start = len(seen) - len(piece)
            if piece[0] == NEWEST_TOKEN:
                seen[start] = sequence.tokens[start]
            sequence.pauses.discard(len(seen))
            if sequence.reply.finish_reason or len(seen) < sequence.next_needed:
                continue
            allowed = sequence.matcher.allowed() if sequence.matcher else None
            for position in range(max(start + 1, sequence.next_needed), len(seen) + 1):
                place = appended.firsts[slot] + position - start - 1
                newest = slot if position == len(seen) else None
                picks.append(Pick(place, sequence.reply.request, position, seen, newest, allowed))
                owners.append(sequence)
        if picks:
            self._in_flight = _InFlight(self._choose(appended.hidden, picks), owners)

    def _read_tokens(self) -> None:
        """Waits for the tokens that are being sampled, and adds them to their replies."""
        if self._in_flight is None:
            return
        pending, owners = self._in_flight
        self._in_flight = None
        rejected = set()
        for pick, choice, sequence in zip(pending.picks, pending.result(), owners, strict=True):
            if sequence.reply.finish_reason or sequence in rejected:
                continue
            sequence.add(choice)
            self._touched[sequence.reply] = None
            if pick.slot is None and pick.sequence[pick.position] != choice.token:  # A draft token was wrong.
                rejected.add(sequence)

    def _free_finished(self) -> None:
        for slot in [slot for slot, sequence in self._running.items() if sequence.reply.finish_reason]:
            sequence = self._release(slot)
            if self.slots.keeps_routes:
                sequence.reply.routes = self.slots.routes_of(slot, len(sequence.tokens) - 1)
