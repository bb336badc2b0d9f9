"""Converts a conversation from OpenAI's format to what a chat template can write."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from maxdeck.engine.data.chat.messages import REASONING_KEYS, Message
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.reply_parser import CALL_ID_LENGTH
from maxdeck.engine.infer.chat.syntaxes import HERMES, CallSyntax
from maxdeck.engine.infer.chat.tools import Tool


def for_templates(messages: Sequence[Message]) -> list[Message]:
    """Parses the calls' arguments, shortens their ids, and gives each result the name of its tool."""
    converted = []
    names: dict[str, str] = {}
    for given in messages:
        message = dict(given)
        if reasoning := message.get(REASONING_KEYS[0]):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        if "tool_calls" in message:
            message["tool_calls"] = [*map(_parsed_call, message["tool_calls"])]
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        if "tool_call_id" in message:
            identifier = message["tool_call_id"] = _short_id(message["tool_call_id"])
            if identifier not in names:
                raise InputError("A tool message's tool_call_id is not that of any earlier call. Send that call too.")
            message["name"] = names[identifier]
        converted.append(message)
    return converted


def with_single_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Splits a message with several calls into one message for each, which is followed by its result."""
    pending: list[Message] = []
    for message in messages:
        calls = message.get("tool_calls", [])
        if len(calls) > 1:
            empty = {"role": "assistant", "content": ""}
            pending = [(empty if number else message) | {"tool_calls": [call]} for number, call in enumerate(calls)]
            continue
        if message["role"] == "tool" and pending:
            ids = [each["tool_calls"][0]["id"] for each in pending]
            yield pending.pop(ids.index(message["tool_call_id"]) if message.get("tool_call_id") in ids else 0)
        else:
            yield from pending
            pending = []
        yield message
    yield from pending


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Writes calls and results into the text of messages, for a template that has no place for them."""
    converted: list[Message] = []
    for number, message in enumerate(messages):
        if message["role"] != "tool":
            functions = (call["function"] for call in message.get("tool_calls", ()))
            calls = [_written(HERMES, each["name"], _json(each["arguments"])) for each in functions]
            text = "\n".join(filter(None, [message["content"], *calls]))
            converted.append({key: x for key, x in message.items() if key != "tool_calls"} | {"content": text})
            continue
        text = f"<tool_response>\n{message['content']}\n</tool_response>"
        if number and messages[number - 1]["role"] == "tool":  # Many templates need the roles to alternate.
            text = f"{converted.pop()['content']}\n{text}"
        converted.append({"role": "user", "content": text})
    return converted


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[Tool], syntax: CallSyntax, *, takes_system: bool
) -> list[Message]:
    """Describes the tools in the system message, or else in the first one, for a template that does not list them."""
    example = syntax.opening + _written(syntax, "NAME", '{"PARAMETER": "VALUE"}') + syntax.closing
    listed = "\n".join(_json(tool.definition()["function"]) for tool in tools)
    text = f"You have these tools:\n{listed}\n\nTo call one, write:\n{example}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _written(syntax: CallSyntax, name: str, arguments: str) -> str:
    return syntax.head.replace("{name}", name) + arguments + syntax.tail


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parsed_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    try:
        arguments = from_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, TypeError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError('The arguments of a tool call should be the text of a JSON object, such as "{}".')
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": _short_id(call["id"]), "type": "function", "function": function}


def _short_id(identifier: str) -> str:
    if len(identifier) == CALL_ID_LENGTH and identifier.isascii() and identifier.isalnum():
        return identifier
    return hashlib.sha256(identifier.encode()).hexdigest()[:CALL_ID_LENGTH]
