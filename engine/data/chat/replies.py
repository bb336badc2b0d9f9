"""Computes a conversation's loss mask: each reply, from the end of its prompt through its end-of-turn token.

The markers around every part of every message bound a reply, so it can never include what another speaker wrote. A
ValueError says what is wrong with the conversation.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxdeck.engine.data.chat.conversations import Conversation, Segments
from maxdeck.engine.data.chat.markers import end_mark, without_marks
from maxdeck.engine.data.chat.messages import MASKED_SPANS, REASONING_KEYS
from maxdeck.engine.data.chat.rendering import RenderedConversation, Renderer, is_written
from maxdeck.engine.data.chat.template_form import TemplateForm
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer

Span = tuple[int, int]


class TokenizedConversation(NamedTuple):
    """Holds an example's text, its token ids, and for each token whether it is trained on."""

    text: str
    ids: list[int]
    is_reply: list[bool]


class ReplyMasker:
    """Tokenizes conversations, and finds the tokens of their replies. `tell` gives notices to the user."""

    def __init__(
        self, tokenizer: HuggingFaceTokenizer, tell: Callable[[str], None], *, drop_reasoning: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._tell = tell
        self.form = TemplateForm(tokenizer)
        self._renderer = Renderer(self.form, tell, drop_reasoning=drop_reasoning)
        self.stop = next(iter(self.form.turn_ends), self.form.eos)  # What the model learns to end a reply with.

    def render(
        self, conversation: Conversation, filled: Callable[[str], str] = str, *, learns_all: bool = False
    ) -> TokenizedConversation:
        """Renders and tokenizes a conversation, with its loss mask.

        `filled` expands the media markers afterwards, since the template must not trim their whitespace. With
        `learns_all`, the prompts are trained on too: everything but what the row masks.
        """
        if formatted := self._already_formatted(conversation):
            pieces = [(text, bool(conversation.learned)) for text, _ in formatted.pieces]
            return self.render_segments(Segments(pieces) if learns_all else formatted, filled)
        written = self._renderer.write(self._without_written_ends(conversation))
        text = written.rendering.text
        spans = [*self._reply_spans(written)]
        if len(written.messages) - 1 in written.conversation.learned:
            stop = self.form.result_opening if "tool_calls" in written.messages[-1] else self.stop
            text, spans[-1] = self._with_last_end(text, spans[-1], stop)
        spans = [(0, len(text))] if learns_all else spans
        return self._tokenized(text, _without_masked_parts(written, text, spans), filled)

    def render_segments(self, segments: Segments, filled: Callable[[str], str] = str) -> TokenizedConversation:
        """Tokenizes text that takes no template, with the loss mask of its pieces."""
        ends = [*itertools.accumulate(len(text) for text, _ in segments.pieces)]
        spans = [
            (end - len(text), end) for (text, is_learned), end in zip(segments.pieces, ends, strict=True) if is_learned
        ]
        return self._tokenized("".join(text for text, _ in segments.pieces), spans, filled)

    def as_whole_text(self, segments: Segments) -> Segments:
        """Adds the template's BOS and a closing token to the pieces, unless they have them."""
        text = "".join(text for text, _ in segments.pieces)
        _, is_learned = segments.pieces[-1]
        has_end = text.rstrip().endswith(self.form.text_ends)
        is_chat = any(end in text for end in self.form.turn_ends)
        if has_end:
            end = ""
        elif is_chat:
            end = self.form.closing or self.stop
        else:
            end = self.form.eos
        return Segments([(self.form.missing_bos(text), False), *segments.pieces, (end, is_learned)])

    def _already_formatted(self, conversation: Conversation) -> Segments | None:
        messages = conversation.messages
        if not any(message["role"] == "user" and self.form.is_formatted(message["content"]) for message in messages):
            return None
        has_more = any(message.keys() & {"tool_calls", MASKED_SPANS, *REASONING_KEYS} for message in messages)
        if [message["role"] for message in messages] != ["user", "assistant"] or has_more or conversation.options:
            raise ValueError(
                "a message is already in a chat format, and the row has more that needs the chat template. Remove the "
                "template's markers from it, or format all of the row"
            )
        self._tell("Some prompts are already in a chat format, so they are joined with their answers as they are.")
        prompt, reply = (message["content"] for message in messages)
        return self.as_whole_text(Segments([(prompt, False), (reply, bool(conversation.learned))]))

    def _without_written_ends(self, conversation: Conversation) -> Conversation:
        """Strips a reply's own end-of-turn token, since the template adds one."""
        messages = [*conversation.messages]
        ends = self.form.text_ends
        for index, message in enumerate(messages):
            content = message["content"].rstrip() if message["role"] == "assistant" else ""
            if content.endswith(ends):
                end = next(end for end in ends if content.endswith(end))
                messages[index] = message | {"content": content.removesuffix(end) or content}
        return conversation._replace(messages=messages)

    def _reply_spans(self, written: RenderedConversation) -> Iterator[Span]:
        """Yields a span for each run of a reply's parts. A template may put a tool's result inside a reply."""
        text = written.rendering.text
        places = written.rendering.spans
        in_order = sorted(places, key=places.__getitem__)
        runs = [(index, [*run]) for index, run in itertools.groupby(in_order, lambda n: written.parts[n].message)]
        begun = set[int]()
        end = 0
        for position, (index, run) in enumerate(runs):
            if index not in written.conversation.learned:
                continue
            start = places[run[0]][0]
            if index not in begun:
                start = max(end, self._start(written, index, runs[position - 1][1][-1] if position else None, start))
            limit = places[runs[position + 1][1][0]][0] if position + 1 < len(runs) else len(text)
            end = places[run[-1]][1]
            end += self._closing_length(written, index, run[-1], text[end:limit])
            begun.add(index)
            yield start, end
        if begun != {*written.conversation.learned}:
            raise _unclear()

    def _following(self, written: RenderedConversation, number: int, length: int, *, as_prompt: bool) -> str | None:
        """Returns the text after a part when only the first `length` messages are rendered."""
        options = written.conversation.options | {"add_generation_prompt": as_prompt}
        _, mark, rest = self.form.render_or_empty(written.messages[:length], options).partition(end_mark(number))
        return without_marks(rest) if mark else None

    def _start(self, written: RenderedConversation, index: int, previous: int | None, first_part: int) -> int:
        """Returns where the prompt for a reply ends, between the part before it and its own first part."""
        gap_start = 0 if previous is None else written.rendering.spans[previous][1]
        gap = written.rendering.text[gap_start:first_part]
        header = self.form.header
        candidates = []
        if header.strip() and gap.endswith(header):
            return first_part
        if header.strip() and header in gap:
            candidates.append(gap.rindex(header) + len(header))
        prompt = None if previous is None else self._following(written, previous, index, as_prompt=True)
        if prompt is not None:
            candidates.append(self.form.shared_length(prompt, gap))
        return gap_start + max(candidates, default=len(gap))

    def _closing_length(self, written: RenderedConversation, index: int, last: int, tail: str) -> int:
        """Returns how much of `tail`, the text up to the next speaker's first part, is the reply's."""
        if found := [tail.index(end) + len(end) for end in self.form.turn_ends if end in tail]:
            return min(found)
        # A tool call may have an end of its own, which shows when the conversation stops there.
        ending = (self._following(written, last, index + 1, as_prompt=False) or "").rstrip()
        length = self.form.shared_length(ending, tail)
        for control in self.form.control.findall(ending)[-1:]:
            length = max(length, tail.index(control) + len(control) if control in tail else 0)
        opener = None if self.form.closing else self.form.control.search(tail, length)
        if opener:
            is_adjacent = not tail[length : opener.start()].strip()
            length = opener.end() if is_adjacent else length  # The token that opens the next turn ends this one.
        return length

    def _with_last_end(self, text: str, span: Span, stop: str) -> tuple[str, Span]:
        """Ends the last reply with a stop token that is trained on, so that the model learns to stop."""
        start, end = span
        if self.form.closing:
            is_followed_by_eos = self.form.eos and text[end:].strip() == self.form.eos
            return text, (start, len(text.rstrip()) if is_followed_by_eos else end)
        if not stop or text[end:].strip() or text[:end].endswith(stop):
            return text, span
        self._tell(f"The chat template does not end the last reply, so {stop} is added to it.")
        return text[:end] + stop, (start, end + len(stop))

    def _tokenized(self, text: str, spans: Sequence[Span], filled: Callable[[str], str]) -> TokenizedConversation:
        if filled is not str:
            spans = [(len(filled(text[:start])), len(filled(text[:end]))) for start, end in spans]
            text = filled(text)
        ids, offsets = self._tokenizer.pieces(text)
        # A token that holds any of a reply belongs to it. Some tokenizers leave a token's first space out of its span.
        ends = offsets[:, 1]
        starts = offsets[:, 0].clip(max=np.concatenate([[0], ends])[:-1])
        is_reply = [False] * len(ids)
        for start, end in spans:
            if start < end:
                first = bisect.bisect_right(ends, start)
                last = bisect.bisect_left(starts, end)
                is_reply[first:last] = [True] * (last - first)
        return TokenizedConversation(text, ids, is_reply)


def _without_masked_parts(written: RenderedConversation, text: str, spans: list[Span]) -> list[Span]:
    """Removes the masked parts from the spans. Raises if an unmarked part lies outside them."""
    for number, part in enumerate(written.parts):
        place = written.rendering.spans.get(number)
        if place and (part.is_masked or part.message in written.conversation.masked):
            spans = [piece for span in spans for piece in _without(span, place)]
        is_unplaced = not place and part.message in written.conversation.learned
        if is_unplaced and (part.is_masked or not any(is_written(part.text, text[start:end]) for start, end in spans)):
            raise _unclear()
    return spans


def _without(span: Span, masked: Span) -> list[Span]:
    pieces = ((span[0], min(span[1], masked[0])), (max(span[0], masked[1]), span[1]))
    return [(start, end) for start, end in pieces if start < end]


def _unclear() -> ValueError:
    return ValueError(
        "the chat template rewrites this conversation too much to tell where a reply is. Name another template in "
        "chat_template_path"
    )
