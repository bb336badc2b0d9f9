"""Converts messages, tool calls and tools from any known spelling to the form that chat templates take.

A ValueError says what is wrong with them.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from maxdeck.engine.data.chat import layouts
from maxdeck.engine.data.chat.fields import is_missing, nested, normalized, shown

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Each template reads one of these.
# Keys that mask the loss. They are removed before a template sees the message.
IS_LEARNED = "is_learned"
MASKED_SPANS = "masked_spans"
_OWN_KEYS = (*REASONING_KEYS, IS_LEARNED, MASKED_SPANS, "tool_calls")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


def as_boolean(value: Any, what: str) -> bool:
    """Parses true/false, yes/no or 1/0. `what` names the value in the error."""
    if (found := _BOOLEANS.get(str(value).strip().lower())) is None:
        raise ValueError(f"{what} should be true or false, or 1 or 0, not {shown(value)}. Fix it")
    return found


def parsed(value: Any, kind: Any, what: str) -> Any:
    """Returns a value of the type `kind`, parsing it if it is JSON text. `what` names the value in the error."""
    value = nested(value)
    if isinstance(value, str):
        raise ValueError(f"{what} is text that is not JSON: {shown(value)}. Fix or remove the row")
    if not isinstance(value, kind):
        raise ValueError(f"{what} should be {'an object' if kind is dict else 'a list'}, not {shown(value)}. Fix it")
    return value


def holds_messages(value: Any) -> bool:
    """Returns whether a value is a message or a list of them, perhaps as JSON text, and not other JSON."""
    value = nested(value)
    first = nested(value[0]) if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    message = _with_normalized_keys(first)
    if message.keys() >= {*layouts.EXCHANGES[0]}:  # The other spellings may be ordinary JSON in an answer.
        return True
    speaker = next((message[key] for key in layouts.SPEAKER_KEYS if key in message), "")
    has_content = not message.keys().isdisjoint((*layouts.CONTENT_KEYS, *layouts.CALL_KEYS))
    return has_content and normalized(str(speaker)) in layouts.ROLES


def holds_parts(value: Any) -> bool:
    """Returns whether a value is a list of content parts."""
    known = (*layouts.TEXT_PARTS, *layouts.REASONING_PARTS, "image", "image_url", "input_image", "audio", "video")
    return (
        isinstance(value, list) and bool(value) and all(isinstance(x, dict) and x.get("type") in known for x in value)
    )


def read_messages(value: Any, what: str = "the conversation") -> list[Message]:
    """Converts a conversation to standard messages, merging the pieces of one assistant turn."""
    given = parsed(value, (list, dict), what)
    if isinstance(given, list) and all(isinstance(each, str) and not holds_messages(each) for each in given):
        given = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(given)]  # As in LIMA.
    messages: list[Message] = []
    for each in given if isinstance(given, list) else [given]:
        for message in _read_entry(each):
            if messages and _continues(messages[-1], message):
                messages[-1] = _merged(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _with_normalized_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    return {normalized(key): value for key, value in given.items() if value is not None}


def _read_entry(given: Any) -> list[Message]:
    """Reads one entry of a conversation: a message, a question with its answer, or tools' results."""
    if isinstance(given, list) and len(given) == 2:
        given = {"user": given[0], "assistant": given[1]}
    entry = _with_normalized_keys(parsed(given, dict, "a message"))
    for question, answer in layouts.EXCHANGES if entry.keys().isdisjoint(layouts.SPEAKER_KEYS) else ():
        if question in entry and answer in entry:
            asked = entry.pop(question)
            answered = entry.pop(answer)
            return _read_message("user", {"content": asked}) + _read_message("assistant", entry | {"content": answered})
    speaker = _pop_first(entry, layouts.SPEAKER_KEYS)
    if speaker is None and entry.get("type") in (*layouts.CALL_PARTS, *layouts.RESULT_PARTS, *layouts.REASONING_PARTS):
        # An item of OpenAI's Responses API.
        speaker = "assistant"
        entry = {"content": [entry]}
    speaker = normalized(str(speaker))
    if speaker not in layouts.ROLES:
        raise ValueError(f"a message has the role {shown(speaker)}. Use system, user, assistant or tool")
    if entry.keys().isdisjoint((*layouts.CONTENT_KEYS, *layouts.CALL_KEYS, *layouts.MESSAGE_REASONING_KEYS, "refusal")):
        raise ValueError(f"a message from {speaker} has no content. Fix or remove it")
    return _read_message(speaker, entry)


def _pop_first(entry: dict[str, Any], keys: Iterable[str]) -> Any:
    """Removes and returns the first filled key's value. Other filled keys stay, to be reported as unused."""
    present = [key for key in keys if key in entry]
    for key in present:
        if entry[key] in ("", [], {}) or entry[key] != entry[key]:
            del entry[key]
    return next((entry.pop(key) for key in present if key in entry), None)


def _read_message(speaker: str, entry: dict[str, Any]) -> list[Message]:
    role = layouts.ROLES[speaker]
    content = _pop_first(entry, (*layouts.CONTENT_KEYS, "refusal"))
    calls = _pop_first(entry, layouts.CALL_KEYS)
    if speaker in layouts.CALLING_ROLES and calls is None:
        content, calls = None, content
    calls = [] if calls is None else parsed(calls, (list, dict), "tool_calls")
    calls = calls if isinstance(calls, list) else [calls]
    reasoning = [as_text(_pop_first(entry, layouts.MESSAGE_REASONING_KEYS))]
    if role == "tool" and not _holds_result_parts(content):
        content = _result_text(content)

    is_learned = is_marked_to_learn(entry)
    masked = [_masked_span(detail) for detail in parsed(_pop_first(entry, layouts.SPAN_MARKS) or [], list, "a mask")]
    text = ""
    results = []
    for kind, part in _typed_parts(content):
        if kind in layouts.REASONING_PARTS:
            reasoning.append(as_text(_pop_first(part, (kind, "text", "content", "summary"))))
        elif kind in layouts.CALL_PARTS:
            calls = [*calls, part.get(kind, part)]
        elif kind in layouts.RESULT_PARTS:
            results.append(_result(part.get(kind, part)))
        else:
            start = len(text)
            text = text + _part_text(kind, part)
            masked += [] if is_marked_to_learn(part) else [(start, len(text))]

    message: Message = {"role": role, "content": text}
    message |= {key: value for key, value in entry.items() if key not in (*message, *_OWN_KEYS)}
    if thought := "\n\n".join(filter(None, reasoning)):
        message |= dict.fromkeys(REASONING_KEYS, thought)
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    if not is_learned:
        message[IS_LEARNED] = False
    if spans := [span for span in masked if span]:
        message[MASKED_SPANS] = spans
    return results if results and not (text or calls or thought) else [*results, message]


def is_marked_to_learn(entry: dict[str, Any]) -> bool:
    """Removes the loss flags from a message or a part, and returns whether it is trained on.

    Without any flag, it is.
    """
    marks = [key for key in entry if key in layouts.TRAIN_MARKS or key in layouts.SKIP_MARKS]
    verdicts = [as_boolean(entry.pop(key), key) == (key in layouts.TRAIN_MARKS) for key in marks]
    return all(verdicts)


def _masked_span(detail: Any) -> tuple[int, int] | None:
    """Returns the range that an Axolotl mask leaves out of the loss, if any. Its `end_offset` is inclusive."""
    detail = _with_normalized_keys(parsed(detail, dict, "a mask"))
    if not all(type(detail.get(key)) is int for key in ("begin_offset", "end_offset")):
        raise ValueError(f"a mask needs a whole begin_offset and end_offset, unlike {shown(detail)}. Fix it")
    return None if is_marked_to_learn(detail) else (detail["begin_offset"], detail["end_offset"] + 1)


def _typed_parts(content: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each content part with its type. Gemini's parts have no `type`: their only key names it."""
    if content is None:
        return
    for given in content if isinstance(content, list) else [content]:
        part = _with_normalized_keys(given) if isinstance(given, dict) else {"text": given}
        untyped = next((key for key in part if key in (*layouts.CALL_PARTS, *layouts.RESULT_PARTS)), "text")
        yield "thinking" if part.get("thought") is True else str(part.get("type", untyped)), part


def _part_text(kind: str, part: dict[str, Any]) -> str:
    keys = [key for key in ("text", "content", "value", "refusal", "parts") if key in part]
    if kind not in layouts.TEXT_PARTS or not (keys or "type" in part):
        raise ValueError(
            f"expected text, but found {shown(part)}. Only text is trained on, or in SFT with use_multimodal=true "
            "media too. Fix or remove the row"
        )
    value = part[keys[0]] if keys else ""
    if isinstance(value, list | dict):
        return as_text(value)
    if isinstance(value, str):
        return value
    return "" if is_missing(value) else json.dumps(value)


def as_text(content: Any) -> str:
    """Returns the text of a string, a number or content parts."""
    if isinstance(content, str):
        return content
    return "".join(_part_text(kind, part) for kind, part in _typed_parts(content))


def _holds_result_parts(content: Any) -> bool:
    is_list = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    return is_list and any(kind in layouts.RESULT_PARTS for kind, _ in _typed_parts(content))


def _result_text(content: Any) -> str:
    if content is None or isinstance(content, str) or holds_parts(content):
        return as_text(content)
    return json.dumps(content, ensure_ascii=False)


def _result(part: Any) -> Message:
    part = _with_normalized_keys(parsed(part, dict, "a tool's result"))
    message = {"role": "tool", "content": _result_text(_pop_first(part, ("content", "output", "response")))}
    known = {"tool_call_id": _pop_first(part, ("tool_use_id", "call_id", "id")), "name": part.get("name")}
    return message | {key: value for key, value in known.items() if value}


def _read_call(given: Any) -> dict[str, Any]:
    """Reads a tool call, and parses its arguments, which OpenAI stores as JSON text."""
    call = _with_normalized_keys(parsed(given, dict, "a tool call"))
    function = _with_normalized_keys(parsed(call.get("function", call), dict, "a tool call"))
    if not function.get("name"):
        raise ValueError("a tool call has no name. Fix it")
    arguments = _pop_first(function, ("arguments", "args", "input", "parameters")) or {}
    function = {"name": str(function["name"]), "arguments": parsed(arguments, dict, "a tool call's arguments")}
    identifier = call.get("call_id") or call.get("id")
    return {"type": "function", **({"id": identifier} if identifier else {}), "function": function}


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Converts tool definitions of OpenAI, Anthropic or Gemini to the form that chat templates take."""
    tools = []
    given = parsed(value, (list, dict), "tools")
    for each in given if isinstance(given, list) else [given]:
        tool = parsed(each, dict, "a tool")
        if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):
            tools += read_tools(declared)
            continue
        function = parsed(tool.get("function", tool), dict, "a tool")
        if not function.get("name"):
            raise ValueError("a tool has no name. Fix it")
        function = {"parameters" if key == "input_schema" else key: x for key, x in function.items() if key != "type"}
        if "parameters" in function:
            function["parameters"] = nested(function["parameters"])
        tools.append({"type": "function", "function": function})
    return tools


def _continues(earlier: Message, later: Message) -> bool:
    """Returns whether two messages are one turn, whose reasoning, text and calls some formats store apart."""
    if not earlier["role"] == later["role"] == "assistant" or earlier.get(IS_LEARNED) != later.get(IS_LEARNED):
        return False
    if REASONING_KEYS[0] in later:
        return False
    is_only_reasoning = not earlier["content"] and "tool_calls" not in earlier
    return is_only_reasoning or ("tool_calls" in later and not later["content"])


def _merged(earlier: Message, later: Message) -> Message:
    merged = earlier | later | {"content": earlier["content"] or later["content"]}
    calls = [*earlier.get("tool_calls", ()), *later.get("tool_calls", ())]
    return merged | {"tool_calls": calls} if calls else merged
