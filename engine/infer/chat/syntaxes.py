"""Lists the syntaxes in which model families write their tool calls and their reasoning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from maxdeck.engine.data.chat.markers import THINK_CLOSE, THINK_OPEN
from maxdeck.engine.infer.chat.arguments import (
    ArgumentFormat,
    GemmaArguments,
    JsonArguments,
    TaggedArguments,
    expect,
    loose_pattern,
    read_json_value,
)
from maxdeck.engine.infer.chat.tools import Tool


class ToolCall(NamedTuple):
    """Holds a call that the model made."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallSyntax:
    """Describes how calls are written: `opening`, each call's `head`, arguments and `tail`, and then `closing`."""

    name: str
    triggers: tuple[str, ...]  # A call begins with one of these.
    head: str  # It has the tool's {name}.
    tail: str = ""
    arguments: ArgumentFormat = field(default_factory=JsonArguments)
    opening: str = ""
    optional_space: str = ""  # What only some models write after the tag that begins their calls.
    separator: str = ""
    closing: str = ""
    head_pattern: str = ""  # The regular expression of a head that models write in several ways.
    other_markers: str = ""  # The tags that only `head_pattern` has.
    turn_end: str = ""  # A token that ends a turn with calls, in place of the usual one.
    is_parallel: bool = True
    follows_text: bool = True

    @cached_property
    def markers(self) -> str:
        """Returns a text with all the tags that the syntax uses."""
        written = (self.opening, self.head, self.arguments.markers, self.tail, self.closing, self.other_markers)
        return " ".join((*self.triggers, *written))

    @property
    def wrappers(self) -> tuple[str, ...]:
        """Returns the tags that stand around calls, and that `read` leaves unread."""
        return tuple(filter(None, (self.opening.strip(), self.closing.strip())))

    def read(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[ToolCall], int]:
        """Returns the calls that a text begins with, and their length. Raises a ValueError if none is complete."""
        head = expect(self.head_pattern or loose_pattern(self.head), text, 0)
        tool = tools.get(head["name"])
        arguments, end = self.arguments.read(text, head.end(), tool.parameters if tool else {})
        return [_call(head["name"], arguments)], expect(loose_pattern(self.tail), text, end).end()


@dataclass(frozen=True)
class JsonCallSyntax(CallSyntax):
    """Describes calls whose name and arguments are one JSON object, in any order, or a list of such objects."""

    @property
    def wrappers(self) -> tuple[str, ...]:
        """Returns the closing tag, which models sometimes leave out."""
        return tuple(filter(None, [self.tail.removeprefix("}").strip()]))

    def read(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[ToolCall], int]:
        """Reads the JSON after the trigger. Without a tag, only the name of a tool tells a call from an answer."""
        tag = next(trigger for trigger in self.triggers if text.startswith(trigger)).removeprefix("{")
        value, end = read_json_value(text, len(tag))
        calls = []
        for each in value if isinstance(value, list) and value else [value]:
            fields = each if isinstance(each, dict) else {}
            calls.append(_call(fields.get("name"), fields.get("arguments", fields.get("parameters", {} if tag else 0))))
        if not tag and calls[0].name not in tools:
            raise ValueError("the JSON is no call")
        return calls, end


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = read_json_value(arguments, 0)[0]
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call has a name and an object of arguments")
    return ToolCall(name, arguments)


def _dsml(block: str, space: str = "") -> CallSyntax:
    """Returns one version of DeepSeek's markup, whose calls stand within the tag `block`."""
    tag = f"｜DSML｜{space}"
    return CallSyntax(
        "DeepSeek DSML",
        (f"<{tag}invoke",),
        f'\n<{tag}invoke name="{{name}}">',
        f"\n</{tag}invoke>",
        TaggedArguments(f'\n<{tag}parameter name="{{key}}" string="{{flag}}">', f"</{tag}parameter>"),
        opening=f"<{tag}{block}>",
        closing=f"\n</{tag}{block}>",
    )


def _deepseek(name: str, head: str, tail: str, separator: str) -> CallSyntax:
    begin = "<｜tool▁call▁begin｜>"
    around: dict[str, Any] = {"opening": "<｜tool▁calls▁begin｜>", "closing": "<｜tool▁calls▁end｜>"}
    return CallSyntax(name, (begin,), begin + head, f"{tail}<｜tool▁call▁end｜>", separator=separator, **around)


_NAME = r"(?P<name>[\w.:-]+)"
_JSON_HEAD = '{"name": "{name}", "arguments": '
HERMES = JsonCallSyntax("Hermes", ("<tool_call>",), f"<tool_call>\n{_JSON_HEAD}", "}\n</tool_call>", separator="\n")
# A template's syntax is the first of these that reads back what the template writes.
CALL_SYNTAXES = (
    HERMES,
    CallSyntax(
        "Qwen XML",
        ("<tool_call>",),
        "<tool_call>\n<function={name}>",
        "\n</function>\n</tool_call>",
        TaggedArguments("\n<parameter={key}>", "</parameter>", padding="\n"),
        separator="\n",
    ),
    CallSyntax(
        "GLM",
        ("<tool_call>",),
        "<tool_call>{name}",
        "</tool_call>",
        TaggedArguments("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"),
        turn_end="<|observation|>",
    ),
    JsonCallSyntax(
        "Mistral list",
        ("[TOOL_CALLS]",),
        _JSON_HEAD,
        "}",
        opening="[TOOL_CALLS][",
        optional_space=" ",
        separator=", ",
        closing="]",
    ),
    CallSyntax(
        "Mistral",
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS]{name}[ARGS]",
        head_pattern=rf"\[TOOL_CALLS]\s*{_NAME}(?:\[CALL_ID]\w*)?\[ARGS]",
        other_markers="[CALL_ID]",
    ),
    CallSyntax(
        "Gemma",
        ("<|tool_call>",),
        "<|tool_call>call:{name}",
        "<tool_call|>",
        GemmaArguments(),
        turn_end="<|tool_response>",
    ),
    CallSyntax(
        "Harmony",
        (" to=functions.", "<|channel|>commentary to=", "<|channel|>analysis to="),
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        head_pattern=rf"(?:<\|channel\|>\w+)? to=(?:functions\.)?{_NAME}.{{0,80}}?{re.escape('<|message|>')}",
        turn_end="<|call|>",
        is_parallel=False,
        follows_text=False,
    ),
    _deepseek("DeepSeek V3", "function<｜tool▁sep｜>{name}\n```json\n", "\n```", "\n"),
    _deepseek("DeepSeek V3.1", "{name}<｜tool▁sep｜>", "", ""),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    _dsml("calls", " "),
    JsonCallSyntax("plain", ("<call>",), f"<call>{_JSON_HEAD}", "}</call>", separator=" "),
    JsonCallSyntax(
        "Llama",
        ("<|python_tag|>", "{"),
        '{"name": "{name}", "parameters": ',
        "}",
        turn_end="<|eom_id|>",
        is_parallel=False,
        follows_text=False,
    ),
)


class ReasoningSyntax(NamedTuple):
    """Describes how reasoning is set apart from the answer."""

    opening: str
    closing: str
    next_message: str = ""  # What follows `closing` if the answer is a message of its own.
    answer_opening: str = ""
    wrappers: tuple[str, ...] = ()  # Any other tags that are no part of the answer.

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns all the tags that the syntax uses."""
        return tuple(filter(None, (self.opening, self.closing, self.next_message, self.answer_opening, *self.wrappers)))


THINK_TAGS = ReasoningSyntax(THINK_OPEN, THINK_CLOSE)
CHANNELS = ReasoningSyntax(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|start|>assistant",
    "<|channel|>final<|message|>",
    ("<|end|>", "<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
)
# A template's syntax is the first of these whose key is in its source.
REASONING_SYNTAXES = {
    "<|channel|>analysis": CHANNELS,
    "<|channel>thought": ReasoningSyntax("<|channel>thought", "<channel|>"),
    "[THINK]": ReasoningSyntax("[THINK]", "[/THINK]"),
    "think>": THINK_TAGS,
}
