"""Finds a chat template's syntaxes by probing it, and builds prompts with tools and template options."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from maxdeck.engine.data.chat.messages import REASONING_KEYS, Message
from maxdeck.engine.data.chat.template_form import TemplateForm
from maxdeck.engine.data.media.placeholders import MediaReader, PreparedMedia
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat import history
from maxdeck.engine.infer.chat.reply_parser import CALL_ID_LENGTH, CONTEXT_TOKENS, ReplyFormat, ReplyParser
from maxdeck.engine.infer.chat.syntaxes import (
    CALL_SYNTAXES,
    CHANNELS,
    HERMES,
    REASONING_SYNTAXES,
    THINK_TAGS,
    CallSyntax,
    ReasoningSyntax,
    ToolCall,
)
from maxdeck.engine.infer.chat.tools import Tool
from maxdeck.engine.infer.prompts import Prompt, as_bad_input, media_chat_prompt

_QUESTION = {"role": "user", "content": "zqQUESTIONqz"}
_TOOL = Tool("zqTOOLqz", "Probes.", {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}})
_CALL = ToolCall(_TOOL.name, {"x": "y"})
_THINKING_SWITCH = re.compile(r"\benable_thinking\b|(?<=not )thinking(?= is defined)")


@dataclass(frozen=True)
class ChatOptions:
    """Holds what a turn asks for besides its messages."""

    tools: Sequence[Tool] = ()
    needs_call: bool = False
    is_parallel: bool = True
    reasoning_effort: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)


class ChatTurn(NamedTuple):
    """Holds a turn's prompt, the tokens that end its reply, and how to read that reply."""

    prompt: Prompt
    stop_ids: list[int]
    reply_format: ReplyFormat


class ChatFormat:
    """Builds one model's chat prompts. It probes the template when it first needs to."""

    def __init__(self, reader: MediaReader, turn_end_ids: Collection[int]) -> None:
        self.reader = reader
        self._turn_end_ids = turn_end_ids
        tokenizer = reader.tokenizer
        is_templated = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_chat_template
        self._templated = cast(Any, tokenizer if is_templated else None)
        self._source = str(self._templated.inner.chat_template) if is_templated else ""
        self._reasoning = next((syntax for key, syntax in REASONING_SYNTAXES.items() if key in self._source), None)

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """Returns the syntax in which the model was taught to call tools, if it is a known one."""
        if self._written_syntax:
            return self._written_syntax
        # Some templates tell the model how to call, and expect earlier calls as text.
        return HERMES if self._tool_prompt and '<tool_call>\n{"name"' in self._tool_prompt else None

    def turn(self, messages: Sequence[Message], options: ChatOptions, media: Sequence[PreparedMedia] = ()) -> ChatTurn:
        """Returns the turn that answers messages in OpenAI's format, whose contents are strings."""
        calls = self.syntax_for(options)
        variables = self._variables(options) | {"add_generation_prompt": True}
        messages = self._writable(history.for_templates(messages))
        if calls and self.call_syntax and self._tool_prompt:
            variables["tools"] = [tool.definition() for tool in options.tools]
        elif calls:
            system = {"role": "system", "content": _TOOL.name}
            takes_system = not self._templated or _TOOL.name in self._probe([system, _QUESTION])
            messages = history.with_tools_as_text(messages, options.tools, calls, takes_system=takes_system)
        prompt = media_chat_prompt(self.reader, messages, media, partial(self._render, variables))
        stop_ids = {*self._turn_end_ids}
        if calls and calls.turn_end in self._added_ids:
            stop_ids.add(self._added_ids[calls.turn_end])
        return ChatTurn(prompt, sorted(stop_ids), self._reply_format(prompt.ids, calls, options))

    def syntax_for(self, options: ChatOptions) -> CallSyntax | None:
        """Returns the syntax of a turn's calls, if it has tools. Refuses tools that the model could not call."""
        if not options.tools:
            return None
        if not self.call_syntax and not options.needs_call:
            cause = "writes tool calls in an unknown syntax" if self._tool_prompt else "takes no tools"
            raise InputError(
                f"This model's chat template {cause}. Remove the tools, or use another model or chat_template_path. "
                'A server can also force a call, if tool_choice is "required" or names a tool.'
            )
        return self.call_syntax or HERMES

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        given = dict(options.template_variables)
        if given and not self._templated:
            raise InputError("This model has no chat template, so it takes no chat_template_kwargs. Remove them.")
        if given:
            # These would reach transformers instead of the template, and one of them replaces the template.
            own = {*inspect.signature(self._templated.inner.apply_chat_template).parameters} - {"documents"}
            if taken := sorted(given.keys() & {*own, "messages", "conversations", "self"}):
                raise InputError(f"chat_template_kwargs cannot set {taken[0]}. Remove it.")
        if not (effort := options.reasoning_effort):
            return given
        variables: dict[str, Any] = dict.fromkeys(_THINKING_SWITCH.findall(self._source), effort != "none")
        if "reasoning_effort" in self._source and not (variables and effort == "none"):
            variables["reasoning_effort"] = effort
        if not variables and (self._reasoning or effort != "none"):
            raise InputError("This model's chat template has no setting for reasoning_effort. Remove it.")
        return variables | given

    def _writable(self, messages: list[Message]) -> list[Message]:
        if not any("tool_calls" in message for message in messages):
            return messages
        if not self._written_syntax:
            return history.with_calls_as_text(messages)
        if self._reasoning is CHANNELS:  # Its template refuses a call that has both text and reasoning.
            messages = [x | {"content": ""} if x.keys() >= {"tool_calls", *REASONING_KEYS} else x for x in messages]
        return messages if self._written_syntax.is_parallel else [*history.with_single_calls(messages)]

    def _render(self, variables: Mapping[str, Any], messages: Sequence[Any]) -> str:
        with as_bad_input():
            if self._form:
                return self._form.render(messages, variables)
            return self._templated.render(messages, **variables)

    def _reply_format(self, prompt: Sequence[int], calls: CallSyntax | None, options: ChatOptions) -> ReplyFormat:
        # SFT keeps reasoning within think tags even if the template knows nothing of them.
        reasoning = self._reasoning or THINK_TAGS
        tools = {tool.name: tool for tool in options.tools}
        form = ReplyFormat(
            reasoning, "unexpected", calls, tools, options.is_parallel, self._hidden_ids(reasoning, calls)
        )
        ending = self.reader.tokenizer.decode(prompt[-CONTEXT_TOKENS:], keep_special=True).rstrip()
        if ending.endswith(reasoning.opening):
            return replace(form, thinking="begun")
        return (
            replace(form, thinking="expected") if self._reasoning and not ending.endswith(reasoning.closing) else form
        )

    def _hidden_ids(self, reasoning: ReasoningSyntax, calls: CallSyntax | None) -> set[int] | None:
        markers = " ".join((*reasoning.markers, calls.markers if calls else ""))
        special = {token.content: number for number, token in self._added_tokens.items() if token.special}
        hidden = {number for text, number in special.items() if text not in markers}
        return hidden if len(hidden) < len(special) else None

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        tokenizer = self.reader.tokenizer
        return tokenizer.inner.added_tokens_decoder if isinstance(tokenizer, HuggingFaceTokenizer) else {}

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token.content: number for number, token in self._added_tokens.items()}

    @cached_property
    def _form(self) -> TemplateForm | None:
        with suppress(ValueError):  # A template that cannot write answers may still write prompts.
            return TemplateForm(self._templated) if self._templated else None
        return None

    def _probe(self, messages: Sequence[Message], **variables: Any) -> str:
        return self._form.render_or_empty(messages, variables) if self._form else ""

    @cached_property
    def _tool_prompt(self) -> str:
        """Returns a prompt that lists a tool, or nothing if the template does not list tools."""
        text = self._probe([_QUESTION], tools=[_TOOL.definition()], add_generation_prompt=True)
        return text if _TOOL.name in text else ""

    @cached_property
    def _written_syntax(self) -> CallSyntax | None:
        """Returns the first syntax that reads back a call as the template writes it, with all of its tags."""
        call = {"id": "a" * CALL_ID_LENGTH, "type": "function", "function": _CALL._asdict()}
        messages: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        text = self._probe(messages, tools=[_TOOL.definition()]).rpartition(_QUESTION["content"])[2]
        for syntax in CALL_SYNTAXES:
            parser = ReplyParser(ReplyFormat(calls=syntax, tools={_TOOL.name: _TOOL}))
            is_bare = "{" in syntax.triggers  # Such a call must follow the turn's header directly.
            parser.add(text.partition("\n\n")[2] if is_bare else text, is_last=True)
            if parser.calls == [_CALL] and all(wrapper in text for wrapper in syntax.wrappers):
                return syntax
        return None
