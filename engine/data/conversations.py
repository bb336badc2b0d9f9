"""A row of chat data, in any of the usual layouts, as the messages that a chat template takes.

A ValueError says what is wrong with the row.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from maxdeck.engine.errors import some

Message = dict[str, Any]
# One column is a list of messages, two are a prompt and its answer, and three have the prompt in two parts.
_LAYOUTS = (
    *(("messages",), ("conversations",), ("conversation",), ("instruction", "input", "output")),
    *(("prompt", "completion"), ("prompt", "response"), ("instruction", "response")),
    ("question", "answer"),
)
_EXTRAS = ("system", "history", "tools", "chat_template_kwargs")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking")  # Each template reads one of these.


class Conversation(NamedTuple):
    messages: list[Message]
    learned: list[int]  # The places of the assistant's messages that are trained on.
    options: dict[str, Any]  # The template's other variables, such as tools.


def columns_to_read(named: Sequence[str]) -> set[str]:
    return {*_EXTRAS, *(named or (name for layout in _LAYOUTS for name in layout))}


def read_conversation(
    row: Mapping[str, Any], named: Sequence[str] = (), tell: Callable[[str], None] = lambda _: None
) -> Conversation:
    """Without `named` columns, the layout is told by the row's own. `tell` hears of what is left out."""
    *asked, answer = (row.get(name, "") for name in _layout(row, named))
    if len(asked) == 2:
        asked = ["\n\n".join(filter(None, map(_text, asked)))]
    if asked and _is_list_of_texts(answer):  # Each is a right answer, as in ChartQA.
        if any(other != answer[0] for other in answer):
            tell("Some rows list several answers. The first of each is trained on.")
        answer = answer[0]
    before = [*_history(row.get("history")), *(_messages(asked[0], "user") if asked else [])]
    after = _messages(answer, "assistant" if asked else None)
    if row.get("system") and all(message["role"] != "system" for message in before + after):
        before.insert(0, {"role": "system", "content": _text(row["system"])})
    weights = [message.pop("weight", 1) for message in before + after]
    if unknown := [weight for weight in weights if weight not in (0, 1)]:
        raise ValueError(f"a message's weight is 0 or 1, not {_shown(unknown[0])}. Mend it")
    replies = [n for n, message in enumerate(after, len(before)) if message["role"] == "assistant" and weights[n]]
    options = dict(_parsed(row.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs"))
    if tools := _parsed(row.get("tools") or [], list, "tools"):
        options["tools"] = [_as_function(tool, "a tool") for tool in tools]
    return Conversation(before + after, replies, options)


def _layout(row: Mapping[str, Any], named: Sequence[str]) -> Sequence[str]:
    present = [name for name, value in row.items() if value is not None]
    for layout in [named] if named else _LAYOUTS:
        if {*layout[::2], layout[-1]} <= {*present}:  # The middle one of three may be absent.
            return layout
    wanted = " and ".join(named) or "messages, conversations, prompt and completion, or instruction and output"
    raise ValueError(
        f"expected the fields {wanted}, but found {some(present) or 'none of them'}. Mend the row, or in "
        "train_data_columns name one field of messages, or two for the prompt and its answer"
    )


def _history(pairs: Any) -> list[Message]:
    """Alpaca's earlier turns."""
    pairs = _parsed(pairs or [], list, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("history should be a list of [prompt, answer] pairs. Mend or rename it")
    return [{"role": ("user", "assistant")[n], "content": _text(text)} for pair in pairs for n, text in enumerate(pair)]


def _messages(value: Any, speaker: str | None) -> list[Message]:
    if speaker and (not isinstance(value, list | dict) or (value and _is_parts(value))):
        return [{"role": speaker, "content": _text(value)}]
    return [*map(_message, [value] if isinstance(value, dict) else _parsed(value, list, "the conversation"))]


def _message(given: Any) -> Message:
    message = {name: x for name, x in _parsed(given, dict, "a message").items() if x is not None}
    speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"a message has the role {_shown(speaker)}. Use system, user, assistant or tool")
    reasoning = next(filter(None, [message.pop(name, None) for name in _REASONING]), None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if not (calls or reasoning or message.keys() & {"content", "value"}):
        raise ValueError(f"a message from {speaker} has no content. Mend or remove it")
    content = message.pop("content", message.pop("value", ""))
    if speaker == "function_call":
        content, calls = "", content
    if _ROLES[speaker] == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if calls := calls and _parsed(calls, (list, dict), "tool_calls"):
        message["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    message |= dict.fromkeys(_REASONING, _text(reasoning)) if reasoning else {}
    return {"role": _ROLES[speaker], "content": _text(content), **message}


def _call(given: Any) -> dict[str, Any]:
    """OpenAI stores the arguments as JSON text, and templates take them parsed."""
    call = _as_function(given, "a tool call")
    arguments = _parsed(call["function"].get("arguments") or {}, dict, "a tool call's arguments")
    return {"type": "function"} | call | {"function": call["function"] | {"arguments": arguments}}


def _as_function(given: Any, what: str) -> dict[str, Any]:
    tool = _parsed(given, dict, what)
    tool = tool if "function" in tool else {"type": "function", "function": tool}
    if not isinstance(tool["function"], dict) or not tool["function"].get("name"):
        raise ValueError(f"{what} has no name. Mend it")
    return tool


def as_messages(value: Any) -> Any:
    """Tables often hold the messages as JSON text. Any other value stays as it is."""
    with suppress(ValueError, RecursionError, TypeError, LookupError, AttributeError):
        if (messages := json.loads(value, strict=False))[0].keys() & {"role", "from"}:
            return messages
    return value


def _is_list_of_texts(value: Any) -> bool:
    if not isinstance(value, list) or not value or not all(type(each) in (str, int, float) for each in value):
        return False
    return isinstance(as_messages(f"[{value[0]}]"), str)  # Or each is a message, as JSON text.


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in content)


def _text(content: Any) -> str:
    if _is_parts(content):
        return "".join(_text(part.get("text")) for part in content)
    if content is None or type(content) in (str, int, float):
        return "" if content is None else str(content)
    raise ValueError(
        f"expected text, but found {_shown(content)}. Only text is trained on, or in SFT with use_multimodal=true "
        "media too. Mend or remove the row"
    )


def _parsed(value: Any, kind: Any, what: str) -> Any:
    """Tables often hold nested data as JSON text."""
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is text that is not JSON: {_shown(value)}. Mend or remove the row") from None
    if not isinstance(value, kind):
        raise ValueError(f"{what} should be {'an object' if kind is dict else 'a list'}, not {_shown(value)}. Mend it")
    return value


def _shown(value: Any) -> str:
    return repr(value)[:40]
