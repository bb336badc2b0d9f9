"""Constrains replies to a JSON Schema or to tool calls, with llguidance."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, Tokenizer, as_huggingface_files
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.infer.chat.lark import ANY_TEXT, LarkWriter
from maxdeck.engine.infer.chat.reply_parser import ReplyFormat
from maxdeck.engine.infer.chat.schemas import Schema
from maxdeck.engine.infer.chat.syntaxes import CallSyntax
from maxdeck.engine.infer.chat.tools import Tool

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SOME_SPACE = r'(" " | "\n"){0,2}'
_TEXT_THAT_IS_NO_JSON = r"/\s*[^\s{](?s:.*)/"


class Grammar:
    """Holds a compiled grammar. Calling it returns a new matcher."""

    def __init__(self, start: "LLMatcher") -> None:
        self._start = start
        self.failure = ""  # Why a matcher gave up. It then allows only the stop tokens.

    def __call__(self) -> "_Matcher":
        """Returns a matcher at the start of the grammar."""
        return _Matcher(self._start.deep_copy(), self)


class _Matcher:
    def __init__(self, inner: "LLMatcher", grammar: Grammar) -> None:
        self._inner = inner
        self._grammar = grammar

    def allowed(self) -> np.ndarray:
        mask = self._inner.compute_bitmask()
        if self._inner.is_error():
            self._grammar.failure = _cause(self._inner.get_error())
        return np.frombuffer(mask, np.uint32)

    def accept(self, token: int) -> None:
        self._inner.consume_token(token)


class GrammarCompiler:
    """Compiles grammars for one tokenizer. It indexes the vocabulary at the first one, which can take a second."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabularies: dict[tuple[int, ...], LLTokenizer] = {}

    def compile(
        self,
        form: ReplyFormat,
        stop_ids: Collection[int],
        schema: Schema | None = None,
        forced: Sequence[Tool] = (),
    ) -> Grammar:
        """Returns the grammar of a reply: any reasoning, and then calls or an answer.

        The answer fits `schema` if there is one. With `forced`, the reply has to call one of those tools.
        """
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._vocabulary(stop_ids)
        lark = LarkWriter({text: n for text, n in self._added_ids.items() if vocabulary.is_special_token(n)})
        try:
            source = lark.grammar(_reply(lark, form, schema, forced))
            matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, RecursionError) as error:
            raise InputError(f"The JSON schema cannot be enforced: {_cause(str(error))}.") from error
        return Grammar(matcher)

    @cached_property
    def _description(self) -> str:
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return as_huggingface_files(tokenizer)["tokenizer.json"].decode()
        if not getattr(tokenizer.inner, "is_fast", False):
            raise InputError("Constrained output needs a tokenizer that has a tokenizer.json. Set tokenizer_path.")
        return tokenizer.inner.backend_tokenizer.to_str()

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return self._tokenizer.inner.get_added_vocab() if isinstance(self._tokenizer, HuggingFaceTokenizer) else {}

    def _vocabulary(self, stop_ids: Collection[int]) -> "LLTokenizer":
        from llguidance import LLTokenizer

        stops = tuple(token for token in sorted(stop_ids) if token < self._tokenizer.size)
        if not stops:
            raise InputError("Constrained output needs a token that ends the answer, and this model has none.")
        if stops not in self._vocabularies:
            try:
                self._vocabularies[stops] = LLTokenizer(self._description, self._tokenizer.size, [*stops])
            except ValueError as error:
                raise InputError(f"This model's tokenizer cannot be constrained: {first_line(error)}.") from error
        return self._vocabularies[stops]


def _cause(message: str) -> str:
    """Returns llguidance's message without its place in the grammar, which users never see."""
    line = first_line(ValueError(message))
    return (line.partition("): ")[2] if line.startswith("at ") else line).rstrip(".")


def _reply(lark: LarkWriter, form: ReplyFormat, schema: Schema | None, forced: Sequence[Tool]) -> str:
    reasoning = form.reasoning
    calls = form.calls
    options = []
    if not forced:
        text = _TEXT_THAT_IS_NO_JSON if calls and "{" in calls.triggers else ANY_TEXT
        options.append(f"{lark.literal(reasoning.answer_opening)} {text if schema is None else lark.json(schema)}")
    if calls:
        may_talk = not forced and schema is None and calls.follows_text
        options.append(_calls(lark, calls, forced or [*form.tools.values()], form.is_parallel, may_talk))
    answer = lark.either(options)
    if not reasoning.next_message:
        answer = f"{_SOME_SPACE} {answer}"
    if form.thinking == "unexpected":
        return answer
    thought = f"{lark.until(reasoning.closing)} {lark.literal(reasoning.next_message)}"
    if form.thinking == "expected":
        space = "" if reasoning.next_message else _SOME_SPACE
        thought = f"({space} {lark.literal(reasoning.opening)} {thought})?"
    return f"{thought} {answer}"


def _calls(lark: LarkWriter, syntax: CallSyntax, tools: Sequence[Tool], is_parallel: bool, may_talk: bool) -> str:
    before_name, _, after_name = syntax.head.partition("{name}")
    named = lark.either(
        f"{lark.literal(tool.name + after_name)} {lark.rule(syntax.arguments.grammar(lark, tool))}" for tool in tools
    )
    call = f"{named} {lark.literal(syntax.tail)}"
    start = syntax.opening + before_name
    tag = syntax.triggers[0] if start.startswith(syntax.triggers[0]) else syntax.opening
    space = f"({lark.literal(syntax.optional_space)})?" if syntax.optional_space else ""
    first = f"{lark.until(tag) if may_talk else lark.literal(tag)} {space} {lark.literal(start[len(tag) :])}"
    if "{" in syntax.triggers:
        first = f"({lark.literal(syntax.triggers[0])})? {first}"
    more = f"({lark.literal(syntax.separator + before_name)} {call})*" if is_parallel and syntax.is_parallel else ""
    return f"{first} {call} {more} {lark.literal(syntax.closing)}"
