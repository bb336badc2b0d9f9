"""Probes a chat template's output to learn how a reply begins and ends, and which form of messages it takes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from maxdeck.engine.data.chat.markers import THINK_CLOSE, THINK_OPEN
from maxdeck.engine.data.chat.messages import Message
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, common_length

_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_a-z]{2,30}\]"  # A control token, even if this tokenizer splits it.
_QUESTION = "zqQUESTIONqz"
_ANSWER = "zqANSWERqz"
_FOLLOW_UP = "zqFOLLOWUPqz"
_TRAILING_THINK_TAGS = re.compile(rf"(?:(?:{THINK_OPEN}|{THINK_CLOSE})\s*)+$")
_COMMON_OPENINGS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "[INST]", "<|user|>", "<|system|>")


class TemplateForm:
    """Holds what probing found of a tokenizer's chat template. A ValueError says what is wrong with it."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._tokenizer = tokenizer
        special = [re.escape(token) for token in sorted(tokenizer.special_tokens(), key=len, reverse=True)]
        self.control = re.compile("|".join([*special, _TAG]))
        self._unit = re.compile(rf"{self.control.pattern}|\w+|.", re.DOTALL)
        self.bos = tokenizer.inner.bos_token or ""
        self.eos = tokenizer.inner.eos_token or ""
        self._wants_parts = self._wants_json_arguments = self._wants_no_empty_content = False

        texts = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _FOLLOW_UP))
        turns = [{"role": role, "content": text} for role, text in texts]
        answered = self._choose_content_form(turns[:2])
        self._choose_call_form(turns[0])
        thinking = turns[1] | {"content": f"{THINK_OPEN}{_FOLLOW_UP}{THINK_CLOSE}{_ANSWER}"}
        # Such a template writes an empty thought before one that is in the content, so that has to be a field.
        self.doubles_think_tags = (
            self.render_or_empty([turns[0], thinking]).partition(_QUESTION)[2].count(THINK_CLOSE) > 1
        )
        self.opening = answered.partition(_QUESTION)[0]
        continued = _between(self.render_or_empty(turns), _ANSWER, _FOLLOW_UP)
        self.closing, earlier = self._closings(answered.partition(_ANSWER)[2], continued)
        # The control tokens that end the last reply and an earlier one. Most templates have one for both.
        self.turn_ends = [*dict.fromkeys(self._last_control(text) for text in (self.closing, earlier) if text)]
        self.text_ends = tuple(filter(None, (*self.turn_ends, self.eos)))  # Any of these ends a text.

        asked = self.render_or_empty(turns[:1]).partition(_QUESTION)[2]
        self._prompted = self.render_or_empty(turns[:1], {"add_generation_prompt": True}).partition(_QUESTION)[2]
        has_generation_prompt = asked != self._prompted
        gap = _between(answered, _QUESTION, _ANSWER)
        before_reply = gap[: self.shared_length(self._prompted, gap)] if has_generation_prompt else gap.rstrip(" ")
        self.header = _TRAILING_THINK_TAGS.sub("", before_reply[self.shared_length(asked, before_reply) :])

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        """Applies the template, after converting the messages to the form that it takes."""
        return self._tokenizer.render([self._in_its_form(message) for message in messages], **options)

    def shared_length(self, first: str, second: str) -> int:
        """Returns the length of the texts' common prefix, which never ends inside a word or a control token."""
        if second.startswith(first):
            return len(first)
        units = self._unit.findall(first)
        return sum(map(len, units[: common_length(units, self._unit.findall(second))]))

    def is_formatted(self, text: str) -> bool:
        """Returns whether a prompt has already been through this chat template, or a common one."""
        text = text.strip()
        ending = _TRAILING_THINK_TAGS.sub("", self._prompted).strip()
        opening = self.opening.removeprefix(self.bos).strip()
        markers = (*_COMMON_OPENINGS, *[control[0] for control in [self.control.match(opening)] if control])
        beginnings = [text.removeprefix(bos).lstrip() for bos in ("", self.bos, "<s>", "<|begin_of_text|>")]
        if any(beginning.startswith(markers) for beginning in beginnings):
            return True
        has_ending = bool(ending) and _TRAILING_THINK_TAGS.sub("", text[-len(ending) - 40 :]).rstrip().endswith(ending)
        has_opening = bool(opening) and any(beginning.startswith(opening) for beginning in beginnings)
        return has_ending and (has_opening or bool(self.control.search(ending)))

    def missing_bos(self, text: str) -> str:
        """Returns the BOS token if this template writes one and the text lacks it, and otherwise ""."""
        return self.bos if self.opening.startswith(self.bos) and not text.startswith(self.bos) else ""

    def render_or_empty(self, messages: Sequence[Message], options: Mapping[str, Any] | None = None) -> str:
        """Returns the rendered messages, or an empty text if the template refuses them."""
        try:
            return self.render(messages, options or {})
        except ValueError:
            return ""

    def _in_its_form(self, message: Message) -> Message:
        if self._wants_json_arguments and "tool_calls" in message:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
        if self._wants_no_empty_content and "tool_calls" in message and not message["content"]:
            return {key: value for key, value in message.items() if key != "content"}
        if self._wants_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _choose_content_form(self, turns: Sequence[Message]) -> str:
        """Finds out whether content must be a list of parts, as some multimodal templates need.

        Returns the turns as rendered in that form.
        """
        for wants_parts in (False, True):
            self._wants_parts = wants_parts
            text = self.render_or_empty(turns)
            if _QUESTION in text and _ANSWER in text:
                return text
        self._wants_parts = False
        missing = "question" if _ANSWER in self.render(turns, {}) else "answer"
        raise ValueError(f"the chat template leaves the {missing} out")

    def _choose_call_form(self, question: Message) -> None:
        """Finds out whether tool calls need their arguments as JSON text, or no empty content."""
        arguments = {"x": _FOLLOW_UP}
        call = {"type": "function", "id": "a" * 9, "function": {"name": _ANSWER, "arguments": arguments}}
        calling = [question, {"role": "assistant", "content": "", "tool_calls": [call]}]
        for form in ((False, False), (False, True), (True, False), (True, True), (False, False)):
            self._wants_json_arguments, self._wants_no_empty_content = form
            text = self.render_or_empty(calling)
            if _FOLLOW_UP in text and str(arguments) not in text:
                break
        answered = self.render_or_empty([*calling, {"role": "tool", "content": "1", "tool_call_id": call["id"]}])
        opener = self.control.search(answered, self.shared_length(text, answered))
        self.result_opening = opener[0] if opener else ""  # The control token with which a tool's result begins.

    def _closings(self, last: str, earlier: str) -> tuple[str, str]:
        """Returns what ends the last reply and an earlier one, given all that follows each."""
        common = last[: self.shared_length(last, earlier)]
        if controls := [*self.control.finditer(common)]:
            # Some templates always end by opening another turn, which is no part of this one.
            openers = self.control.findall(re.sub(rf"(?s)^((?:{self.control.pattern})*).*", r"\1", self.opening))
            ends = controls[: next((n for n, found in enumerate(controls) if n and found[0] in openers), None)]
            return common[: ends[-1].end()], common[: ends[-1].end()]
        if common.strip():
            return common.rstrip(), common.rstrip()
        first_controls = [self.control.search(text) for text in (last, earlier)]
        last, earlier = (x.string[: x.end()] if x and not x.string[: x.start()].strip() else "" for x in first_controls)
        return last, earlier

    def _last_control(self, text: str) -> str:
        return next(reversed(self.control.findall(text)), text.strip())


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _with_json_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": call["function"] | {"arguments": arguments}}
