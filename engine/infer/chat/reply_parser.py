"""Splits a growing reply into reasoning, content and tool calls. The result does not depend on how the text arrives."""

import json
import secrets
import string
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.infer.chat.syntaxes import THINK_TAGS, CallSyntax, ReasoningSyntax, ToolCall
from maxdeck.engine.infer.chat.tools import Tool
from maxdeck.engine.infer.detokenizer import Detokenizer
from maxdeck.engine.infer.requests import GenerationReply

CALL_ID_LENGTH = 9  # Mistral's templates take only ids of nine letters and digits.
CONTEXT_TOKENS = 32  # How much of a prompt's end is decoded.


@dataclass(frozen=True)
class ReplyFormat:
    """Describes what the reply to one prompt may contain."""

    reasoning: ReasoningSyntax = THINK_TAGS
    thinking: Literal["begun", "expected", "unexpected"] = "unexpected"  # "begun" if the prompt opens the reasoning.
    calls: CallSyntax | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    is_parallel: bool = True
    hidden_ids: Collection[int] | None = None  # The special tokens that are no markers, or None if none is a marker.


class ReplyParser:
    """Parses a reply's text piece by piece. `reasoning`, `content` and `calls` only grow.

    A call appears once it is complete. One that never is, being malformed or cut off, ends up in `content`.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self.reasoning = self.content = ""
        self.calls: list[ToolCall] = []
        self._form = form
        self._is_reasoning = form.thinking == "begun"
        self._unread = ""
        self._space = ""  # Whitespace that counts only if more text follows it.
        self._follows_marker = self._is_reasoning

    def add(self, text: str, *, is_last: bool = False) -> None:
        """Parses more text. What may be the start of a marker is held back."""
        self._unread += text
        while self._unread and self._advance(is_last):
            pass
        if is_last and not self._is_reasoning and not self.calls and (self.content or not self._follows_marker):
            self.content += self._space
            self._space = ""

    def _advance(self, is_last: bool) -> bool:
        """Reads text up to a marker, or else that marker. Returns False if it has to wait for more text."""
        text = self._unread
        markers = self._markers()
        starts = [start for start in map(text.find, markers) if start >= 0]
        if not is_last:
            near_end = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
            starts += [n for n in near_end if any(marker.startswith(text[n:]) for marker in markers)]
        if end := min(starts, default=len(text)):
            self._take_text(end)
            return True
        marker = max((marker for marker in markers if text.startswith(marker)), key=len, default="")
        if not marker:
            return False
        if not self._is_reasoning and self._form.calls and marker in self._form.calls.triggers:
            return self._take_calls(self._form.calls, marker, is_last)
        self._unread = text[len(marker) :]
        self._is_reasoning = marker == self._form.reasoning.opening
        self._follows_marker = True
        return True

    def _markers(self) -> list[str]:
        reasoning = self._form.reasoning
        if self._is_reasoning:
            return [reasoning.closing] if self.reasoning else [reasoning.closing, reasoning.opening]
        markers = [reasoning.next_message, reasoning.answer_opening, *reasoning.wrappers]
        if not self.content:
            markers.append(reasoning.opening)
        if calls := self._form.calls:
            # A brace begins a call only where it begins the answer.
            markers += [trigger for trigger in calls.triggers if trigger != "{" or not self.content]
            markers += [wrapper for wrapper in calls.wrappers if self.calls or wrapper == calls.opening]
        return list(filter(None, markers))

    def _take_text(self, length: int) -> None:
        text = self._space + self._unread[:length]
        self._unread = self._unread[length:]
        if self._follows_marker and not (self.reasoning if self._is_reasoning else self.content):
            text = text.lstrip()
        words = text.rstrip()
        self._space = text[len(words) :]
        if self._is_reasoning:
            self.reasoning += words
        else:
            self.content += words

    def _take_calls(self, syntax: CallSyntax, trigger: str, is_last: bool) -> bool:
        try:
            calls, end = syntax.read(self._unread, self._form.tools)
        except (ValueError, RecursionError):
            if is_last:
                self._take_text(len(trigger))
            return is_last
        self.calls += calls
        if not self._form.is_parallel:
            del self.calls[1:]
        self._unread = self._unread[end:]
        self._follows_marker = True
        return True


class ParsedReply:
    """Follows a reply that another thread may be decoding, and presents it as an assistant's message."""

    def __init__(self, reply: GenerationReply, form: ReplyFormat, tokenizer: Tokenizer) -> None:
        self.reply = reply
        self.finish_reason: str | None = None
        self._parser = ReplyParser(form)
        self._calls: list[dict[str, Any]] = []
        self._characters = self._tokens = 0
        self._detokenizer = None
        if form.hidden_ids is not None:  # The decoder's own text lacks the markers that are special tokens.
            request = reply.request
            hidden = {*form.hidden_ids, *request.stop_ids}
            self._detokenizer = Detokenizer(tokenizer, request.prompt[-CONTEXT_TOKENS:], request.stop_strings, hidden)

    def message(self) -> dict[str, Any]:
        """Returns the message so far, in OpenAI's format, and updates `finish_reason` to match."""
        parser = self._parser
        if not self.finish_reason:
            finish = self.reply.finish_reason  # Read first, because the decoder's thread sets it last.
            text = self._text(is_last=bool(finish))
            parser.add(text[self._characters :], is_last=bool(finish))
            self._characters = len(text)
            self._calls += map(_as_openai_call, parser.calls[len(self._calls) :])
            self.finish_reason = "tool_calls" if finish == "stop" and parser.calls else finish
        optional = {"reasoning_content": parser.reasoning, "tool_calls": [*self._calls]}
        return {"role": "assistant", "content": parser.content} | {key: x for key, x in optional.items() if x}

    def markdown(self) -> str:
        """Returns the message so far for display, with its reasoning as a quotation and each call as code."""
        message = self.message()
        reasoning = "\n".join(f"> {line}".rstrip() for line in message.get("reasoning_content", "").splitlines())
        calls = ("{name}({arguments})".format_map(call["function"]) for call in message.get("tool_calls", ()))
        return "\n\n".join(filter(None, [reasoning, message["content"], *(f"```\n{call}\n```" for call in calls)]))

    def _text(self, is_last: bool) -> str:
        if not self._detokenizer:
            return self.reply.text
        for scored in self.reply.tokens[self._tokens :]:
            self._detokenizer.add(scored.token)
            self._tokens += 1
        if is_last:
            self._detokenizer.flush()
        return self._detokenizer.text


def _as_openai_call(call: ToolCall) -> dict[str, Any]:
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": identifier, "type": "function", "function": function}
