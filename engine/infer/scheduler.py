"""Continuous batching: requests take a slot as one is free, and leave it as soon as they end."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from maxdeck.engine.data.media.placeholders import Placed
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, common_length
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.detokenizer import TextStream
from maxdeck.engine.infer.media import common_media
from maxdeck.engine.infer.requests import Reply, Request, Scored
from maxdeck.engine.infer.slots import Pieces, Slots
from maxdeck.engine.infer.speculative import Drafter
from maxdeck.engine.infer.token_selection import Chooser
from maxdeck.engine.layers.state import Arrays

# The call for short prompts, and for the ends of long ones.
NARROW_TOKENS = 32
NARROW_ROWS = 4
CHUNKS_A_STEP = 4  # Of prompts, between two tokens of the requests that are under way.
WORTH_SHARING = 16  # Fewer tokens are as quickly computed as copied.


@dataclass
class _Running:
    reply: Reply
    tokens: list[int]  # The prompt's and the new ones.
    text: TextStream | None
    pause_at: int = 0  # Where a waiting request wants to copy this one's cache.

    @property
    def most_inputs(self) -> int:
        """The very last token is never read."""
        return len(self.reply.request.prompt) + self.reply.request.max_new_tokens - 1


class Scheduler:
    """One thread drives it. `check` may be called from any."""

    def __init__(
        self,
        slots: Slots,
        tokenizer: Tokenizer | None = None,
        *,
        chunk_tokens: int = 256,
        shares_prefixes: bool = True,
        drafter: Drafter | None = None,
    ) -> None:
        self.slots = slots
        self.tokenizer = tokenizer
        self._drafter = drafter
        self._shares = shares_prefixes
        self._choose = Chooser(slots)
        self._chunk = min(chunk_tokens, slots.length)
        self._waiting: list[Reply] = []
        self._running: dict[int, _Running] = {}  # By slot, oldest first.
        self._free = list(range(slots.count))  # Longest unused first. They keep their tokens, for others to share.

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def check(self, request: Request) -> None:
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

    def submit(self, request: Request) -> Reply:
        self.check(request)
        reply = Reply(request)
        if request.max_new_tokens or _first_needed(request) < len(request.prompt):
            self._waiting.append(reply)
        else:
            reply.finish_reason = "length"
        return reply

    def cancel(self, reply: Reply) -> None:
        self._waiting = [other for other in self._waiting if other is not reply]
        reply.finish_reason = reply.finish_reason or "cancelled"
        self._free_finished()

    def step(self) -> list[Reply]:
        """Reads some of the prompts, and gives a token or more to each request that is past its own. Returns those
        that it worked on.
        """
        touched: list[Reply] = []
        for _ in range(CHUNKS_A_STEP):
            self._admit()
            touched += self._prefill()
        return list(dict.fromkeys(touched + self._decode()))

    def run(self, requests: Iterable[Request]) -> Iterator[Reply]:
        """Finished, and in order. Requests are drawn as they are needed."""
        requests = iter(requests)
        replies = list[Reply]()
        try:
            while True:
                while len(self._waiting) < self.slots.count and (request := next(requests, None)):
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
        """Others of the same shapes, with nothing compiled again. No request may be under way."""
        assert not self.is_busy
        self._free.sort()  # So that what follows does not depend on what came before.
        for slots in (self.slots, *([self._drafter.slots] if self._drafter else [])):
            if slots.model is self.slots.model:
                slots.use_weights(arrays)

    def warm_up(self) -> None:
        """Compiles the shapes that requests will need, by making up some."""
        slots = self.slots
        new = 2 + (self._drafter.count if self._drafter else 0)
        sizes = {min(slots.count, slots.shards * slots.row_base**power) for power in range(slots.count.bit_length())}
        for count, length in [(2, self._chunk), *((size, 1) for size in sorted(sizes))]:
            # They start in turn, a few in each step, so the first has to last until the last has begun.
            prompt = [0] * max(1, min(length, slots.length - new))
            room = min(new + count // CHUNKS_A_STEP, slots.length - len(prompt))
            list(self.run([Request(prompt, room)] * count))

    def _admit(self) -> None:
        while self._waiting and self._free:
            request = self._waiting[0].request
            prefix = list(request.prompt[: _first_needed(request) - 1]) if self._shares else []
            slot, source, shared = self._best_start(prefix, request.media)
            if self._waits_to_share(prefix, request.media, shared):
                return
            reply = self._waiting.pop(0)
            self.slots.start(slot, source, shared, request.media)
            text = TextStream(self.tokenizer, request.prompt, request.stop_strings) if self.tokenizer else None
            self._free.remove(slot)
            self._running[slot] = _Running(reply, list(request.prompt), text)
            reply.shared_tokens = shared

    def _common(self, slot: int, tokens: list[int], prefix: list[int], media: Sequence[Placed]) -> int:
        return common_media(self.slots.media[slot].media, media, common_length(tokens, prefix))

    def _best_start(self, prefix: list[int], media: Sequence[Placed]) -> tuple[int, int, int]:
        """A free slot, the slot that has most of the prefix for it, and how much."""
        slots = self.slots
        loads = Counter(map(self.slots.shard_of, self._running))
        spare = {slots.shard_of(slot): slot for slot in reversed(self._free)}
        sources = [slot for slot in (*self._free, *self._running) if slots.shard_of(slot) in spare]
        shares = {slot: slots.usable(slot, self._common(slot, slots.tokens[slot], prefix, media)) for slot in sources}
        source = max(shares, key=shares.__getitem__)
        if source in self._free and 2 * shares[source] > len(slots.tokens[source]):  # Little is lost: go on in place.
            return source, source, shares[source]
        if shares[source] >= WORTH_SHARING:
            return spare[slots.shard_of(source)], source, shares[source]
        slot = min(self._free, key=lambda slot: loads[slots.shard_of(slot)])
        return slot, slot, 0

    def _waits_to_share(self, prefix: list[int], media: Sequence[Placed], shared: int) -> bool:
        """For a request that is about to read the same tokens. That one stops there: a state cannot be wound back."""
        shards = {*map(self.slots.shard_of, self._free)}
        for slot, running in self._running.items():
            seen = len(self.slots.tokens[slot])
            common = self._common(slot, running.tokens[: running.most_inputs], prefix, media)
            is_worth_it = common >= shared + WORTH_SHARING or common == running.pause_at
            if common > seen and is_worth_it and self.slots.shard_of(slot) in shards:
                running.pause_at = common
                return True
        return False

    def _unread(self, slot: int) -> list[int]:
        running = self._running[slot]
        seen = len(self.slots.tokens[slot])
        return running.tokens[seen : running.pause_at if running.pause_at > seen else running.most_inputs]

    def _prefill(self) -> list[Reply]:
        unread = {slot: self._unread(slot) for slot, running in self._running.items() if not running.reply.tokens}
        if not unread:
            return []
        # Padding costs a CPU as much as tokens do. An accelerator would rather make fewer calls.
        narrow = min(NARROW_TOKENS, self._chunk)
        is_cpu = self.slots.model.build.layout.platform == "cpu"
        are_few = len(unread) <= self.slots.shards * NARROW_ROWS // 2
        longest_narrow = narrow
        if is_cpu:
            longest_narrow = max(narrow, self._chunk // 2 if are_few else self._chunk - narrow)
        is_wide = len(next(iter(unread.values()))) > longest_narrow
        width = self._chunk if is_wide else narrow
        taken = Counter[int]()
        pieces = {}
        # Tokens that see one another are read in one call.
        ahead = {slot: self.slots.media[slot].ahead[len(self.slots.tokens[slot]) :] for slot in unread}
        if (together := int(next(iter(ahead.values()))[0])) >= width:
            is_wide = True
            width = max(self._chunk, 1 << together.bit_length())
        rows = 1 if is_wide or are_few else NARROW_ROWS
        for slot, tokens in unread.items():
            taken[shard := self.slots.shard_of(slot)] += 1
            if taken[shard] <= rows and len(ends := np.flatnonzero(ahead[slot][: min(width, len(tokens))] == 0)):
                pieces[slot] = tokens[: ends[-1] + 1]
        replies = self._read(pieces, width)
        self._free_finished()
        return replies

    def _decode(self) -> list[Reply]:
        pieces = {slot: self._unread(slot) for slot, running in self._running.items() if running.reply.tokens}
        if not pieces:
            return []
        drafts = self._drafts(pieces)
        before = self.slots.snapshot(pieces) if self._drafter else None
        pieces = {slot: piece + drafts.get(slot, []) for slot, piece in pieces.items()}
        is_wide = self._drafter and any(len(piece) > 1 for piece in pieces.values())
        replies = self._read(pieces, self._drafter.count + 1 if self._drafter and is_wide else 1)
        for slot, draft in drafts.items():
            running = self._running[slot]
            start = len(self.slots.tokens[slot]) - len(draft)
            running.reply.drafted_tokens += len(draft)
            running.reply.accepted_tokens += common_length(running.tokens[start:], draft)
        if before:
            self.slots.take_back({slot: len(self._running[slot].tokens) - 1 for slot in drafts}, before)
        self._free_finished()
        return replies

    def _drafts(self, unread: Pieces) -> dict[int, list[int]]:
        """None for a slot that is still reading again what a wrong draft made its state give up."""
        ready = {slot: self._running[slot] for slot, piece in unread.items() if len(piece) == 1}
        rooms = {slot: room for slot, each in ready.items() if (room := each.most_inputs - len(each.tokens)) > 0}
        if self._drafter is None or not rooms:
            return {}
        sequences = {s: ready[s].tokens for s in rooms}
        requests = {s: ready[s].reply.request for s in rooms}
        count = min(self._drafter.count, self.slots.length + 1 - max(map(len, sequences.values())))
        return {slot: draft[: rooms[slot]] for slot, draft in self._drafter.propose(sequences, requests, count).items()}

    def _read(self, pieces: Pieces, width: int) -> list[Reply]:
        """Appends the pieces, and takes from what the model makes of them."""
        running = {slot: self._running[slot] for slot in pieces}
        requests = {slot: each.reply.request for slot, each in running.items()}
        hidden = self.slots.append(pieces, width)
        seen = {slot: self.slots.tokens[slot] for slot in pieces}
        firsts = {slot: len(seen[slot]) - len(piece) + 1 for slot, piece in pieces.items()}
        needed = max(min(len(pieces[s]), len(seen[s]) + 1 - _first_needed(requests[s])) for s in pieces)
        if needed == 1 and width > 1:
            hidden = self.slots.last_of(hidden, pieces)
            firsts = {slot: len(tokens) for slot, tokens in seen.items()}
        if needed > 0:
            for slot, choices in self._choose(hidden, requests, firsts, seen).items():
                take(running[slot], seen[slot], firsts[slot], choices)
        return [each.reply for each in running.values()]

    def _free_finished(self) -> None:
        finished = [slot for slot, running in self._running.items() if running.reply.finish_reason]
        routes = self.slots.routes_of(finished) if finished and self.slots.keeps_routes else {}
        for slot in finished:
            self._running.pop(slot).reply.routes = routes.get(slot)
            self._free.append(slot)


def _first_needed(request: Request) -> int:
    """The first position for which the model's choice or score is wanted."""
    return min(request.scored_from or len(request.prompt), len(request.prompt))


def take(running: _Running, seen: list[int], first: int, choices: list[Scored]) -> None:
    """`choices` are for the positions from `first` on. Those after a wrong draft are void."""
    reply = running.reply
    request = running.reply.request
    tokens = running.tokens
    for position, choice in zip(range(first, len(seen) + 1), choices, strict=False):
        if reply.finish_reason or seen[position - 1] != tokens[position - 1]:
            return
        is_last = position == running.most_inputs
        has_stopped = False
        if _first_needed(request) <= position < len(request.prompt):
            reply.prompt_tokens.append(choice)
        elif position == len(tokens):
            tokens.append(choice.token)
            reply.tokens.append(choice)
            has_stopped = choice.token in request.stop_ids
            if running.text:
                running.text.add(choice.token, is_last=is_last or has_stopped)
                reply.text = running.text.text
                has_stopped = has_stopped or running.text.has_stopped
        if is_last or has_stopped:
            reply.finish_reason = "stop" if has_stopped else "length"
