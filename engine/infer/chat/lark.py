"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

from maxdeck.engine.infer.chat.schemas import Schema

ANY_TEXT = "/(?s:.*)/"
# Free whitespace would let a model pad its answer until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class LarkWriter:
    """Collects a grammar's rules. Each method returns an expression for use in other rules."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._names: dict[str, str] = {}
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        """Returns the whole grammar, for the expression `start`."""
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attributes: str = "") -> str:
        """Returns the name of a rule with this body."""
        return self.recursive_rule(attributes + body, lambda: body, attributes)

    def recursive_rule(self, key: str, body: Callable[[], str], attributes: str = "") -> str:
        """Returns the name of the rule for `key`. Its body is written once, and may refer to the same key."""
        if key not in self._names:
            name = self._names[key] = f"rule{len(self._names)}"
            written = body() or '""'
            self._rules.append(f"{name}{attributes}: {written}")
        return self._names[key]

    def either(self, options: Iterable[str]) -> str:
        """Matches one of the expressions. Raises a ValueError if there is none."""
        if not (listed := [option or '""' for option in options]):
            raise ValueError("a part of the schema allows no value, or has a $ref that leads nowhere")
        return self.rule(" | ".join(listed))

    def literal(self, text: str) -> str:
        """Matches a text, whose special tokens must be written as tokens."""
        expressions: list[str] = []
        for number, piece in enumerate(self._pieces(text)):
            # The lexer never backtracks, so longer lexemes that began alike would hide each other.
            expressions += [f"<[{self._special_ids[piece]}]>"] if number % 2 else map(_quoted, piece)
        return " ".join(expressions)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches the regular expression `text`, up to and including a marker."""
        plain, *rest = self._pieces(marker)
        terminal = f"{text} {_quoted(plain)}" if plain else text
        if not rest:
            return self.rule(terminal, "[lazy]")
        # No regular expression matches a special token, so that ends the lexeme.
        return f"{self._lexeme(terminal)} {self.literal(''.join(rest))}"

    def without(self, text: str, marker: str) -> str:
        """Matches the regular expression `text`, unless the match contains the marker."""
        return f"({text} & ~({ANY_TEXT} {_quoted(marker)} {ANY_TEXT}))"

    def json(self, schema: Schema, *, is_strict: bool = True) -> str:
        """Matches JSON on one line. Unless it `is_strict`, keywords that cannot be enforced are ignored."""
        options = _SPACING | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _lexeme(self, body: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _pieces(self, text: str) -> list[str]:
        """Splits a text into plain pieces, with a special token between each two."""
        found = sorted((token for token in self._special_ids if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
