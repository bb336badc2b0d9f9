"""Implements continuous batching: a request takes a KV-cache slot when one is free, and leaves it when it ends."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from maxdeck.engine.data.media.placeholders import PlacedMedia
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, common_length
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.detokenizer import Detokenizer
from maxdeck.engine.infer.media import common_media
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, GrammarMatcher, ScoredToken
from maxdeck.engine.infer.slots import Pieces, Slots
from maxdeck.engine.infer.speculative import Drafter
from maxdeck.engine.infer.token_selection import TokenSampler
from maxdeck.engine.layers.state import Arrays

# The shape of the prefill call for short prompts, and for the ends of long ones.
NARROW_TOKENS = 32
NARROW_ROWS = 4
CHUNKS_A_STEP = 4  # The prefill chunks between two decode steps.
WORTH_SHARING = 16  # A shorter common prefix is as fast to compute as to copy.


@dataclass
class _Running:
    reply: GenerationReply
    tokens: list[int]  # The prompt, followed by the generated tokens.
    text: Detokenizer | None
    matcher: GrammarMatcher | None
    pause_at: int = 0  # The length at which a waiting request will copy this one's cache.

    @property
    def max_inputs(self) -> int:
        """Returns the most tokens that the model will be fed. The last generated token is never fed back."""
        return len(self.reply.request.prompt) + self.reply.request.max_new_tokens - 1


class Scheduler:
    """Decodes many requests at once, with chunked prefill, prefix caching and optional speculative decoding.

    One thread must drive it. Only `check` may be called from other threads.
    """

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
        self._choose = TokenSampler(slots)
        self._chunk = min(chunk_tokens, slots.length)
        self._waiting: list[GenerationReply] = []
        self._running: dict[int, _Running] = {}  # By slot, oldest first.
        self._free = list(range(slots.count))  # Least recently used first. They keep their tokens as a prefix cache.

    @property
    def is_busy(self) -> bool:
        """Returns whether any request is waiting or running."""
        return bool(self._waiting or self._running)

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
        reply = GenerationReply(request)
        if request.max_new_tokens or _first_needed(request) < len(request.prompt):
            self._waiting.append(reply)
        else:
            reply.finish_reason = "length"
        return reply

    def cancel(self, reply: GenerationReply) -> None:
        """Ends a request and frees its slot. A finished reply keeps its `finish_reason`."""
        self._waiting = [other for other in self._waiting if other is not reply]
        reply.finish_reason = reply.finish_reason or "cancelled"
        self._free_finished()

    def step(self) -> list[GenerationReply]:
        """Prefills a few chunks, then decodes a token or more per running request. Returns the replies it touched."""
        touched: list[GenerationReply] = []
        for _ in range(CHUNKS_A_STEP):
            self._admit()
            touched += self._prefill()
        return list(dict.fromkeys(touched + self._decode()))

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
        self._free.sort()  # So that what follows does not depend on what came before.
        self.slots.use_weights(arrays)
        if self._drafter and self._drafter.slots.model is self.slots.model:
            self._drafter.slots.use_weights(arrays)

    def warm_up(self) -> None:
        """Compiles the shapes that requests will need, by running dummy requests."""
        slots = self.slots
        new = 2 + (self._drafter.count if self._drafter else 0)
        sizes = {min(slots.count, slots.shards * slots.row_base**power) for power in range(slots.count.bit_length())}
        for count, length in [(2, self._chunk), *((size, 1) for size in sorted(sizes))]:
            # They start in turn, a few in each step, so the first has to last until the last has begun.
            prompt = [0] * max(1, min(length, slots.length - new))
            new_tokens = min(new + count // CHUNKS_A_STEP, slots.length - len(prompt))
            list(self.run([GenerationRequest(prompt, new_tokens)] * count))

    def _admit(self) -> None:
        while self._waiting and self._free:
            request = self._waiting[0].request
            prefix = list(request.prompt[: _first_needed(request) - 1]) if self._shares else []
            slot, source, shared = self._best_start(prefix, request.media)
            if self._waits_to_share(prefix, request.media, shared):
                return
            reply = self._waiting.pop(0)
            self.slots.start(slot, source, shared, request.media)
            text = Detokenizer(self.tokenizer, request.prompt, request.stop_strings) if self.tokenizer else None
            self._free.remove(slot)
            self._running[slot] = _Running(reply, list(request.prompt), text, request.grammar() if request.grammar else None)
            reply.shared_tokens = shared

    def _common(self, slot: int, tokens: list[int], prefix: list[int], media: Sequence[PlacedMedia]) -> int:
        return common_media(self.slots.media[slot].media, media, common_length(tokens, prefix))

    def _best_start(self, prefix: list[int], media: Sequence[PlacedMedia]) -> tuple[int, int, int]:
        """Returns a free slot, the slot whose cache holds the longest part of `prefix` for it, and that length."""
        slots = self.slots
        loads = Counter(map(self.slots.shard_of, self._running))
        spare = {slots.shard_of(slot): slot for slot in reversed(self._free)}
        sources = [slot for slot in (*self._free, *self._running) if slots.shard_of(slot) in spare]
        shares = {slot: slots.usable(slot, self._common(slot, slots.tokens[slot], prefix, media)) for slot in sources}
        source = max(shares, key=shares.__getitem__)
        if source in self._free and 2 * shares[source] > len(slots.tokens[source]):  # Little is lost: reuse the slot.
            return source, source, shares[source]
        if shares[source] >= WORTH_SHARING:
            return spare[slots.shard_of(source)], source, shares[source]
        slot = min(self._free, key=lambda slot: loads[slots.shard_of(slot)])
        return slot, slot, 0

    def _waits_to_share(self, prefix: list[int], media: Sequence[PlacedMedia], shared: int) -> bool:
        """Returns whether to wait for a running request that is about to prefill the same prefix.

        That request then pauses at the end of the prefix, because a recurrent state cannot be rolled back.
        """
        shards = {*map(self.slots.shard_of, self._free)}
        for slot, running in self._running.items():
            seen = len(self.slots.tokens[slot])
            common = self._common(slot, running.tokens[: running.max_inputs], prefix, media)
            is_worth_it = common >= shared + WORTH_SHARING or common == running.pause_at
            if common > seen and is_worth_it and self.slots.shard_of(slot) in shards:
                running.pause_at = common
                return True
        return False

    def _pending(self, slot: int) -> list[int]:
        running = self._running[slot]
        seen = len(self.slots.tokens[slot])
        return running.tokens[seen : running.pause_at if running.pause_at > seen else running.max_inputs]

    def _prefill(self) -> list[GenerationReply]:
        pending = {slot: self._pending(slot) for slot, running in self._running.items() if not running.reply.tokens}
        if not pending:
            return []
        # Padding costs a CPU as much as tokens do. An accelerator would rather make fewer calls.
        narrow = min(NARROW_TOKENS, self._chunk)
        is_cpu = self.slots.model.build.layout.platform == "cpu"
        are_few = len(pending) <= self.slots.shards * NARROW_ROWS // 2
        longest_narrow = narrow
        if is_cpu:
            longest_narrow = max(narrow, self._chunk // 2 if are_few else self._chunk - narrow)
        is_wide = len(next(iter(pending.values()))) > longest_narrow
        width = self._chunk if is_wide else narrow
        taken = Counter[int]()
        pieces = {}
        # Tokens with bidirectional attention between them must be in the same call.
        ahead = {slot: self.slots.media[slot].ahead[len(self.slots.tokens[slot]) :] for slot in pending}
        bidirectional = int(next(iter(ahead.values()))[0])
        if bidirectional >= width:
            is_wide = True
            width = max(self._chunk, 1 << bidirectional.bit_length())
        rows = 1 if is_wide or are_few else NARROW_ROWS
        for slot, tokens in pending.items():
            shard = self.slots.shard_of(slot)
            taken[shard] += 1
            ends = np.flatnonzero(ahead[slot][: min(width, len(tokens))] == 0)
            if taken[shard] <= rows and len(ends):
                pieces[slot] = tokens[: ends[-1] + 1]
        replies = self._run_and_sample(pieces, width)
        self._free_finished()
        return replies

    def _decode(self) -> list[GenerationReply]:
        pieces = {slot: self._pending(slot) for slot, running in self._running.items() if running.reply.tokens}
        if not pieces:
            return []
        drafts = self._drafts(pieces)
        before = self.slots.snapshot(pieces) if self._drafter else None
        pieces = {slot: piece + drafts.get(slot, []) for slot, piece in pieces.items()}
        is_wide = self._drafter and any(len(piece) > 1 for piece in pieces.values())
        replies = self._run_and_sample(pieces, self._drafter.count + 1 if self._drafter and is_wide else 1)
        for slot, draft in drafts.items():
            running = self._running[slot]
            start = len(self.slots.tokens[slot]) - len(draft)
            running.reply.drafted_tokens += len(draft)
            running.reply.accepted_tokens += common_length(running.tokens[start:], draft)
        if before:
            self.slots.roll_back({slot: len(self._running[slot].tokens) - 1 for slot in drafts}, before)
        self._free_finished()
        return replies

    def _drafts(self, pending: Pieces) -> dict[int, list[int]]:
        """Returns draft tokens by slot. A slot that is recomputing its state after a rejected draft gets none."""
        ready = {slot: self._running[slot] for slot, piece in pending.items() if len(piece) == 1 and not self._running[slot].matcher}
        remaining = {slot: each.max_inputs - len(each.tokens) for slot, each in ready.items()}
        remaining = {slot: count for slot, count in remaining.items() if count > 0}
        if self._drafter is None or not remaining:
            return {}
        sequences = {s: ready[s].tokens for s in remaining}
        requests = {s: ready[s].reply.request for s in remaining}
        count = min(self._drafter.count, self.slots.length + 1 - max(map(len, sequences.values())))
        return {
            slot: draft[: remaining[slot]] for slot, draft in self._drafter.propose(sequences, requests, count).items()
        }

    def _run_and_sample(self, pieces: Pieces, width: int) -> list[GenerationReply]:
        """Appends the pieces to their slots, and adds the resulting tokens and scores to the replies."""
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
            allowed = {slot: each.matcher.allowed() for slot, each in running.items() if each.matcher}
            for slot, choices in self._choose(hidden, requests, firsts, seen, allowed).items():
                add_choices(running[slot], seen[slot], firsts[slot], choices)
        return [each.reply for each in running.values()]

    def _free_finished(self) -> None:
        finished = [slot for slot, running in self._running.items() if running.reply.finish_reason]
        routes = self.slots.routes_of(finished) if finished and self.slots.keeps_routes else {}
        for slot in finished:
            self._running.pop(slot).reply.routes = routes.get(slot)
            self._free.append(slot)


def _first_needed(request: GenerationRequest) -> int:
    """Returns the first position for which the model's choice or score is needed."""
    return min(request.scored_from or len(request.prompt), len(request.prompt))


def add_choices(running: _Running, seen: list[int], first: int, choices: list[ScoredToken]) -> None:
    """Adds `choices`, which are for the positions from `first` on, to a reply. It stops at a rejected draft token."""
    reply = running.reply
    request = running.reply.request
    tokens = running.tokens
    for position, choice in zip(range(first, len(seen) + 1), choices, strict=False):
        if reply.finish_reason or seen[position - 1] != tokens[position - 1]:
            return
        is_last = position == running.max_inputs
        has_stopped = False
        if _first_needed(request) <= position < len(request.prompt):
            reply.prompt_tokens.append(choice)
        elif position == len(tokens):
            tokens.append(choice.token)
            reply.tokens.append(choice)
            has_stopped = choice.token in request.stop_ids
            if running.matcher and not has_stopped:
                running.matcher.accept(choice.token)
            if running.text:
                running.text.add(choice.token, is_last=is_last or has_stopped)
                reply.text = running.text.text
                has_stopped = has_stopped or running.text.has_stopped
        if is_last or has_stopped:
            reply.finish_reason = "stop" if has_stopped else "length"
