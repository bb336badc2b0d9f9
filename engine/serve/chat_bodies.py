"""Validates the body of a chat request, with its messages, tools and response format."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from maxdeck.engine.data.chat.attachments import Attachment, with_parts_marked, with_spare_marked
from maxdeck.engine.data.media.placeholders import MediaReader
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.chat_format import ChatOptions
from maxdeck.engine.infer.chat.tools import FunctionTool, FunctionTools, Tool, checked_tools
from maxdeck.engine.infer.prompts import as_bad_input
from maxdeck.engine.serve.request_bodies import Body, Count, PreparedRequest, ServedModel, TopCount


class CalledFunction(BaseModel):
    """Holds the name and the arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] = ""


class EarlierCall(BaseModel):
    """Holds an entry of a message's `tool_calls`."""

    id: str = ""
    function: CalledFunction


class ChatMessage(BaseModel):
    """Holds one message of a chat request."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None

    def for_template(self, reader: MediaReader, found: list[Attachment]) -> dict[str, Any]:
        """Returns the message with its content as text, and adds its media to `found`. Media must be inline."""
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise InputError(f"A {self.role} message needs content, and cannot have tool_calls.")
        parts = self.content if isinstance(self.content, list) else [{"type": "text", "text": self.content or ""}]
        between = "\n" if all(part.get("type") == "text" for part in parts) else ""
        parts = with_parts_marked(parts, found, reader.config, None) if reader.towers else parts
        if any(part.get("type") != "text" or not isinstance(part.get("text"), str) for part in parts):
            raise InputError(
                'A message may hold only text, as a string or as parts of the type "text", and inline media if the '
                "model is served with use_multimodal=true."
            )
        role = "system" if self.role == "developer" else self.role
        text = between.join(part["text"] for part in parts)
        optional = self.model_dump(include={"name", "tool_calls", "tool_call_id"})
        optional["reasoning_content"] = self.reasoning_content or self.reasoning
        return {"role": role, "content": text} | {key: value for key, value in optional.items() if value}


class ChatCompletion(Body):
    """Holds a request to /v1/chat/completions."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: FunctionTools = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def wants_logprobs(self) -> bool:
        """Returns whether the response includes log-probabilities."""
        return self.logprobs

    def prepare(self, model: ServedModel) -> PreparedRequest:
        """Applies the chat template, and makes `n` decoder requests. By default they may fill the context."""
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        defined = checked_tools(self.tools)
        tools = [] if self.tool_choice == "none" else defined
        forced = self._forced(tools)
        is_parallel = self.parallel_tool_calls and isinstance(self.tool_choice, str)
        options = ChatOptions(tools, bool(forced), is_parallel, self.reasoning_effort, self.chat_template_kwargs)
        reader = model.chat.reader
        with as_bad_input():
            found = list[Attachment]()
            messages = [message.for_template(reader, found) for message in self.messages]
            messages = with_spare_marked(messages, found, [], reader.config) if reader.towers else messages
            prompt, stop_ids, form = model.chat.turn(messages, options, reader.prepared(found, model.context))
        limits = (self.max_completion_tokens, self.max_tokens, max(1, model.context - len(prompt.ids)))
        new = next(limit for limit in limits if limit is not None)
        requests = self._choices(model, prompt.ids, new, stop_ids, prompt.stop_strings, media=prompt.media)
        schema = self.response_format.answer_schema()
        is_constrained = schema is not None or forced or any(tool.is_strict for tool in tools)
        grammar = self._grammar(model, form, stop_ids, forced) if is_constrained else None
        requests = [replace(request, top_logprobs=self.top_logprobs, grammar=grammar) for request in requests]
        return PreparedRequest(requests, form, grammar)

    def _forced(self, tools: list[Tool]) -> list[Tool]:
        """Returns the tools of which the reply has to call one."""
        choice = self.tool_choice
        if choice in ("none", "auto"):
            return []
        forced = [tool for tool in tools if isinstance(choice, str) or tool.name == choice.function.name]
        if not forced:
            name = "a tool" if isinstance(choice, str) else choice.function.name
            raise InputError(f"tool_choice asks for {name}, which tools does not have. Add it.")
        return forced
