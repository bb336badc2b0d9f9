"""Renders a conversation so that all of it is in the text, which is checked in the template's output.

Templates silently drop text: the reasoning of earlier turns, a system message unless the user speaks last, or tools.
What a template writes for a shorter conversation is put back in that form. A ValueError names what cannot be kept.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from maxdeck.engine.data.chat.conversations import Conversation
from maxdeck.engine.data.chat.fields import shown, texts_in
from maxdeck.engine.data.chat.markers import (
    THINK_CLOSE,
    THINK_OPEN,
    MessagePart,
    Rendering,
    end_mark,
    start_mark,
    with_marks,
)
from maxdeck.engine.data.chat.messages import MASKED_SPANS, REASONING_KEYS, Message
from maxdeck.engine.data.chat.template_form import TemplateForm

_IGNORED_IN_COMPARISON = re.compile(r"/(?:no_?)?think\b|\\u[0-9a-f]{4}|\\[bfnrt]|[^0-9A-Za-z]")
_EMPTY_THOUGHT = re.compile(rf"\s*(?:{THINK_OPEN}\s*)?(?:{THINK_CLOSE}\s*)?")
_OTHER_TEMPLATE = "Name another template in chat_template_path"


class RenderedConversation(NamedTuple):
    """Holds a rendered conversation, with the marked messages and parts that it was rendered from."""

    rendering: Rendering
    parts: list[MessagePart]
    messages: list[Message]  # With their marks.
    conversation: Conversation  # It has gained a system message if the template has no place for its tools.


class Renderer:
    """Applies a chat template, and restores what it drops. `tell` reports each such change to the user."""

    def __init__(self, form: TemplateForm, tell: Callable[[str], None], *, drop_reasoning: bool = False) -> None:
        self._form = form
        self._tell = tell
        self._drop_reasoning = drop_reasoning

    def write(self, conversation: Conversation) -> RenderedConversation:
        """Renders a conversation with markers. Raises a ValueError if a part that is needed is still missing."""
        if self._drop_reasoning:
            conversation = conversation._replace(messages=[*map(_without_reasoning, conversation.messages)])
        elif self._form.doubles_think_tags:
            conversation = conversation._replace(messages=[*map(_with_reasoning_as_field, conversation.messages)])
        conversation, text = self._with_place_for_options(conversation)
        messages, parts, rendering, unmarked = self._marked(conversation, text)

        @cache
        def shorter(length: int) -> Rendering:
            is_asking = messages[length - 1]["role"] != "assistant"
            options = conversation.options | {"add_generation_prompt": is_asking}
            return Rendering(self._form.render_or_empty(messages[:length], options))

        for number, part in enumerate(parts):
            is_needed = part.kind != "reasoning" or part.message in conversation.learned
            if number in rendering.spans or number in unmarked or not is_needed:
                continue
            # Reasoning is written while its reply is the last one, and a system message near the last question.
            is_reply = messages[part.message]["role"] == "assistant"
            lengths = [part.message + 1] if is_reply else range(len(messages) - 1, part.message, -1)
            source = next((each for each in map(shorter, lengths) if number in each.spans), None)
            restored = rendering.with_part_of(source, number) if source else None
            if restored:
                self._tell(f"The chat template drops {_described(part, messages)} when others follow. It is kept.")
            elif part.kind == "reasoning":
                restored = self._with_thought(rendering, parts, messages, number)
                if restored:
                    self._tell(
                        f"The chat template drops the replies' reasoning, so it is kept within {THINK_OPEN} tags. "
                        "drop_reasoning=true leaves it out."
                    )
            rendering = restored or rendering
        _require_all(rendering, parts, conversation, unmarked)
        return RenderedConversation(rendering, parts, messages, conversation)

    def _with_place_for_options(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Moves tools and documents that the template ignores into the system message. Also returns the text."""
        text = self._form.render(_plain(conversation.messages), conversation.options)
        for name in [name for name in ("tools", "documents") if conversation.options.get(name)]:
            others = {key: value for key, value in conversation.options.items() if key != name}
            if self._form.render_or_empty(_plain(conversation.messages), others) == text:
                self._tell(f"The chat template has no place for the rows' {name}. They go into the system message.")
                listed = f"{name.title()}: {json.dumps(conversation.options[name], ensure_ascii=False)}"
                conversation = _with_system_text(conversation._replace(options=others), listed)
                text = self._form.render(_plain(conversation.messages), others)
        return conversation, text

    def _marked(
        self, conversation: Conversation, text: str
    ) -> tuple[list[Message], list[MessagePart], Rendering, set[int]]:
        """Renders the messages with marks. The set holds the parts left unmarked, since a mark changes the output."""

        def attempt(only: set[int] | None) -> tuple[list[Message], list[MessagePart], Rendering]:
            messages, parts = with_marks(conversation.messages, only)
            return messages, parts, Rendering(self._form.render_or_empty(messages, conversation.options))

        messages, parts, rendering = attempt(None)
        if rendering.text == text:
            return messages, parts, rendering, set()
        harmless: set[int] = set()
        for number in range(len(parts)):
            if attempt(harmless | {number})[2].text == text:
                harmless.add(number)
        return *attempt(harmless), {*range(len(parts))} - harmless

    def _with_thought(
        self, rendering: Rendering, parts: Sequence[MessagePart], messages: Sequence[Message], number: int
    ) -> Rendering | None:
        """Inserts a reply's reasoning, in think tags, at its start. Returns None if that start is not found."""
        index = parts[number].message
        marked = rendering.marked
        own = [marked.find(start_mark(n)) for n in rendering.spans if parts[n].message == index]
        if not own:
            return None
        first = min(own)
        gap_start = max((marked.rfind(end_mark(n), 0, first) for n in rendering.spans), default=0)
        header = marked.rfind(self._form.header, max(gap_start, 0), first) if self._form.header.strip() else -1
        is_call = parts[min(n for n in rendering.spans if parts[n].message == index)].kind == "call"
        if header < 0 and is_call:
            return None
        start = first if header < 0 else header + len(self._form.header)
        empty = _EMPTY_THOUGHT.match(marked, start, first)
        end = empty.end() if empty and empty[0].strip() else start
        content = messages[index]["content"]
        if start_mark(number) in content:
            thought, tag, rest = content.rpartition(THINK_CLOSE)
            thought += tag + rest.removesuffix(rest.lstrip())
        else:
            thought = f"{THINK_OPEN}\n{messages[index][REASONING_KEYS[0]].strip()}\n{THINK_CLOSE}\n\n"
        return Rendering(marked[:start] + thought + marked[end:].lstrip())


def _plain(messages: Sequence[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != MASKED_SPANS} for message in messages]


def _without_reasoning(message: Message) -> Message:
    message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if message["role"] != "assistant" or THINK_CLOSE not in message["content"]:
        return message
    return message | {"content": message["content"].rpartition(THINK_CLOSE)[2].lstrip()}


def _with_reasoning_as_field(message: Message) -> Message:
    thought, tag, answer = message["content"].partition(THINK_CLOSE)
    if message["role"] != "assistant" or not tag or message.keys() & {MASKED_SPANS, *REASONING_KEYS}:
        return message
    reasoning = thought.strip().removeprefix(THINK_OPEN).strip()
    return message | dict.fromkeys(REASONING_KEYS, reasoning) | {"content": answer.lstrip()}


def _with_system_text(conversation: Conversation, text: str) -> Conversation:
    first, *rest = conversation.messages
    if first["role"] in ("system", "developer"):
        return conversation._replace(messages=[first | {"content": f"{first['content']}\n\n{text}"}, *rest])
    messages = [{"role": "system", "content": text}, first, *rest]
    learned, masked = ([index + 1 for index in indexes] for indexes in (conversation.learned, conversation.masked))
    return Conversation(messages, learned, conversation.options, masked)


def _described(part: MessagePart, messages: Sequence[Message]) -> str:
    role = messages[part.message]["role"]
    return {"reasoning": "a reply's reasoning", "call": "a tool call", "text": f"the {role}'s text"}[part.kind]


def is_written(part: str, text: str) -> bool:
    """Returns whether a text has all of a part, perhaps with other spacing or with JSON's escapes."""
    if part in text:
        return True
    spellings = (part, json.dumps(part, ensure_ascii=False), json.dumps(part))
    letters = _IGNORED_IN_COMPARISON.sub("", text)
    has_letters = any(_IGNORED_IN_COMPARISON.sub("", spelling) in letters for spelling in spellings)
    others = {*re.findall(r"[^\W\x00-\x7f]", part)}  # JSON may spell these as escapes.
    return has_letters and all(letter in text or json.dumps(letter)[1:-1] in text for letter in others)


def unwritten_fields(conversation: Conversation, text: str) -> Iterator[str]:
    """Yields the optional message keys and template options whose text is not in the rendering."""
    checked = ("role", "content", "tool_calls", "tool_call_id", MASKED_SPANS, *REASONING_KEYS[1:])
    for message in conversation.messages:
        for key in message.keys() - {*checked}:
            if not all(is_written(each, text) for each in texts_in(message[key])):
                yield f"a message's {key}"
    for key, value in conversation.options.items():
        if key not in ("tools", "documents") and not all(is_written(each, text) for each in texts_in(value)):
            yield f"chat_template_kwargs.{key}"


def _require_all(
    rendering: Rendering, parts: Sequence[MessagePart], conversation: Conversation, unmarked: set[int]
) -> None:
    for number, part in sorted(enumerate(parts), key=lambda numbered: numbered[1].kind != "call"):
        if part.kind == "reasoning" and part.message not in conversation.learned:
            continue  # The template decides what the model sees of earlier reasoning, as it does in serving.
        start, end = rendering.spans.get(number, (0, len(rendering.text) if number in unmarked else 0))
        if end and is_written(part.text, rendering.text[start:end]):
            continue
        if part.kind == "call":
            raise ValueError(f"the chat template cannot write tool calls such as {shown(part.text)}. {_OTHER_TEMPLATE}")
        fix = ", or set drop_reasoning=true" if part.kind == "reasoning" else ""
        lost = f"{_described(part, conversation.messages)}, {shown(part.text)}"
        raise ValueError(f"the chat template leaves out {lost}. {_OTHER_TEMPLATE}{fix}")
    for call in (call for message in conversation.messages for call in message.get("tool_calls", ())):
        if not all(is_written(word, rendering.text) for word in _keys_and_numbers(call["function"]["arguments"])):
            raise ValueError(f"the chat template leaves out the arguments of a tool call. {_OTHER_TEMPLATE}")


def _keys_and_numbers(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _keys_and_numbers(inner)
    elif type(value) in (int, float):
        yield str(value)
