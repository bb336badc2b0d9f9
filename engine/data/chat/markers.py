"""Puts markers around each part of a conversation, which show where a chat template writes that part, if it does."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from maxdeck.engine.data.chat.messages import MASKED_SPANS, REASONING_KEYS, Message

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
_MARK = re.compile(r"zq([SE])(\d+)qz")  # Letters, so that trimming and JSON leave it alone.
_THINK_TAG = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}")
# Templates look for tags and spaces at the edges of a message, so the marks go inside those.
_LEADING = re.compile(r"(?:\s|</?[a-z_]{1,20}>)*+")
_TRAILING_REVERSED = re.compile(r"(?:\s|>[a-z_]{1,20}/?<)*+")
Kind = Literal["text", "reasoning", "call"]


class MessagePart(NamedTuple):
    """Holds one marked piece of a message: some text, some reasoning, or a string of a tool call."""

    message: int
    kind: Kind
    text: str
    is_masked: bool = False


class Rendering:
    """Holds a template's output for marked messages.

    `text` is the output without the markers, and `spans` has the range in it where each part is first written.
    """

    def __init__(self, marked: str) -> None:
        self.marked = marked
        self.spans = dict[int, tuple[int, int]]()
        pieces = _MARK.split(marked)
        starts = dict[int, int]()
        self.text = "".join(pieces[::3])
        places = itertools.accumulate(map(len, pieces[::3]))
        for place, edge, number in zip(places, pieces[1::3], map(int, pieces[2::3]), strict=False):
            if edge == "S":
                starts[number] = place
            elif number in starts:
                self.spans.setdefault(number, (starts[number], place))

    def with_part_of(self, other: "Rendering", number: int) -> "Rendering | None":
        """Returns this rendering with a part that only `other` has, or None if it cannot be placed.

        All that `other` has between the nearest markers that both share is copied.
        """
        before, _, after = other.marked.partition(start_mark(number))
        left = next((mark for mark in reversed(_marks(before)) if mark in self.marked), "")
        right = next((mark for mark in _marks(after) if mark in self.marked), None)
        if right is None:
            return None
        own_start = self.marked.find(left)
        other_start = max(before.rfind(left), 0) if left else 0
        if (own_end := self.marked.find(right, own_start)) < 0:
            return None
        copied = other.marked[other_start : other.marked.index(right, len(before))]
        return Rendering(self.marked[:own_start] + copied + self.marked[own_end:])


def start_mark(number: int) -> str:
    """Returns the marker that goes before a part."""
    return f"zqS{number}qz"


def end_mark(number: int) -> str:
    """Returns the marker that goes after a part."""
    return f"zqE{number}qz"


def without_marks(text: str) -> str:
    """Returns a text with all part markers removed."""
    return _MARK.sub("", text)


def _marks(text: str) -> list[str]:
    return [found[0] for found in _MARK.finditer(text)]


def with_marks(
    messages: Sequence[Message], only: Collection[int] | None = None
) -> tuple[list[Message], list[MessagePart]]:
    """Returns the messages with markers, and their parts in order. With `only`, just those parts are marked."""
    parts: list[MessagePart] = []

    def marked(text: str, index: int, kind: Kind, *, is_masked: bool = False) -> str:
        if not text.strip():
            return text
        start, end = _core(text)
        parts.append(MessagePart(index, kind, text[start:end], is_masked))
        if only is not None and len(parts) - 1 not in only:
            return text
        return text[:start] + start_mark(len(parts) - 1) + text[start:end] + end_mark(len(parts) - 1) + text[end:]

    def marked_arguments(value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {name: marked_arguments(inner, index) for name, inner in value.items()}
        if isinstance(value, list):
            return [marked_arguments(inner, index) for inner in value]
        return marked(value, index, "call") if isinstance(value, str) else value

    result = []
    for index, original in enumerate(messages):
        message = {key: value for key, value in original.items() if key != MASKED_SPANS}
        if reasoning := message.get(REASONING_KEYS[0]):
            message |= dict.fromkeys(REASONING_KEYS, marked(reasoning, index, "reasoning"))
        message["content"] = "".join(
            marked(text, index, kind, is_masked=is_masked) if kind else text
            for text, kind, is_masked in _content_pieces(original)
        )
        calls = []
        for call in message.get("tool_calls", ()):
            name = marked(call["function"]["name"], index, "call")
            arguments = marked_arguments(call["function"]["arguments"], index)
            calls.append(call | {"function": {"name": name, "arguments": arguments}})
        result.append(message | {"tool_calls": calls} if calls else message)
    return result, parts


def _core(text: str) -> tuple[int, int]:
    leading = _LEADING.match(text)
    trailing = _TRAILING_REVERSED.match(text[:-200:-1])
    assert leading and trailing
    start = leading.end()
    end = min(len(text) - trailing.end(), len(text.rstrip()))
    return (start, end) if start < end else (len(text) - len(text.lstrip()), len(text.rstrip()))


def _content_pieces(message: Message) -> Iterator[tuple[str, Kind | None, bool]]:
    """Splits a reply at its think tags, which belong to no part, and wherever a mask begins or ends."""
    content = message["content"]
    if message["role"] != "assistant":
        yield content, "text", False
        return
    masks = message.get(MASKED_SPANS, ())
    thought_end = content.rfind(THINK_CLOSE)
    tags = [found.span() for found in _THINK_TAG.finditer(content)]
    cuts = sorted({0, len(content), *(min(max(edge, 0), len(content)) for span in (*tags, *masks) for edge in span)})
    for start, end in itertools.pairwise(cuts):
        kind: Kind | None = "reasoning" if end <= thought_end else "text"
        if (start, end) in tags:
            kind = None
        yield content[start:end], kind, any(first <= start < last for first, last in masks)
