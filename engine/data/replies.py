"""Where the assistant's replies are in a conversation that a chat template has rendered.

A reply begins where the prompt for it ends, and ends where the conversation would if that reply were its last. Many
templates write earlier turns differently once others follow, so those renderings are compared with the whole one only
from the last message that the assistant did not write. A mark in each such message shows where it is.
"""

import bisect
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from maxdeck.engine.data.conversations import Conversation, Message
from maxdeck.engine.data.tokenizers import HuggingFaceTokenizer
from maxdeck.engine.notices import notice

_MARK = re.compile(r"zqMARK(\d+)qz")  # Letters, so that trimming and JSON leave it alone.
_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
_TAG_MARK = "zqTAGqz"


class Rendered(NamedTuple):
    ids: list[int]
    is_reply: list[bool]


class Replies:
    """A ValueError says what is wrong with the conversation."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._tokenizer = tokenizer
        tokens = sorted(tokenizer.special_tokens(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def turn_ends(self) -> list[str]:
        """The special tokens that follow a plain reply: the last one, and one that the user answers."""
        turns = [{"role": role, "content": _mark(n)} for n, role in enumerate(("user", "assistant", "user"))]
        texts = [self._tokenizer.render(turns[:count]) for count in (2, 3)]
        if _mark(1) not in texts[0]:
            raise ValueError("the chat template leaves the answer out")
        after = (text.partition(_mark(1))[2].partition(_mark(2))[0] for text in texts)
        last, earlier = map(self._special.search, after)
        if not last:
            notice("The chat template puts no special token after the last reply, so that one teaches no stop.")
        return [found[0] for found in (last, earlier) if found]

    def render(self, conversation: Conversation, filled: Callable[[str], str] = str) -> Rendered:
        """`filled` writes out the media, whose whitespace the template must not trim."""
        text = self._tokenizer.render(conversation.messages, **conversation.options)
        if any(message.get("tool_calls") for message in conversation.messages):
            self._require_calls(conversation)
        spans = self._tagged(conversation, text) or self._compared(conversation, text)
        text, spans = filled(text), [(len(filled(text[:start])), len(filled(text[:end]))) for start, end in spans]
        ids, offsets = self._tokenizer.pieces(text)
        # A token that holds any of a reply belongs to it. Some tokenizers leave a token's first space out of its place.
        ends = [end for _, end in offsets]
        starts = [min(start, before) for (start, _), before in zip(offsets, [0, *ends], strict=False)]
        is_reply = [False] * len(ids)
        for start, end in (self._through_turn_end(text, *span) for span in spans):
            for index in range(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)):
                is_reply[index] = True
        return Rendered(ids, is_reply)

    def _require_calls(self, conversation: Conversation) -> None:
        """A template drops in silence what it has no form for."""
        renamed = [*map(_with_marked_calls, conversation.messages)]
        if not _MARK.search(self._tokenizer.render(renamed, **conversation.options)):
            raise ValueError("the chat template cannot write tool calls. Name one that can in chat_template_path")

    def _tagged(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        """By the template's generation tags, which cannot leave one reply out."""
        messages, learned, options = conversation
        template = self._tokenizer.template(options.get("tools"))
        if not _TAG.search(template) or len(learned) != sum(message["role"] == "assistant" for message in messages):
            return []
        marking = _TAG.sub(rf"{{%\1 if true %}}{_TAG_MARK}{{% endif \2%}}", template)
        parts = self._tokenizer.render(messages, **options | {"chat_template": marking}).split(_TAG_MARK)
        places = [*accumulate(map(len, parts[:-1]))]
        return [*zip(places[::2], places[1::2], strict=False)] if "".join(parts) == text else []

    def _compared(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        def render(messages: list[Message], **more: bool) -> str:
            return self._tokenizer.render(messages, **conversation.options | more)

        messages = [_marked(message, n) for n, message in enumerate(conversation.messages)]
        whole, marks = _unmarked(render(messages))
        if whole != text:  # The template looks at how a message begins.
            messages, marks = conversation.messages, {}
        spans = []
        for index in conversation.learned:
            prompt, places = _unmarked(render(messages[:index], add_generation_prompt=True) if index else "")
            is_last = index == len(messages) - 1
            answered, later_places = (text, marks) if is_last else _unmarked(render(messages[: index + 1]))
            mark = max(marks.keys() & places.keys() & later_places.keys(), default=-1)
            anchor, prompt = marks.get(mark, 0), prompt[places.get(mark, 0) :]
            start = self._shared(prompt, text[anchor:])
            if start < len(prompt):  # Only the prompt's own ending may differ, such as an opened thought.
                bare, places = _unmarked(render(messages[:index]))
                if start < self._shared(prompt, bare[places.get(mark, 0) :]):
                    raise _unclear()
            end = self._end(answered[later_places.get(mark, 0) :].rstrip(), text[anchor:], start)
            spans.append((anchor + start, anchor + end))
        return spans

    def _shared(self, part: str, text: str) -> int:
        """How many characters of `part`, in whole tokens, `text` begins with."""
        if text.startswith(part):
            return len(part)
        same = next((n for n, (ours, theirs) in enumerate(zip(part, text, strict=False)) if ours != theirs), len(text))
        return max((end for _, end in self._tokenizer.pieces(part)[1] if end <= same), default=0)

    def _end(self, answered: str, text: str, start: int) -> int:
        shared = max(start, self._shared(answered, text))
        reply = text[start:shared].rstrip()
        if shared >= len(answered) or reply.endswith(tuple(self.turn_ends)):
            return start + len(reply)
        for found in self._special.finditer(text, shared):
            if found[0] in self.turn_ends or answered.endswith(found[0]):  # A tool call may have an end of its own.
                return found.end()
        raise _unclear()

    def _through_turn_end(self, text: str, start: int, end: int) -> tuple[int, int]:
        """Tags may close before it, and in some templates it is the token that opens the user's turn."""
        following = self._special.search(text, end)
        is_open = not any(token in text[start:end] for token in self.turn_ends)
        if is_open and following and following[0] in self.turn_ends and not text[end : following.start()].strip():
            return start, following.end()
        return start, end


def _mark(number: int) -> str:
    return f"zqMARK{number}qz"


def _marked(message: Message, number: int) -> Message:
    content, core = message["content"], message["content"].lstrip()
    if message["role"] == "assistant" or not core:
        return message
    return message | {"content": content.removesuffix(core) + _mark(number) + core}


def _with_marked_calls(message: Message) -> Message:
    calls = [call | {"function": call["function"] | {"name": _mark(0)}} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def _unmarked(text: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where each stood."""
    parts: Sequence[str] = _MARK.split(text)
    plain, places = parts[0], {}
    for number, following in zip(parts[1::2], parts[2::2], strict=True):
        places[int(number)] = len(plain)
        plain += following
    return plain, places


def _unclear() -> ValueError:
    return ValueError(
        "the chat template rewrites this conversation too much to tell where a reply is. Put {% generation %} and "
        "{% endgeneration %} around the replies in a copy of it, and name that in chat_template_path"
    )
