"""Defines the ways in which models write a tool call's arguments: as JSON, within tags, or in Gemma's notation.

Each format reads arguments from a text, and writes the grammar for a tool's arguments. Reading raises a ValueError if
the text is incomplete or malformed.
"""

import ast
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from maxdeck.engine.infer.chat.lark import LarkWriter
from maxdeck.engine.infer.chat.schemas import Schema, properties, required, standalone, type_of, variants
from maxdeck.engine.infer.chat.tools import Tool

_SPACE = re.compile(r"\s*")
_BEYOND_PLAIN_GRAMMARS = {
    *("pattern", "format", "allOf", "not", "if", "prefixItems", "uniqueItems", "contains", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}


class ArgumentFormat(Protocol):
    """Reads and constrains one way of writing arguments."""

    @property
    def markers(self) -> str:
        """Returns a text with all the tags that the format uses."""

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        """Returns the arguments that begin at `start`, and where they end."""

    def grammar(self, lark: LarkWriter, tool: Tool) -> str:
        """Returns an expression that matches a tool's arguments."""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has only finite numbers")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def read_json_value(text: str, start: int) -> tuple[Any, int]:
    """Returns the JSON value that follows `start` and any whitespace, and where it ends."""
    return _DECODER.raw_decode(text, expect(_SPACE, text, start).end())


def expect(pattern: str | re.Pattern[str], text: str, start: int) -> re.Match[str]:
    """Matches a regular expression at `start`, or raises a ValueError."""
    if not (found := re.compile(pattern).match(text, start)):
        raise ValueError("the call is incomplete or malformed")
    return found


def loose_pattern(written: str) -> str:
    """Returns a regular expression for a text, with any whitespace around its tags, and groups for its {fields}."""
    pieces = (piece for piece in re.split(r"\s+|(\{\w+\})|(?<=>)(?=<)", written) if piece)
    fields = {
        "{name}": r"(?P<name>[^\s<>\[\]{}\"]+)",
        "{key}": r"(?P<key>[^<>\"\n]+)",
        "{flag}": "(?P<flag>true|false)",
    }
    return "".join(r"\s*" + fields.get(piece, re.escape(piece)) for piece in pieces)


class JsonArguments:
    """Handles arguments that are one JSON object."""

    markers = ""

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        """Reads the object."""
        return read_json_value(text, start)

    def grammar(self, lark: LarkWriter, tool: Tool) -> str:
        """Matches the tool's schema."""
        return lark.json(tool.parameters, is_strict=tool.is_strict)


@dataclass(frozen=True)
class TaggedArguments:
    """Handles arguments that each stand within tags, where strings are bare and other values are JSON."""

    opening: str  # It has a {key}, and perhaps a {flag} that says whether the value is a string.
    closing: str
    padding: str = ""  # What stands on both sides of a value, without being part of it.

    @property
    def markers(self) -> str:
        """Returns the tags."""
        return self.opening + self.closing

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        """Reads as many arguments as follow. The schema decides whether a value such as 12 is a string."""
        arguments = {}
        pattern = re.compile(f"{loose_pattern(self.opening)}(?P<value>.*?){re.escape(self.closing)}", re.DOTALL)
        while found := pattern.match(text, start):
            value = found["value"].removeprefix(self.padding).removesuffix(self.padding)
            by_flag = {"true": {"type": "string"}, "false": {}}.get(found.groupdict().get("flag", ""))
            declared = properties(schema).get(found["key"], {}) if by_flag is None else by_flag
            arguments[found["key"]] = _typed(value, {each["type"] for each in variants(declared, schema)})
            start = found.end()
        return arguments, start

    def grammar(self, lark: LarkWriter, tool: Tool) -> str:
        """Matches the declared arguments, in the schema's order."""
        _require_plain(tool.parameters, tool)
        members = []
        for key, schema in properties(tool.parameters).items():
            member = lark.either(self._member(lark, key, each, tool) for each in self._options(schema, tool))
            members.append(member if key in required(tool.parameters) else f"{member}?")
        if not required(tool.parameters):
            members.append(r'"\n"?')  # DeepSeek writes an empty line in place of no arguments.
        return " ".join(members)

    def _options(self, schema: Any, tool: Tool) -> list[Schema]:
        options = list(variants(schema, tool.parameters))
        free = [each for each in options if each["type"] == "string" and "const" not in each]
        # Free text covers the other values too, and the lexer could not tell them from it.
        return free[:1] if free and "{flag}" not in self.opening else options

    def _member(self, lark: LarkWriter, key: str, schema: Schema, tool: Tool) -> str:
        is_string = schema["type"] == "string"
        opening = lark.literal(self.opening.format(key=key, flag=json.dumps(is_string)) + self.padding)
        closing = self.padding + self.closing
        if is_string:
            return f"{opening} {_bare_string(lark, schema, closing, tool)}"
        value = lark.json(standalone(schema, tool.parameters), is_strict=tool.is_strict)
        return f"{opening} {value} {lark.literal(closing)}"


class GemmaArguments:
    """Handles Gemma 4's notation, which is like JSON with bare keys and with a token in place of quotes."""

    markers = _QUOTE = '<|"|>'
    _STRING = rf"(?s)\s*{re.escape(_QUOTE)}(.*?){re.escape(_QUOTE)}"
    _KEY = rf"(?s)\s*(?:{re.escape(_QUOTE)}(.*?){re.escape(_QUOTE)}|([^:{{}}]+?))\s*:"

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        """Reads one value of any type."""
        opening = expect(r"\s*([{\[]|<\||)", text, start)
        if opening[1] == "<|":
            string = expect(self._STRING, text, start)
            return string[1], string.end()
        if not opening[1]:
            word = expect(r"\s*([^,\]}<]+)", text, start)
            return _typed(word[1].strip(), {"number", "boolean", "null"}), word.end()
        is_object = opening[1] == "{"
        closing = re.compile(r"\s*}" if is_object else r"\s*]")
        items: dict[Any, Any] = {}
        position = opening.end()
        while not (end := closing.match(text, position)):
            position = expect(r"\s*,", text, position).end() if items else position
            key = expect(self._KEY, text, position) if is_object else None
            value, position = self.read(text, key.end() if key else position, schema)
            items[(key[2] or key[1]) if key else len(items)] = value
        return items if is_object else [*items.values()], end.end()

    def grammar(self, lark: LarkWriter, tool: Tool) -> str:
        """Matches the tool's schema."""
        return self._value(lark, tool.parameters, tool)

    def _value(self, lark: LarkWriter, schema: Any, tool: Tool) -> str:
        def body() -> str:
            return lark.either(self._variant(lark, each, tool) for each in variants(schema, tool.parameters))

        return lark.recursive_rule(json.dumps([tool.name, schema]), body)

    def _variant(self, lark: LarkWriter, schema: Schema, tool: Tool) -> str:
        if schema["type"] == "string":
            return f"{lark.literal(self._QUOTE)} {_bare_string(lark, schema, self._QUOTE, tool)}"
        if schema["type"] not in ("array", "object"):
            return lark.json(schema, is_strict=tool.is_strict)
        _require_plain(schema, tool)
        if schema["type"] == "object":
            return f'"{{" {self._members(lark, schema, tool)} "}}"'
        item = self._value(lark, schema.get("items", {}), tool)
        fewest, most = _bounds(schema, "Items")
        more = "" if most == 1 else f'("," {item}){{{max(0, fewest - 1)},{most - 1 if most else ""}}}'
        return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _members(self, lark: LarkWriter, schema: Schema, tool: Tool) -> str:
        others = schema.get("additionalProperties", True)
        if not properties(schema) and others is not False:
            member = f'/[A-Za-z_][A-Za-z0-9_]*/ ":" {self._value(lark, others, tool)}'
            return f'({member} ("," {member})*)?'
        # The template sorts the keys. From the last, `first` has no comma before its first member and `later` has.
        first = later = ""
        for key, part in sorted(properties(schema).items(), key=lambda item: item[0].lower(), reverse=True):
            member = f"{lark.literal(key + ':')} {self._value(lark, part, tool)}"
            is_required = key in required(schema)
            first = lark.either([f"{member} {later}", *([] if is_required else [first])])
            later = lark.rule(f'("," {member}){"" if is_required else "?"} {later}')
        return first


def _typed(text: str, kinds: set[str]) -> Any:
    """Returns the value that a bare text spells if it has one of these types, and otherwise the text."""
    kinds = kinds | {"integer"} if "number" in kinds else kinds
    if kinds <= {"string"}:
        return text
    for read in (_DECODER.decode, _python_value):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            value = read(text.strip())
            if not isinstance(value, str) and (type_of(value) in kinds or "string" not in kinds):
                return value
    return text


def _python_value(text: str) -> Any:
    """Reads True, None and the like, which some templates write and so their models do."""
    return _DECODER.decode(json.dumps(ast.literal_eval(text)))


def _bare_string(lark: LarkWriter, schema: Schema, closing: str, tool: Tool) -> str:
    if "const" in schema:
        return lark.literal(schema["const"] + closing)
    _require_plain(schema, tool)
    fewest, most = _bounds(schema, "Length")
    sized = f"/(?s:.{{{fewest},{'' if most is None else most}}})/"
    return lark.until(closing, lark.without(sized, closing.strip()))


def _bounds(schema: Schema, what: str) -> tuple[int, int | None]:
    fewest = schema.get(f"min{what}", 0)
    most = schema.get(f"max{what}")
    if type(fewest) is not int or type(most) not in (int, type(None)):
        raise ValueError(f"min{what} and max{what} should be whole numbers")
    return fewest, most


def _require_plain(schema: Schema, tool: Tool) -> None:
    if tool.is_strict and (keywords := sorted(schema.keys() & {*_BEYOND_PLAIN_GRAMMARS, "const"})):
        raise ValueError(f"{keywords[0]} cannot be enforced in this model's syntax. Remove it, or set strict to false")
